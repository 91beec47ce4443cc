"""What integrations are written with: registering a handle's conversion, and finding its file again."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import stat
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from spawnsafe import _rebuild
from spawnsafe._base.inspection import instance_dict
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable, then
from spawnsafe._platform import open_files
from spawnsafe._platform.open_files import OpenFile, OpenFiles
from spawnsafe._project.sources import is_older_than_process as is_older_than_process
from spawnsafe._upstream import mp_internals

# Returns the call that makes the object again, or None to leave the object to pickle.
Recipe = TypeVar("Recipe", bound=Callable[[Any, Converter], Call | None])
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class FileGone(Unsendable):
    """Raised in the sender for a handle whose file can no longer be reached by its path."""

    def __init__(self, path: str) -> None:
        super().__init__("file-gone")
        self.detail = path


class FileChangedError(OSError):
    """Raised in the receiver for a file that is not the sender's any more. A report may quote its message."""

    is_quotable = True


def reopens(*classes: type | str, subclasses: bool = False) -> Callable[[Recipe], Recipe]:
    """Register a recipe that opens a handle's file again in another running process."""
    return functools.partial(_register, "reopened", classes, subclasses)


def rebuilds(*classes: type | str, subclasses: bool = False) -> Callable[[Recipe], Recipe]:
    """Register a recipe that makes a native object again from what can be read of it."""
    return functools.partial(_register, "rebuilt", classes, subclasses)


def _register(note: str, classes: tuple[type | str, ...], subclasses: bool, recipe: Recipe) -> Recipe:
    for cls in classes:
        registry.register_conversion(cls, functools.partial(_convert, note, cls, recipe), subclasses)
    return recipe


def _convert(
    note: str, key: type | str, recipe: Callable[..., Call | None], obj: Any, converter: Converter
) -> Reduction:
    base = next(cls for cls in type(obj).__mro__ if key in (cls, registry.full_name(cls)))
    # A file must not depend on a path, or name a function that is not part of the saved format.
    if converter.destination.outlives_process or user_pickles(type(obj), base, converter):
        return NotImplemented
    try:
        call = recipe(obj, converter)
    except Unsendable:
        raise
    except Exception:  # a release that we don't understand, for which pickle's own error makes the finding
        return NotImplemented
    if call is None:
        return NotImplemented
    converter.note(note, obj)
    own = attributes_set_by(base)
    # Some classes, such as netCDF4's, have a `__dict__` that is no dictionary of attributes.
    attributes = instance_dict(obj) if type(obj).__dictoffset__ else {}
    added = {name: value for name, value in attributes.items() if name not in own}
    return then(call.function, call.args, _rebuild.set_fields, added or None)


def user_pickles(cls: type, base: type, converter: Converter) -> bool:
    """Return whether someone other than the library has said how to pickle this class, which then stands."""
    library = (base.__module__.partition(".")[0], "builtins", "copyreg")
    modules = (getattr(getattr(cls, hook, None), "__module__", None) or "builtins" for hook in _PICKLE_HOOKS)
    return cls in converter.dispatch_table or any(module.partition(".")[0] not in library for module in modules)


@functools.cache
def attributes_set_by(base: type) -> set[str]:
    """Return the attributes that a library's class keeps for itself. Any other was added by the user, and is sent."""
    names = {"this", "thisown"}  # where SWIG keeps its pointer
    for member in (member for cls in base.__mro__ for member in vars(cls).values()):
        for function in (member, getattr(member, "__wrapped__", None), getattr(member, "fget", None)):
            if isinstance(function, types.FunctionType):
                names.update(step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR")
    return names


def construct(cls: type, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make an instance with the library's constructor, since a subclass's may take other arguments."""
    obj = base.__new__(cls)
    base.__init__(obj, *args, **kwargs)
    return obj


def closed(handle: Any) -> Any:
    handle.close()
    return handle


def at_position(handle: Any, position: int) -> Any:
    handle.seek(position)
    return handle


def position_in(stream: Any, open_second_reader: Callable[[], Any]) -> int:
    """Return a reader's position. `open_second_reader` reads the same file in the same way, from its start."""
    with contextlib.suppress(OSError):
        return stream.tell()
    # A text file that is being iterated won't tell. Count what is left, find that place, and put it back.
    with open_second_reader() as second_reader:
        consumed = _characters_left(second_reader) - _characters_left(stream)
        second_reader.seek(0)
        while consumed:
            consumed -= len(second_reader.read(min(consumed, 1 << 20)))
        return stream.seek(second_reader.tell())


def _characters_left(stream: Any) -> int:
    return sum(map(len, iter(functools.partial(stream.read, 1 << 20), "")))


def files_in_use(converter: Converter) -> OpenFiles:
    return converter.once(OpenFiles, OpenFiles)


def same_file(path: str) -> Call:
    """Return what loads as this path, after checking that the path still leads to the same file."""
    return Call(_check_file, path, identity(os.stat(path)))


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _check_file(path: str, expected: tuple[int, int]) -> str:
    with contextlib.suppress(FileNotFoundError):
        if identity(os.stat(path)) == expected:
            return path
    raise FileChangedError(f"{path} has been deleted or replaced since it was opened")


def path_of_descriptor(descriptor: int, name: Any = None) -> str:
    """Return an absolute path that leads to a descriptor's file now. `name` is what it was opened as."""
    status = os.fstat(descriptor)
    candidates = [file.path] if (file := open_files.file_of_descriptor(descriptor)) else []
    if isinstance(name, str | bytes | os.PathLike):
        candidates.insert(0, os.path.abspath(os.fsdecode(name)))
    if not candidates or not stat.S_ISREG(status.st_mode):
        raise Unsendable("open-file")
    for path in candidates:
        if not open_files.names_a_descriptor(path) and os.path.exists(path) and os.path.samestat(os.stat(path), status):
            return path
    raise FileGone(candidates[-1])


def path_of_name(name: Any, converter: Converter, kept_open: bool = True) -> str:
    """Return an absolute path for the file that a library opened as `name`, perhaps from another folder.

    `kept_open` says that the library holds the file open, so a file of that name that is not open is another one.
    """
    name, in_use = os.fsdecode(name), files_in_use(converter).all
    path, at_start = os.path.realpath(name), os.path.realpath(os.path.join(mp_internals.original_directory(), name))
    found = in_use & {OpenFile(each, gone) for each in (path, at_start) for gone in (False, True)}
    if not (kept_open and open_files.IS_COMPLETE):
        was_open = {file.path for file in found}
        found |= {OpenFile(each) for each in {path, at_start} - was_open if os.path.exists(each)}
    if not os.path.isabs(name) and (not found or path != at_start):  # the program may have been in a third folder
        ending = os.path.normpath(os.path.join(os.sep, name))
        found |= {file for file in in_use if file.path.endswith(ending)}
    if len(found) > 1:
        raise Unsendable("unknown-file")
    if not found or (file := found.pop()).is_deleted:
        raise FileGone(path)
    return file.path


def require_unchanged(path: str, image: Callable[[], bytes]) -> None:
    """Refuse a file that no longer equals the image of it that a library has read into memory."""
    if not is_older_than_process(path) and not Path(path).read_bytes().startswith(image()):
        raise FileGone(path)
