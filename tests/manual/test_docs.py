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
    "name", [pytest.param(name, marks=needs_pause if "forked" in EXAMPLES[name][0] else ()) for name in EXAMPLES]
)
def test_example_runs(programs, name):
    source, shown = EXAMPLES[name]
    outcome = programs.script(source)
    for line in (shown or "").splitlines():
        assert line in outcome.out + outcome.err


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [*PAGES, REPOSITORY / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_every_kind_of_finding_is_documented():
    errors, objects = ((REPOSITORY / "docs" / name).read_text("utf-8") for name in ("errors.md", "objects.md"))
    kinds = [*advice.CULPRITS, *advice.HAZARDS, *advice.WARNINGS, *advice.LEFT_BEHIND_NOTES, *state_findings.KINDS]
    assert [kind for kind in kinds if f"`{kind}`" not in errors] == []
    assert [kind for kind in advice.CONVERSIONS if f"`{kind}`" not in objects] == []
