"""The functions that payloads and saved files call while they load.

Saved files name these functions, so this module is a file format: never rename or remove one, and never
change what its arguments mean. A change that older releases could not read raises FORMAT.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from spawnsafe._upstream import mp_internals, torch_internals

FORMAT = 1
MAIN_NAMES = ("__main__", "__mp_main__")
Home = types.ModuleType | dict[str, Any]

# What has travelled by value, under the token that it has in every process.
classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
class_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
homes: dict[str, Home] = {}
# The tokens that came from another process, and so are known there.
arrived: set[str] = set()
# A child that imports no script puts its empty `__main__` here, for the sender's to move into.
empty_main: list[types.ModuleType] = []

# Functions and classes are made empty and then filled. One that this process already had is never
# listed here, which keeps a load from rewriting it.
_unfinished: dict[int, object] = {}
# The globals that a sender has supplied, with the fingerprint of the value if it gave one.
_provided: dict[tuple[int, str], int | None] = {}


# --- The frame ---


def check_format(version: int) -> None:
    if version > FORMAT:
        raise pickle.UnpicklingError(
            f"this file has spawnsafe's format {version}, but this release reads up to {FORMAT}; upgrade spawnsafe"
        )


def last(*values: Any) -> Any:
    return values[-1]


def ignore(*values: Any) -> None:
    """Ends an object whose state did its work while it loaded."""


def call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# --- Modules, functions and classes ---


def imported_module(name: str) -> types.ModuleType:
    return sys.modules["__main__"] if name in MAIN_NAMES else importlib.import_module(name)


def imported_globals(name: str) -> dict[str, Any]:
    return mp_internals.script_globals() if name in MAIN_NAMES else vars(importlib.import_module(name))


def imported_global(module: str, name: str) -> Any:
    return imported_globals(module)[name]


def import_if_possible(name: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)


def home(token: str | None, name: str, file: str | None, package: str | None) -> Home:
    """Where code that came by value keeps its globals. Without a token, it gets a namespace of its own.

    `file` is given when the sender had the module in `sys.modules`: one here from the same file is that module.
    """
    if token in homes:
        return homes[token]
    found: Home = types.ModuleType(name)
    vars(found).update(__package__=package, __builtins__=vars(builtins))
    if token is not None:
        present = sys.modules.get(name)
        if name in MAIN_NAMES and empty_main:
            found = empty_main.pop()
        elif file is not None and getattr(present, "__file__", None) == file:
            found = imported_globals(name) if name in MAIN_NAMES else imported_module(name)
        homes[token] = found
        arrived.add(token)
    return found


def namespace(home: Home) -> dict[str, Any]:
    return home if isinstance(home, dict) else vars(home)


def module(home: Home) -> types.ModuleType:
    return sys.modules[home["__name__"]] if isinstance(home, dict) else home


def provide(home: Home, name: str, value: Any) -> None:
    """Give a global the sender's value, unless this process has its own."""
    target = namespace(home)
    if name not in target:
        target[name] = value
        _provided[id(target), name] = None
    if target.get("__name__") == "__mp_main__" and target is mp_internals.script_globals():
        vars(sys.modules["__main__"]).setdefault(name, value)


def refresh(home: Home, name: str, fingerprint: int, value: Any) -> None:
    """`provide`, and take the value again once the sender's has changed. Until then, changes made here last."""
    provide(home, name, value)
    key = id(namespace(home)), name
    if key in _provided:
        if _provided[key] not in (None, fingerprint):
            namespace(home)[name] = value
        _provided[key] = fingerprint


def code(magic: bytes, python: str, data: bytes) -> types.CodeType:
    if magic != importlib.util.MAGIC_NUMBER:
        raise pickle.UnpicklingError(
            f"this holds functions saved by Python {python}, whose bytecode does not run on Python "
            f"{sys.version_info.major}.{sys.version_info.minor}; load it with Python {python}"
        )
    return marshal.loads(data)


def source(filename: str, lines: list[str]) -> None:
    linecache.cache.setdefault(filename, (sum(map(len, lines)), None, lines, filename))


def cell() -> types.CellType:
    return types.CellType()


def function(home: Home, body: types.CodeType, cells: tuple[types.CellType, ...], name: str | None) -> Any:
    """An empty function. `name` is what the sender's module called it, if anything."""
    present = namespace(home).get(name) if name else None
    if isinstance(present, types.FunctionType) and present.__code__ == body:
        return present
    made = types.FunctionType(body, namespace(home), None, None, cells)
    _unfinished[id(made)] = made
    return made


def own_function(home: Home, body: types.CodeType, cells: tuple[types.CellType, ...], name: str | None) -> Any:
    """`function`, except that one which a sender supplied earlier is not taken for this one."""
    return function(home, body, cells, None if (id(namespace(home)), name) in _provided else name)


def sentinel(owner: types.FunctionType, name: str, copy: object) -> object:
    return owner.__globals__.get(name, copy)


def by_value_class(token: str, twin: tuple[str, str] | None, make: Callable[..., type], *args: Any) -> type:
    """An empty class, unless this process has it: by its token, or as the `twin` of that module and name."""
    found = classes.get(token)
    if found is None and twin is not None:
        found = _twin(*twin)
        if found is not None and class_tokens.get(found) in arrived:
            found = None  # an earlier definition, which the sender has since replaced
    if found is None:
        found = make(*args)
        _unfinished[id(found)], class_tokens[found] = found, token
        arrived.add(token)
    return classes.setdefault(token, found)


