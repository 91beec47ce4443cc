"""The table of faults in scripts/drills.py, each of which must end cleanly and leave nothing."""

import re
import sys

import drills
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the drills look at /dev/shm")]


@pytest.mark.parametrize("drill", drills.DRILLS, ids=lambda drill: drill.name)
def test_fault_ends_cleanly(drill):
    if drill.shared_memory and not drills.can_mount():
        pytest.skip("a small /dev/shm needs user namespaces")
    result = drills.run(drill, "spawnsafe")
    problems, left, output = result.problems, result.temporary_files, result.output[-3000:]
    assert not problems, output
    assert not left, output
    cause_is_in_the_exception = bool(re.search(drill.cause, result.error))
    assert cause_is_in_the_exception, output


def test_the_table_is_whole():
    assert len(drills.BY_NAME) == 27


def test_a_drill_can_fail():
    result = drills.run(drills.BY_NAME["raises-through-finally"], "torch")
    assert "the true cause does not show" in result.problems
