"""What the program has put in place of the standard streams: a file, or a copier of its own."""

from __future__ import annotations

import contextlib
import io
import sys
from typing import Any

from spawnsafe._pickling.reducers.files import is_abstract_stream, is_redirection
from spawnsafe._project.modules import Project
from spawnsafe._state import fields


def replaced(project: Project) -> dict[str, Any]:
    """Return the streams by their names in `sys`, with nothing left in a file's buffer."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    for file in filter(is_redirection, streams.values()):
        with contextlib.suppress(OSError):
            file.flush()
    return {name: each for name, each in streams.items() if is_redirection(each) or _is_own(each, project)}


def reset(name: str, type_name: str) -> None:
    """Take away a stream like the parent's that the import has put in place, or the parent's would write to it."""
    if type(getattr(sys, name)).__qualname__ == type_name:
        fields.never_finalize([getattr(sys, name)])  # its `close` may close the real one
        setattr(sys, name, getattr(sys, f"__{name}__"))


def _is_own(stream: Any, project: Project) -> bool:
    """False for one that derives from a concrete class of `io`, which would be pickled as the standard stream."""
    return project.owns(type(stream)) and (is_abstract_stream(type(stream)) or not isinstance(stream, io.IOBase))