def _twin(module_name: str, qualname: str) -> type | None:
    found: Any = sys.modules.get("__main__" if module_name in MAIN_NAMES else module_name)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and found.__qualname__ == qualname else None


def known_class(token: str, module_name: str, qualname: str) -> type:
    found = classes[token] if token in classes else _twin(module_name, qualname)
    if found is None:
        raise pickle.UnpicklingError(f"the class {module_name}.{qualname} was never sent to this process")
    return found


def class_without_hook(owner: type, make: Callable[..., type], *args: Any) -> type:
    """Make a class whose base demands keywords in `__init_subclass__`. A class does not record them."""
    hook = vars(owner)["__init_subclass__"]
    type.__setattr__(owner, "__init_subclass__", classmethod(ignore))
    try:
        return make(*args)
    finally:
        type.__setattr__(owner, "__init_subclass__", hook)


def fill_attribute(owner: object, name: str, value: Any) -> None:
    if id(owner) in _unfinished:
        setattr(owner, name, value)


def fill_cell(owner: Any, index: int, value: Any) -> None:
    if id(owner) in _unfinished:
        owner.__closure__[index].cell_contents = value


def fill_member(owner: Any, member: str, name: str, value: Any) -> None:
    if id(owner) in _unfinished:
        vars(owner[member])[name] = value


def finish(owner: object, steps: object) -> None:
    _unfinished.pop(id(owner), None)


def method(function: Callable[..., Any], owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def lru_cache(maxsize: int | None, typed: bool, function: Callable[..., Any]) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


# --- Instances ---


def blank(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return cls.__new__(cls, *args, **kwargs)


def set_fields(instance: Any, state: Any) -> None:
    """What pickle does with a state, without asking the empty instance for `__setstate__`."""
    fields, slots = state if isinstance(state, tuple) else (state, None)
    if fields:
        object.__getattribute__(instance, "__dict__").update(fields)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


def own_dict(cls: Any) -> Any:
    instance = cls.__new__(cls)
    object.__setattr__(instance, "__dict__", instance)
    return instance


def exception(cls: type, builtin: Any, args: tuple[Any, ...]) -> BaseException:
    error = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    return error


def set_items(container: Any, items: dict[Any, Any]) -> None:
    dict.update(container, items)


def dict_view(base: type, kind: str, mapping: Any) -> Any:
    return getattr(base, kind)(mapping)


def mapping_proxy(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


# --- Weak references ---


class _Departed:
    def method(self) -> None: ...


def dead(kind: Any) -> Any:
    departed = _Departed()
    return kind(departed.method if issubclass(kind, weakref.WeakMethod) else departed)


def dead_proxy() -> Any:
    return weakref.proxy(_Departed())


def proxy(target: object) -> Any:
    return weakref.proxy(target)


def weak_container(cls: Any, base: Any) -> Any:
    container = cls.__new__(cls)
    base.__init__(container)
    return container


def fill_weak_container(container: Any, state: tuple[Any, dict[str, Any]]) -> None:
    contents, fields = state
    container.update(contents)
    vars(container).update(fields)


# --- Threads and files ---


def lock() -> Any:
    return threading.Lock()


def rlock() -> Any:
    return threading.RLock()


def thread_local(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return cls(*args, **kwargs)


def put_all(simple_queue: queue.SimpleQueue[Any], items: Iterable[Any]) -> None:
    for item in items:
        simple_queue.put(item)


def standard_stream(name: str, binary: bool) -> Any:
    # multiprocessing closes a child's stdin and opens the null device in its place.
    stream = open(os.devnull) if name == "stdin" and mp_internals.is_bootstrapping() else getattr(sys, name)  # noqa: SIM115
    return stream.buffer if binary else stream


def file(path: str, mode: str, offset: int | None, options: dict[str, Any]) -> Any:
    opened = open(path, mode, **options)  # noqa: SIM115
    if offset is not None:
        opened.seek(offset)
    return opened


def closed_file(name: object, mode: str) -> Any:
    raw = io.FileIO(os.devnull, "r+")
    raw.name = name
    closed = raw if "b" in mode else io.TextIOWrapper(io.BufferedRandom(raw), encoding="utf-8")
    closed.close()
    return closed


# --- torch ---


def parameter(cls: type, data: Any, requires_grad: bool) -> Any:
    return torch_internals.as_tensor_type(cls, data, requires_grad)


def tensor_subclass(cls: type, rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    tensor = rebuild(*args)
    return tensor if type(tensor) is cls else tensor.as_subclass(cls)


def meta_view(dtype: Any, size: int, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    import torch

    whole = torch.empty(size // dtype.itemsize, dtype=dtype, device="meta")
    return whole.as_strided(*layout).detach().requires_grad_(requires_grad)


def script_module(archive: bytes) -> Any:
    return torch_internals.load_script_module(archive)


def set_script_tensors(script: Any, tensors: dict[str, Any]) -> None:
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, script), name, tensor)


def script_function(archive: bytes) -> Any:
    return script_module(archive).forward


def compile_context(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return torch_internals.compile_context(backend, fullgraph, dynamic)
