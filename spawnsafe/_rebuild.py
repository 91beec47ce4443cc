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
import marshal
import multiprocessing
import os
import pickle
import queue
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from spawnsafe import _received
from spawnsafe._base.inspection import set_class_attribute
from spawnsafe._received import ModuleGlobals, find_namesake, namespace, received
from spawnsafe._upstream import mp_internals, python_internals, torch_internals

FORMAT = 2
MAIN_NAMES = _received.MAIN_NAMES
IN_SCRIPT = "__main__."
_patching_hooks = threading.RLock()


# --- The frame ---


def check_format(version: int) -> None:
    if version > FORMAT:
        raise pickle.UnpicklingError(
            f"this file has spawnsafe's format {version}, but this release reads up to {FORMAT}; upgrade spawnsafe"
        )


def last(*values: Any) -> Any:
    return values[-1]


def ignore(*values: Any) -> None:
    """Do nothing, for an object whose state did its work while it loaded."""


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


def home(token: str | None, name: str, file: str | None, package: str | None) -> ModuleGlobals:
    """Return where code that came by value keeps its globals. Without a token, that is a new namespace.

    `file` is given when the sender had the module in `sys.modules`: one here from the same file is that module.
    """
    if token is not None and (entry := received.entries.get(token)) is not None:
        return entry.module_globals
    found: ModuleGlobals
    found = made = types.ModuleType(name)
    vars(made).update(__package__=package, __builtins__=vars(builtins))
    del made.__doc__  # or the sender's could not be provided
    if token is not None:
        present = sys.modules.get(name)
        if name in MAIN_NAMES and received.empty_main:
            found = received.empty_main.pop()
        elif file is not None and getattr(present, "__file__", None) == file:
            found = imported_globals(name) if name in MAIN_NAMES else imported_module(name)
        # A pool's worker keeps its globals from one task to the next.
        received.add_globals(token, found, lasting=found is not made or multiprocessing.parent_process() is not None)
        received.arrived.add(token)
    return found


def module(module_globals: ModuleGlobals) -> types.ModuleType:
    return sys.modules[module_globals["__name__"]] if isinstance(module_globals, dict) else module_globals


def provide(module_globals: ModuleGlobals, name: str, value: Any) -> None:
    """Give a global the sender's value, unless this process has its own."""
    target = namespace(module_globals)
    if name not in target:
        target[name] = value
        received.provided.add((id(target), name))
    if target.get("__name__") == "__mp_main__" and target is mp_internals.script_globals():
        vars(sys.modules["__main__"]).setdefault(name, value)


def code(magic: bytes, python: str, data: bytes) -> types.CodeType:
    if magic != importlib.util.MAGIC_NUMBER:
        raise pickle.UnpicklingError(
            f"this holds functions saved by Python {python}, whose bytecode does not run on Python "
            f"{sys.version_info.major}.{sys.version_info.minor}; load it with Python {python}"
        )
    return marshal.loads(data)


def cell() -> types.CellType:
    return types.CellType()


def function(
    module_globals: ModuleGlobals, body: types.CodeType, cells: tuple[types.CellType, ...], name: str | None
) -> Any:
    """Make an empty function. `name` is what the sender's module called it, if anything.

    After IN_SCRIPT it names a function of the reader's script. Releases that don't know the prefix make the copy.
    """
    if name and name.startswith(IN_SCRIPT) and (own := _received.script_function(name[len(IN_SCRIPT) :], body)):
        return own
    present = namespace(module_globals).get(name) if name else None
    if isinstance(present, types.FunctionType) and present.__code__ == body:
        return present
    made = types.FunctionType(body, namespace(module_globals), None, None, cells)
    received.unfinished[id(made)] = made
    return made


def sentinel(owner: types.FunctionType, name: str, copy: object) -> object:
    return owner.__globals__.get(name, copy)


