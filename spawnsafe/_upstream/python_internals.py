"""Private names of the standard library and cloudpickle."""

from __future__ import annotations

import copyreg
import gc
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

PythonUnpickler: Any = pickle._Unpickler
NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]
# Bits of `type.__flags__`. A class statement makes a heap type that is not immutable.
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9
NOT_INSTANTIABLE_TYPE = 1 << 7


def thread_target(thread: Any) -> Any:
    return getattr(thread, "_target", None)


def main_thread_frame() -> types.FrameType | None:
    import threading

    return sys._current_frames().get(threading.main_thread().ident or 0)


def ctypes_data_type() -> type:
    """The base of all ctypes data."""
    import ctypes

    return ctypes.c_int.__mro__[2]


def weak_method_callback(reference: Any) -> Any:
    """The callback that a WeakMethod was given, which it keeps inside one of its own."""
    return closure_cells(reference.__callback__)["callback"].cell_contents


def closure_cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def lru_cache_type() -> type:
    import functools

    return functools._lru_cache_wrapper


def viewed_mapping(view: object) -> Any:
    """The mapping behind a dict view or a mapping proxy, which only the garbage collector is told."""
    return gc.get_referents(view)[0]


def queued_items(simple_queue: Any) -> list[Any]:
    items = [item for item in gc.get_referents(simple_queue) if item is not type(simple_queue)]
    if sys.version_info < (3, 13):  # one list, with the items already taken left as None
        items = items[-1]
    return items[len(items) - simple_queue.qsize() :]


def local_arguments(local: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What a subclass of `threading.local` was constructed with, and calls `__init__` with in each thread."""
    held = gc.get_referents(local)
    args = next((item for item in held if type(item) is tuple), ())
    after = held[next((i for i, item in enumerate(held) if item is args), len(held)) + 1 :]
    keywords = after[0] if after and type(after[0]) is dict else {}
    return args, keywords if keywords is not vars(local) and all(type(k) is str for k in keywords) else {}


def newline_argument(text_file: Any) -> str | None:
    """The `newline` that a text file was opened with."""
    import io

    held = gc.get_referents(text_file)
    texts = [item for item in held if type(item) is str]  # the encoding, this one if given, ..., errors
    universal = any(type(item) is io.IncrementalNewlineDecoder for item in held)
    return texts[1] if texts[1] in (("",) if universal else ("", "\n", "\r", "\r\n")) else None


def temporary_file_closer_type() -> type:
    """The part of a NamedTemporaryFile that removes the file, if its `delete` is true."""
    import tempfile

    return tempfile._TemporaryFileCloser  # type: ignore[attr-defined]


def owns_rlock(lock: Any) -> bool:
    return lock._is_owned()


def forget_exit_handlers() -> None:
    import atexit

    atexit._clear()


def run_exit_handlers() -> None:
    """What a spawned interpreter does on its way out, in the same order, short of freeing its modules."""
    import atexit
    import threading
    from multiprocessing import util

    util._exit_function()  # type: ignore[attr-defined]
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def disown_finalizers() -> None:
    """Leave inherited `weakref.finalize` callbacks, such as a TemporaryDirectory's, to their own process."""
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False


def take_class_apart(cls: type) -> tuple[Callable[..., type], list[Any], dict[str, Any], list[type]]:
    """Return what makes an empty class, its arguments, the attributes, and an ABC's virtual subclasses.

    The fourth argument is a dictionary: the members of an enum, or else the body of the class statement.
    """
    from cloudpickle import cloudpickle

    make, arguments, (attributes, _), *_ = cloudpickle._dynamic_class_reduce(cls)
    # No tracking id: with one, cloudpickle would hand back a live class for us to overwrite.
    return make, [*arguments[:-2], None, None], attributes, attributes.pop("_abc_impl", [])


def cloudpickle_reducer(cls: type) -> Callable[[Any], Any]:
    from cloudpickle import cloudpickle

    return cloudpickle.Pickler._dispatch_table[cls]


def dataclass_marker_types() -> tuple[type, type]:
    import dataclasses

    return dataclasses._FIELD_BASE, type(dataclasses.MISSING)  # type: ignore[attr-defined]


def global_names(code: types.CodeType) -> Mapping[str, None]:
    """The global names that the code, or code nested in it, reads or writes."""
    from cloudpickle import cloudpickle

    return cloudpickle._extract_code_globals(code)
