"""Finds out whether workers can import the script, where its text leaves that open.

The first worker's start then waits for the import. If the import raises, as it does at a process start, the script
has no guard, and from then on its code goes by value.
"""

from __future__ import annotations

import ast
import contextlib
import multiprocessing
import sys
from pathlib import Path
from typing import Any

from spawnsafe._platform import system
from spawnsafe._project import main_guard
from spawnsafe._project.main_script import Script, reimportable

_is_importable: dict[str, bool] = {}  # by the script's path


def script_to_import(in_any_doubt: bool) -> Script | None:
    script = reimportable(in_any_doubt=in_any_doubt)
    return script if script and _is_importable.get(script.path, True) else None


class Trial(contextlib.ExitStack):
    """One child's start. `childs_end` is a pipe for the child's answer, or None if the answer is known."""

    def __init__(self, script: Script | None) -> None:
        super().__init__()
        self.childs_end: Any = None
        if script is not None and script.path not in _is_importable:
            if _is_plainly_guarded(script):
                _is_importable[script.path] = True
            else:
                self._path = script.path
                self._answer, self.childs_end = map(self.enter_context, multiprocessing.Pipe(duplex=False))

    def passes(self, popen: Any) -> bool:
        """Wait for the child's import. If that has raised, end the child and return False."""
        if self.childs_end is None:
            return True
        try:
            while not system.wait_for_any([self._answer, popen.sentinel], 60):
                pass
            # A child that has died of anything else is the caller's to notice, as under multiprocessing.
            _is_importable[self._path] = not self._answer.poll() or self._answer.recv()
        except BaseException:
            popen.kill()
            popen.wait()
            raise
        if not _is_importable[self._path]:
            popen.wait()
            popen.close()
        return _is_importable[self._path]


def _is_plainly_guarded(script: Script) -> bool:
    """Whether the main thread is inside a test of `__name__`, or this process has itself imported the script."""
    frames = main_guard.main_thread_frames()
    if not frames or not script.readable or sys.modules["__main__"].__name__ != "__main__":
        return True
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        tree = main_guard.parse(Path(script.path).read_bytes())
        lines = [frame.line for frame in frames if frame.namespace is frames[0].namespace]
        tests = [node.test for line in lines for node in main_guard.enclosing(tree, line) if isinstance(node, ast.If)]
        return any(main_guard.truth_on_import(test) is not None for test in tests)
    return False
