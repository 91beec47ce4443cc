"""The table of faults in scripts/drills.py, each of which must end cleanly and leave nothing."""

import re
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the drills need Linux", allow_module_level=True)

import drills

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("drill", drills.DRILLS, ids=lambda drill: drill.name)
def test_fault_ends_cleanly(drill):
    if drill.shared_memory and not drills.can_mount():
        pytest.skip("a small /dev/shm needs user namespaces")
    result = drills.run(drill, "spawnsafe")
    problems, left, output = result.problems, result.temporary_files, result.output[-3000:]
    assert not problems, output
    assert not left, output
    # A drill without a cause either finishes or ends by a signal, and so must raise nothing.
    error_is_right = bool(re.search(drill.cause, result.error)) if drill.cause else not result.error
    assert error_is_right, output


def test_a_drill_can_fail():
    result = drills.run(drills.BY_NAME["raises-through-finally"], "torch")
    assert "the true cause does not show" in result.problems
