"""A running TestCase travels without its runner, so that a test method can launch a closure over `self`."""

from __future__ import annotations

import re
import unittest
from typing import Any

from spawnsafe._base.inspection import pickles_itself
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction, by_fields

# Without an outcome, a failed assertion is raised, also inside `subTest`. The clean-ups are the parent's to run.
_RUNNER = re.compile(r"_outcome|_subtest|_asyncio[A-Z]\w+")


def _test_case(case: Any, converter: Converter) -> Reduction:
    if not converter.destination.is_child or vars(case).get("_outcome") is None or pickles_itself(type(case)):
        return NotImplemented
    converter.note("rebuilt", case)
    state = {name: None if _RUNNER.fullmatch(name) else value for name, value in vars(case).items()}
    state["_cleanups"] = []
    return by_fields(case, state)


registry.register_conversion(unittest.TestCase, _test_case, subclasses=True)
