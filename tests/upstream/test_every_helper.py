"""No helper in `_upstream/` goes without a test against the real library."""

import ast
import re

from harness import REPOSITORY

TESTS = REPOSITORY / "tests"


def test_every_function_and_class_is_named_by_a_test():
    files = [*TESTS.glob("upstream/*.py"), TESTS / "xla/test_xla_upstream.py", TESTS / "test_cuda.py"]
    named = set(re.findall(r"\w+_internals\.\w+", "".join(file.read_text(encoding="utf-8") for file in files)))
    helpers = {
        f"{module.stem}.{node.name}"
        for module in REPOSITORY.glob("spawnsafe/_upstream/*.py")
        for node in ast.parse(module.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
    }
    assert helpers and sorted(helpers - named) == []
