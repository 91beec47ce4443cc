"""Private names of the standard library."""

from __future__ import annotations

import abc
import atexit
import contextlib
import copyreg
import dis
import functools
import gc
import io
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

PythonUnpickler: Any = pickle._Unpickler
NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]
# Bits of `type.__flags__`. A class statement makes a heap type that is not immutable.
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9
NOT_INSTANTIABLE_TYPE = 1 << 7
# What a metaclass of the standard library makes anew for each class, and what only caches.
CLASS_MACHINERY = frozenset(
    {"_abc_impl", "_member_names_", "_member_map_", "_value2member_map_", "__slotnames__", "__annotate_func__"}
)
# Python 3.12 counts a few hundred immortal objects as frozen.
_FROZEN_AT_START = 1000


def thread_target(thread: Any) -> Any:
    return getattr(thread, "_target", None)


def main_thread_frame() -> types.FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


@contextlib.contextmanager
def gc_unfrozen() -> Iterator[None]:
    """Let `gc.get_objects` and `gc.get_referrers` see what `gc.freeze` has hidden from them."""
    was_frozen = gc.get_freeze_count() > _FROZEN_AT_START
    if was_frozen:
        gc.unfreeze()
    try:
        yield
    finally:
        if was_frozen:
            gc.freeze()


def fork_hook_lists() -> dict[str, list[Callable[[], object]]]:
    """Return the interpreter's own list for each keyword of `os.register_at_fork`. Only the collector knows of them."""
    if not hasattr(os, "register_at_fork"):
        return {}
    marks = {when: functools.partial(int) for when in ("before", "after_in_parent", "after_in_child")}
    os.register_at_fork(**marks)
    with gc_unfrozen():
        lists = [each for each in gc.get_referrers(*marks.values()) if type(each) is list]
    found = {when: each for when, mark in marks.items() for each in lists if mark in each}
    for when, hooks in found.items():
        hooks.remove(marks[when])
    return found


def ctypes_data_type() -> type:
    """Return the base of all ctypes data."""
    import ctypes

    return ctypes.c_int.__mro__[2]


def force_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, even of a native class that is immutable. Its slots, such as `__init__`, don't follow."""
    if isinstance(owner, type) and owner.__flags__ & IMMUTABLE_TYPE:
        import ctypes

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(owner)
    else:
        setattr(owner, name, value)


def index_enum(cls: Any) -> None:
    """Let an enum find its members by the values that they have now."""
    for member in cls.__members__.values():
        with contextlib.suppress(TypeError):  # the enum searches for a value that has no hash
            cls._value2member_map_[member._value_] = member


def weak_method_callback(reference: Any) -> Any:
    """Return the callback that a WeakMethod was given, which it keeps inside one of its own."""
    return closure_cells(reference.__callback__)["callback"].cell_contents


def closure_cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def lru_cache_type() -> type:
    return functools._lru_cache_wrapper


