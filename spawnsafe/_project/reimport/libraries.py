"""Libraries' functions that write a file in native code. A repeated import gives most a temporary file."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from spawnsafe._project.reimport.repeated_import import RepeatedImport, Replacement, Replacements

_WRITING_MODE = re.compile(r"[wxa][-+bs]*|r\+s?|rw")
_LARGEST_COPY = 1 << 30


def always_writes(repeat: RepeatedImport, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace a function such as `torch.save`."""
    return _call(repeat, stock, args, kwargs, is_update=False)


def writes_by_mode(repeat: RepeatedImport, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace a function that reads, unless an argument such as "w" says otherwise."""
    modes = [each for each in (*args, *kwargs.values()) if type(each) is str and _WRITING_MODE.fullmatch(each)]
    return _call(repeat, stock, args, kwargs, is_update=modes[0][0] in "ar") if modes else stock(*args, **kwargs)


# An integration adds its library's, and a child gets its parent's.
replacements: Replacements = {
    "torch": {"save": always_writes},
    "torch.export": {"save": always_writes},
    "torch.jit": {"save": always_writes, "RecursiveScriptModule.save": always_writes},
}


def register_writer(module: str, name: str, replacement: Replacement = always_writes) -> None:
    """Add a function, a class, or a class's method by its dotted name."""
    replacements.setdefault(module, {})[name] = replacement


def _call(repeat: RepeatedImport, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_update: bool) -> Any:
    def divert(path: Any) -> Any:
        is_parents = isinstance(path, str | os.PathLike) and repeat.is_parents(path)  # bytes may be the data
        if not (is_parents and os.path.isfile(path)) or (is_update and not repeat.is_changed(path)):
            return path
        folder = repeat.enter_context(tempfile.TemporaryDirectory(prefix="spawnsafe-", ignore_cleanup_errors=True))
        repeat.callback(_refuse_if_open, temporary := os.path.join(folder, os.path.basename(path)), path)
        if is_update:
            if os.path.getsize(path) > _LARGEST_COPY:
                raise RuntimeError(f"importing this again would change {path}; do that under the main guard")
            shutil.copyfile(path, temporary)
        return temporary

    return stock(*map(divert, args), **{name: divert(each) for name, each in kwargs.items()})


def _refuse_if_open(temporary: str, path: Any) -> None:
    if any(file.path == os.path.realpath(temporary) for file in psutil.Process().open_files()):
        raise RuntimeError(f"importing this again would leave {path} open for writing; do that under the main guard")
