"""Each program runs under stock fork, stock spawn and spawnsafe, and the references decide what is right.

If stock spawn can run a program, spawnsafe must print the same. Otherwise it must print what stock fork does.
"""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux
PROGRAMS = Path(__file__).with_name("programs")
NAMES = sorted(path.stem for path in PROGRAMS.glob("*.py") if path.stem.startswith(("ranks_", "workers_", "stock_")))
WRITTEN_FOR_SPAWN = {"ranks_that_set_themselves_up"}


def run(programs, name, tool):
    for path in programs.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(PROGRAMS, programs.folder, dirs_exist_ok=True)
    opted_in = {"SPAWNSAFE": "1"} if tool == "spawnsafe" and name.startswith("stock_") else {}
    return programs.python(f"{name}.py", env={"TOOL": tool, **opted_in})


@pytest.mark.parametrize("name", NAMES)
def test_spawnsafe_agrees_with_the_reference(programs, name):
    # `get_context()` means fork, whatever stock spawn does.
    reference = None if name.startswith("workers_") else run(programs, name, "spawn")
    assert (reference is not None and not reference.code) == (name in WRITTEN_FOR_SPAWN)
    if reference is None or reference.code:
        reference = run(programs, name, "fork").succeeded()
    assert reference.out.count("\n") > 1
    assert run(programs, name, "spawnsafe").succeeded().out == reference.out