def cached_calls(cached: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """Return the arguments, keywords and result of each call in an `lru_cache`, which only the collector is told."""
    options, parts = cached.cache_parameters(), gc.get_referents(cached)
    # The function is followed by the mark that begins a key's keywords.
    end = next(index for index in reversed(range(len(parts))) if type(parts[index]) is object) - 1
    keyword_mark = parts[end + 1]
    if options["maxsize"] is None:
        entries = list(parts[end - 1].items())
    else:  # for each call there is a key, a result and their link's type, and then comes the dictionary
        entries = list(zip(parts[1 : end - 1 : 3], parts[2 : end - 1 : 3], strict=True))
    calls: list[tuple[tuple[Any, ...], dict[str, Any], Any]] = []
    for key, result in entries:
        key = key if type(key) is tuple else (key,)
        mark = next((index for index, part in enumerate(key) if part is keyword_mark), None)
        if mark is None:
            calls.append((key[: len(key) // 2] if options["typed"] else key, {}, result))
        else:  # a typed key ends with the type of each value
            count = (len(key) - 2 * mark - 1) // 3 if options["typed"] else len(key)
            pairs = key[mark + 1 :][: 2 * count]
            calls.append((key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True)), result))
    return calls


def viewed_mapping(view: object) -> Any:
    """Return the mapping behind a dict view or a mapping proxy, which only the garbage collector is told."""
    return gc.get_referents(view)[0]


def queued_items(simple_queue: Any) -> list[Any]:
    items = [item for item in gc.get_referents(simple_queue) if item is not type(simple_queue)]
    if sys.version_info < (3, 13):  # one list, with the items already taken left as None
        items = items[-1]
    return items[len(items) - simple_queue.qsize() :]


def local_arguments(local: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return what a subclass of `threading.local` was constructed with, and calls `__init__` with in each thread."""
    held = gc.get_referents(local)
    args = next((item for item in held if type(item) is tuple), ())
    after = held[next((i for i, item in enumerate(held) if item is args), len(held)) + 1 :]
    keywords = after[0] if after and type(after[0]) is dict else {}
    return args, keywords if keywords is not vars(local) and all(type(k) is str for k in keywords) else {}


def newline_argument(text_file: Any) -> str | None:
    """Return the `newline` that a text file was opened with."""
    held = gc.get_referents(text_file)
    texts = [item for item in held if type(item) is str]  # the encoding, this one if given, ..., errors
    universal = any(type(item) is io.IncrementalNewlineDecoder for item in held)
    return texts[1] if texts[1] in (("",) if universal else ("", "\n", "\r", "\r\n")) else None


def temporary_file_type() -> type:
    import tempfile

    return tempfile._TemporaryFileWrapper


def temporary_file_closer_type() -> type:
    """Return the part of a NamedTemporaryFile that removes the file, if its `delete` is true."""
    import tempfile

    return tempfile._TemporaryFileCloser  # type: ignore[attr-defined]


def owns_rlock(lock: Any) -> bool:
    return lock._is_owned()


class Channel(NamedTuple):
    """Where multiprocessing is about to write a message."""

    connection: Any = None
    is_queue: bool = False
    is_task: bool = False
    is_from_child: bool = False


def put_directly(queue: Any, has_room: Callable[[], bool], write: Callable[[], None]) -> bool:
    """Do the work of a Queue's thread for one message, if that thread has never been needed. Return whether it did."""
    if queue._thread is not None or queue._closed or not queue._wlock.acquire(timeout=0.1):
        return False
    try:
        if written := has_room() and queue._sem.acquire(False):
            write()
        return written
    finally:
        queue._wlock.release()


def rebind_queue_ends(queue: Any) -> None:
    """Make a queue that has not been used yet look up the methods of its pipe's ends again."""
    if hasattr(queue, "_reset"):  # a SimpleQueue reads and writes through the ends themselves
        queue._reset()


def channel_being_written() -> Channel:
    """Find the call in multiprocessing that is pickling a message in this thread. It passes on only the object."""
    frame: Any = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("spawnsafe."):
        frame = frame.f_back
    where = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    if where == ("multiprocessing.queues", "put"):
        return Channel(_local_variable(frame, "self")._writer, is_queue=True)
    if where == ("multiprocessing.queues", "_feed"):
        is_task = type(_local_variable(frame, "obj")).__name__ == "_CallItem"
        return Channel(getattr(_local_variable(frame, "send_bytes"), "__self__", None), True, is_task)
    if where == ("multiprocessing.connection", "send"):
        is_task = frame.f_back is not None and frame.f_back.f_globals.get("__name__") == "multiprocessing.pool"
        return Channel(_local_variable(frame, "self"), is_task, is_task)
    return Channel()


def _local_variable(frame: types.FrameType, name: str) -> Any:
    variables = frame.f_locals
    value = variables.get(name)
    if sys.version_info < (3, 13) and frame.f_trace is None:
        variables.clear()  # the frame keeps this copy, which would keep the message alive
    return value


def task_parts(task: Any) -> dict[str, Any]:
    """Return the user's function and arguments in a message from a Pool or a ProcessPoolExecutor."""
    fn, args, kwargs = task[2:] if type(task) is tuple else (task.fn, task.args, task.kwargs)
    if getattr(fn, "__module__", None) == "multiprocessing.pool":  # a chunk of `map` or `starmap`
        return dict(zip(("fn", "items"), args[0], strict=False))
    if getattr(getattr(fn, "func", None), "__module__", None) == "concurrent.futures.process":
        return {"fn": fn.args[0], "items": args[0]}
    return {"fn": fn, "args": args, "kwargs": kwargs}


def has_spawned_children() -> bool:
    """Return whether a child that was not forked has yet to be joined. `active_children` would also reap them."""
    from multiprocessing import process

    return any(getattr(child._popen, "method", "") != "fork" for child in list(process._children))  # type: ignore[attr-defined]


def forget_exit_handlers() -> None:
    atexit._clear()


def run_exit_handlers() -> None:
    """Do what a spawned interpreter does on its way out, in the same order, short of freeing its modules."""
    from multiprocessing import util

    util._exit_function()  # type: ignore[attr-defined]
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def disown_finalizers() -> None:
    """Leave inherited `weakref.finalize` callbacks, such as a TemporaryDirectory's, to their own process."""
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False


def virtual_subclasses(cls: type) -> list[type]:
    """Return the classes that were registered with an abstract base class."""
    references = abc._get_dump(cls)[0] if "_abc_impl" in vars(cls) else ()  # type: ignore[attr-defined]
    return [subclass for reference in references if (subclass := reference()) is not None]


def order_class_attributes(cls: type, names: list[str]) -> None:
    """Put a class's attributes in order. No value changes, so the interpreter's caches stay right."""
    attributes = viewed_mapping(vars(cls))
    for name in names:
        if name in attributes:
            attributes[sys.intern(name)] = attributes.pop(name)


def dataclass_marker_types() -> tuple[type, type]:
    import dataclasses

    return dataclasses._FIELD_BASE, type(dataclasses.MISSING)  # type: ignore[attr-defined]


class GlobalUses(NamedTuple):
    """The global names that a piece of code, or code nested in it, uses."""

    read: tuple[str, ...]
    written: frozenset[str]
    written_first: frozenset[str]  # written before the first read, if there is any


@functools.lru_cache(maxsize=4096)
def global_uses(code: types.CodeType) -> GlobalUses:
    read: dict[str, None] = {}
    # A class body falls back on the globals for the names that it has not bound. It always reads `__name__`.
    written, written_first, in_class = set(), set(), {"__name__", "__annotations__"}
    for step in dis.get_instructions(code):
        if step.opname == "STORE_GLOBAL":
            written.add(step.argval)
            if step.argval not in read:
                written_first.add(step.argval)
        elif step.opname == "STORE_NAME":
            in_class.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "DELETE_GLOBAL") or (
            step.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") and step.argval not in in_class
        ):
            read[step.argval] = None
    for nested in map(global_uses, nested_code(code)):
        written |= nested.written
        written_first |= nested.written_first - read.keys()
        read.update(dict.fromkeys(nested.read))
    return GlobalUses(tuple(read), frozenset(written), frozenset(written_first))


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    return [const for const in code.co_consts if type(const) is types.CodeType]


# The object in which Python 3.10's pathlib keeps `open` and the functions of `os`.
PATH_ACCESSOR = "_normal_accessor"


def log_handlers() -> list[Any]:
    """Return every live handler, whether or not a logger has it."""
    import logging

    return list(filter(None, [reference() for reference in list(vars(logging)["_handlerList"])]))


def log_level_names() -> dict[int, str]:
    import logging

    return dict(logging._levelToName)
