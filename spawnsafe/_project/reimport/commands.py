"""Keeps a repeated import from running commands for their effects, which the parent's import has had."""

from __future__ import annotations

import dis
import itertools
import os
import re
import subprocess
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from spawnsafe._project.origin import is_project, is_project_calling
from spawnsafe._project.reimport.repeated_import import RepeatedImport, Replacements, is_made_here


def _run_in_shell(_: RepeatedImport, stock: Any, command: Any) -> int:
    return 0 if is_project_calling() else stock(command)


def _start_process(repeat: RepeatedImport, stock: Any, popen: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Start an idle command instead, unless the import needs what this one tells or makes."""
    words = re.split(r"[\s;&|<>='\"]+", args) if isinstance(args, str) else args if type(args) in (list, tuple) else ()
    paths = [Path(kwargs.get("cwd") or "", word).absolute() for word in words if isinstance(word, str | Path) and word]
    has_pipe = more or subprocess.PIPE in map(kwargs.get, ("stdin", "stdout", "stderr"))
    may_overwrite = not has_pipe and any(map(repeat.is_changed, paths)) and is_project_calling()
    is_idle = may_overwrite or (_is_outcome_ignored() and not _makes_a_file(paths, kwargs.get("stdout")))
    if is_idle and not any(map(is_made_here, paths)):
        args, kwargs = [sys.executable, "-S", "-c", ""], {**kwargs, "shell": False, "executable": None}
    stock(popen, args, *more, **kwargs)


def _makes_a_file(paths: list[Path], stdout: Any) -> bool:
    """Return whether the import may read what a command writes. If its file is missing, the parent has removed it."""
    named = (path for path in paths if re.fullmatch(r"[\w.-]+\.\w+", path.name) and os.path.isdir(path.parent))
    return not all(map(os.path.lexists, named)) or (hasattr(stdout, "readable") and stdout.readable())


def _is_outcome_ignored() -> bool:
    """Return whether the project has called `subprocess`, drops the result, and is not ready for an error."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    between = re.compile(r"spawnsafe\..*|subprocess")
    callers = list(itertools.dropwhile(lambda frame: between.fullmatch(str(frame.f_globals.get("__name__"))), frames))
    top = next((index for index, frame in enumerate(callers) if frame.f_code.co_name == "<module>"), len(callers))
    is_dropped = is_project(callers[0].f_globals) and _drops_result(callers[0])
    return is_dropped and not any(map(_handles_errors, callers[: top + 1]))


def _drops_result(frame: types.FrameType) -> bool:
    """Return whether the call that a frame is making is a statement of its own."""
    return next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti).opname == "POP_TOP"


def _handles_errors(frame: types.FrameType) -> bool:
    """Return whether a frame is inside a `try` or `with` block."""
    code = dis.Bytecode(frame.f_code)
    blocks = [(entry.start, entry.end) for entry in getattr(code, "exception_entries", ())]
    blocks += [(step.offset, step.argval) for step in code if step.opname in ("SETUP_FINALLY", "SETUP_WITH")]  # in 3.10
    return any(start <= frame.f_lasti < end for start, end in blocks)


REPLACEMENTS: Replacements = {"os": {"system": _run_in_shell}, "subprocess": {"Popen.__init__": _start_process}}
