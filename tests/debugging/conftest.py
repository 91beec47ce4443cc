import contextlib
import sys

import pytest


@pytest.fixture
def on_terminal(programs, temporary_folder):
    """Runs a script on a pty of its own, and fails the test if it leaves a file of ours."""
    pexpect = pytest.importorskip("pexpect")
    with contextlib.ExitStack() as stack:

        def start(source, *arguments):
            command = [str(programs.write("main.py", source)), *arguments]
            options = {"cwd": programs.folder, "env": programs.environment(), "encoding": "utf-8", "timeout": 100}
            return stack.enter_context(pexpect.spawn(sys.executable, command, echo=False, **options))

        yield start
    assert not list(temporary_folder.glob("spawnsafe*"))