def by_value_class(token: str, namesake: tuple[str, str] | None, make: Callable[..., type], *args: Any) -> type:
    """Make an empty class, unless this process has it: by its token, or as the `namesake` of that module and name."""
    found = received.classes.get(token)
    if found is None and namesake is not None:
        found = find_namesake(*namesake)
        if found is not None and received.has_class(found):
            found = None  # an earlier definition, which the sender has since replaced
    if found is None:
        found = make(*args)
        received.unfinished[id(found)], received.class_tokens[found] = found, token
        received.arrived.add(token)
    return received.classes.setdefault(token, found)


def class_without_hook(owner: type, make: Callable[..., type], *args: Any) -> type:
    """Only in format 1: make a class whose base demands keywords in `__init_subclass__`."""
    with _subclass_hooks_off((owner,)):
        return make(*args)


def empty_class(metaclass: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    """Run a class statement, without `__init_subclass__` and without a metaclass whose work has been copied."""
    maker = next(
        meta
        for meta in metaclass.__mro__
        if issubclass(meta, type)
        and not str(meta.__module__).startswith("typing")  # TypedDict's refuses the bases that it gave the class
        and not _has_done_its_work(meta, "__new__", "__init__")
    )
    prepared = maker.__prepare__(name, bases)
    for key, value in body.items():
        prepared[key] = value
    with _subclass_hooks_off(bases):
        cls = maker.__new__(metaclass, name, bases, prepared)
        maker.__init__(cls, name, bases, prepared)
    return cls


def empty_enum(metaclass: Any, name: str, bases: tuple[type, ...], body: dict[str, Any], members: list[Any]) -> Any:
    """Make an enum and its members, each given as its name, its value, its data type and that type's arguments."""
    pending = iter(members)

    def make_member(cls: type, *_: Any) -> Any:
        _name, value, data_type, args = next(pending)
        member = data_type.__new__(cls, *args)
        if data_type.__init__ is not object.__init__:
            data_type.__init__(member, *args)
        member._value_ = value
        return member

    # The enum's own constructors took the values as written, which it does not record.
    placeholders = {member[0]: index for index, member in enumerate(members)}
    cls = empty_class(metaclass, name, bases, {**body, "__new__": make_member, "__init__": ignore, **placeholders})
    for temporary in ("__init__", "__new_member__"):
        type.__delattr__(cls, temporary)
    return cls


def _has_done_its_work(owner: type, *hooks: str) -> bool:
    """Return whether a class came by value, and so did every container that its hooks may have added a class to."""
    functions = [getattr(hook, "__func__", hook) for hook in map(vars(owner).get, hooks)]
    return received.has_class(owner) and not any(
        isinstance(hook.__globals__.get(name), dict | list | set)
        and (id(hook.__globals__), name) not in received.provided
        for hook in functions
        if isinstance(hook, types.FunctionType)
        for name in hook.__code__.co_names
    )


def _hook_owners(classes: Iterable[type]) -> list[type]:
    """Return the classes with an `__init_subclass__`, other than Python's own, which only look at the new class."""
    return [
        cls
        for cls in dict.fromkeys(classes)
        if isinstance(vars(cls).get("__init_subclass__"), classmethod)
        and str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names
    ]


@contextlib.contextmanager
def _subclass_hooks_off(bases: tuple[type, ...]) -> Iterator[None]:
    def in_other_threads(hook: Any, thread: int, cls: type, /, **keywords: Any) -> None:
        if threading.get_ident() != thread:
            hook.__get__(None, cls)(**keywords)

    owners = _hook_owners(cls for base in bases for cls in base.__mro__)
    with _patching_hooks if owners else contextlib.nullcontext(), contextlib.ExitStack() as undo:
        for owner in owners:
            hook = vars(owner)["__init_subclass__"]
            undo.callback(type.__setattr__, owner, "__init_subclass__", hook)
            stand_in = functools.partial(in_other_threads, hook, threading.get_ident())
            type.__setattr__(owner, "__init_subclass__", classmethod(stand_in))
        yield


def fill_class(cls: type, name: str, sender: int, fingerprints: tuple[int, ...], value: Any) -> None:
    """Set an attribute of a new class. `sender` and `fingerprints` are in saved files, and mean nothing."""
    if id(cls) in received.unfinished:
        set_class_attribute(cls, name, value)


def finish_class(cls: type, state: tuple[object, int, list[str]]) -> None:
    """End the load of a class. The state is its steps, an unused number, and the names of its attributes in order."""
    _, _, names = state
    if received.unfinished.pop(id(cls), None) is not None:
        _register_with_bases(cls)
        python_internals.order_class_attributes(cls, names)


def _register_with_bases(cls: type) -> None:
    """Run `__init_subclass__` for what it does outside the copied classes, such as filling an imported registry."""
    owners = (owner for owner in _hook_owners(cls.__mro__[1:]) if not _has_done_its_work(owner, "__init_subclass__"))
    if (owner := next(owners, None)) is None:
        return
    copies = {base: dict(vars(base)) for base in cls.__mro__ if received.has_class(base)}
    for base, attributes in copies.items():
        for name, value in attributes.items():
            if type(value) in (dict, list, set):
                set_class_attribute(base, name, value.copy())
    lengths = list(map(list.__len__, received.filled_lists))
    with contextlib.suppress(Exception):  # it wants keywords, or has the name already; the class is whole without it
        vars(owner)["__init_subclass__"].__get__(None, cls)()
    for filled, length in zip(received.filled_lists, lengths, strict=False):
        list.__delitem__(filled, slice(length, None))
    for base, attributes in copies.items():
        for name in vars(base).keys() - attributes.keys():
            type.__delattr__(base, name)
        for name, value in attributes.items():
            if vars(base).get(name) is not value:
                set_class_attribute(base, name, value)


def descriptor(cls: Any, base: Any, args: tuple[Any, ...]) -> Any:
    """Make an instance of a subclass of `property`, `classmethod` or `staticmethod`, without its own constructor."""
    made = base.__new__(cls, *args)
    base.__init__(made, *args)
    return made


def type_variable(kind: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return getattr(typing, kind)(*args, **options)


def fill_attribute(owner: object, name: str, value: Any) -> None:
    if id(owner) in received.unfinished:
        setattr(owner, name, value)


def fill_cell(owner: Any, index: int, value: Any) -> None:
    if id(owner) in received.unfinished:
        owner.__closure__[index].cell_contents = value


def fill_member(owner: Any, member: str, name: str, value: Any) -> None:
    if id(owner) in received.unfinished:
        vars(owner[member])[name] = value


def finish(owner: object, steps: object) -> None:
    received.unfinished.pop(id(owner), None)


def method(function: Callable[..., Any], owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def lru_cache(maxsize: int | None, typed: bool, function: Callable[..., Any]) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


# --- Instances ---


def blank(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return cls.__new__(cls, *args, **kwargs)


def set_fields(instance: Any, state: Any) -> None:
    """Set a state as pickle does, without asking the empty instance for `__setstate__`."""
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


def script_module(archive: bytes) -> Any:
    return torch_internals.load_script_module(archive)


def set_script_tensors(script: Any, tensors: dict[str, Any]) -> None:
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, script), name, tensor)


def script_function(archive: bytes) -> Any:
    return script_module(archive).forward


def set_script_child(parent: Any, name: str, child: tuple[Any, Any]) -> None:
    """Put a module that was loaded by itself in its parent's place for it. `child` is its scripted part, and itself."""
    torch_internals.adopt_script_child(parent, name, *child)


def add_script_attribute(script: Any, name: str, value: Any) -> None:
    if name.endswith("_hooks"):  # the archive has brought the compiled ones
        vars(script).setdefault(name, value).update(value)
    else:
        vars(script)[name] = value


def script_function_with_defaults(archive: bytes, name: str, signature: str) -> Any:
    return torch_internals.define_script_function(script_function(archive), name, signature)


def compile_context(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return torch_internals.compile_context(backend, fullgraph, dynamic)
