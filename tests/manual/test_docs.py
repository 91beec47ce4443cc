"""Every `python` block in the manual is a whole program, and the manual covers what the code can say."""

import re

import pytest
from harness import REPOSITORY
from openmp import needs_pause

from spawnsafe._report import advice
from spawnsafe._state import findings as state_findings

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
# A `text` block that directly follows a program is part of what it prints.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
EXAMPLES = {
    f"{page.name}:{index}": example.groups()
    for page in PAGES
    for index, example in enumerate(EXAMPLE.finditer(page.read_text("utf-8")), start=1)
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs_pause if name.startswith("fork.md") else ()) for name in EXAMPLES]
)
def test_example_runs(programs, name):
    source, shown = EXAMPLES[name]
    outcome = programs.script(source, env={"SPAWNSAFE_WARM": "1"})
    for line in (shown or "").splitlines():
        assert line in outcome.out + outcome.err


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_kind_of_finding_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    kinds = [*advice.CULPRITS, *advice.HAZARDS, *advice.WARNINGS, *advice.CONVERSIONS, *state_findings.KINDS]
    assert [kind for kind in kinds if f"`{kind}`" not in manual] == []
