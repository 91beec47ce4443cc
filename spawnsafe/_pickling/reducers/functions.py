"""Functions, their code, and the wrappers that Python puts around them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import linecache
import marshal
import os
import sys
import types
from typing import Any

from spawnsafe import _rebuild, _received
from spawnsafe._base.inspection import closure_variables, globals_read, instance_dict
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, labelled, then
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.reducers import inferred
from spawnsafe._pickling.reducers.modules import (
    globals_for,
    has_arrived,
    provide,
    resolve_lazy_import,
    submodule_imports,
)
from spawnsafe._project.receiver_imports import resolves
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import python_internals, torch_internals

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__type_params__", "__annotations__")
_DASH_C = "<python -c>"


def goes_by_name(thing: Any, converter: Converter) -> bool:
    """Return whether a function or class goes by name."""
    if not converter.receiver.can_import(thing):
        converter.distrusted_a_name |= resolves(thing)
        return False
    inferred.note_code(thing, converter)
    converter.check_import(thing.__module__)
    return True


def _function(function: types.FunctionType, converter: Converter) -> Reduction:
    module_globals, present = globals_for(function.__globals__, converter)
    # A function received by value is returned by value: the parent may not have it under this name.
    returning = present and converter.receiver.trusts_main and has_arrived(function.__globals__)
    if not returning and goes_by_name(function, converter):
        return NotImplemented
    if (compiled := torch_internals.compiled_parts(function)) is not None:
        converter.note("compiled", function)
        return _rebuild.call, (compiled[0], labelled(".__wrapped__", compiled[1]))
    inferred.note_code(function, converter)
    converter.note("registered-callable" if present else "by-value", function)
    code, cells = function.__code__, function.__closure__ or ()
    name = function.__qualname__ if function.__globals__.get(function.__qualname__) is function else None
    steps = [*_attribute_steps(function), *_closure_steps(function, converter)]
    steps += _global_steps(function, module_globals, present, converter)
    steps += _source_steps(function, converter)
    if name is not None:
        steps.insert(0, provide(module_globals, name, function, converter))
    # With state of its own, equal code does not make the receiver's function of that name the same one.
    has_state = cells or function.__defaults__ or function.__kwdefaults__ or vars(function)
    same_as: Any = None if has_state else name
    if has_state and converter.destination is Destination.MESSAGE:
        # But plain pickle takes it to be, and a forked reader's is.
        same_as = Call(_received.unless_provided, module_globals, name)
    is_saved_from_script = converter.destination is Destination.FILE and function.__module__ in MAIN_NAMES
    if is_saved_from_script and name is not None and not cells and not vars(function):  # defaults as under torch.save
        same_as = _rebuild.IN_SCRIPT + name
    # One call for each cell, so that functions which share a variable still do.
    made = converter.once(_rebuild.cell, dict)
    empty_cells = tuple(made.setdefault(id(cell), (Call(_rebuild.cell), cell))[0] for cell in cells)
    if _is_from_dash_c(function):
        code = _renamed(code)
    return then(_rebuild.function, (module_globals, code, empty_cells, same_as), _rebuild.finish, steps)


def _attribute_steps(function: types.FunctionType) -> list[Call]:
    values: dict[str, Any] = {}
    for name in _ATTRIBUTES:
        with contextlib.suppress(Exception):  # absent in this Python, or annotations that can't be evaluated
            values[name] = getattr(function, name)
    if function.__defaults__:
        values["__defaults__"] = tuple(_keep_sentinel(value, function) for value in function.__defaults__)
    if function.__kwdefaults__:
        values["__kwdefaults__"] = {k: _keep_sentinel(v, function) for k, v in function.__kwdefaults__.items()}
    values.update(vars(function))
    return [Call(_rebuild.fill_attribute, function, name, value, label=f".{name}") for name, value in values.items()]


def _closure_steps(function: types.FunctionType, converter: Converter) -> list[Call]:
    variables = list(closure_variables(function))
    steps = [
        Call(_rebuild.fill_cell, function, index, _keep_sentinel(value, function), label=label)
        for index, label, value in variables
    ]
    return steps + submodule_imports(function.__code__, [value for _, _, value in variables], converter)


def _keep_sentinel(value: Any, function: types.FunctionType) -> Any:
    """Send a bare `object()` as the global that it is: it is only ever compared, so a copy would be wrong."""
    if type(value) is object:
        for name, candidate in function.__globals__.items():
            if candidate is value:
                return Call(_rebuild.sentinel, function, name, value)
    return value


def _global_steps(
    function: types.FunctionType, module_globals: Call, present: bool, converter: Converter
) -> list[Call]:
    namespace = function.__globals__
    if not present:
        reads = {name: resolve_lazy_import(value) for name, value in globals_read(function).items()}
        imports = submodule_imports(function.__code__, list(reads.values()), converter)
        is_task = converter.destination is Destination.MESSAGE and namespace.get("__name__") in MAIN_NAMES
        known = converter.receiver.inherited or () if is_task else ()
        return imports + [provide(module_globals, name, reads[name], converter) for name in reads if name not in known]
    if converter.receiver.trusts_main:
        return []
    if namespace["__name__"] in MAIN_NAMES:
        return inferred.from_script(function, converter)
    return inferred.from_library(function, namespace["__name__"], converter)


def _source_steps(function: types.FunctionType, converter: Converter) -> list[Call]:
    """Return steps that bring the lines of a notebook cell or of `python -c`, for the receiver's tracebacks."""
    filename = _DASH_C if _is_from_dash_c(function) else function.__code__.co_filename
    if converter.destination.outlives_process or filename in (sent := converter.once(_source_steps, set)):
        return []
    sent.add(filename)
    if filename == _DASH_C and filename not in linecache.cache:
        command = sys.orig_argv[-len(sys.argv)]
        lines = command.removeprefix("-c").splitlines(keepends=True)
    else:
        lines = [] if os.path.exists(filename) else linecache.getlines(filename)
    return [Call(_received.source, filename, lines)] if lines else []


def _is_from_dash_c(function: types.FunctionType) -> bool:
    # Code made by exec has the same file name, so the command's lines need one of their own.
    return (
        function.__code__.co_filename == "<string>"
        and sys.argv[:1] == ["-c"]
        and len(sys.argv) < len(sys.orig_argv)
        and function.__globals__ is vars(sys.modules["__main__"])
        and function.__code__.co_name in (sys.orig_argv[-len(sys.argv)] + "<lambda>")
    )


def _renamed(code: types.CodeType) -> types.CodeType:
    consts = tuple(_renamed(const) if isinstance(const, types.CodeType) else const for const in code.co_consts)
    return code.replace(co_filename=_DASH_C, co_consts=consts)


def _code(code: types.CodeType, converter: Converter) -> Reduction:
    converter.note("code", code)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    # marshal's bytes depend on reference counts. Those of a new copy are always the same.
    return _rebuild.code, (importlib.util.MAGIC_NUMBER, python, marshal.dumps(marshal.loads(marshal.dumps(code))))


def _method(method: types.MethodType, converter: Converter) -> Reduction:
    """Send a method by name, or as its function and object where the name would find another function."""
    owner, function = method.__self__, method.__func__
    name = getattr(function, "__name__", "")
    cls = owner if issubclass(type(owner), type) else type(owner)
    found = inspect.getattr_static(cls, name, None)
    found = found.__func__ if type(found) is classmethod else found
    if found is function and (owner is cls or name not in instance_dict(owner)) and converter.receiver.can_import(cls):
        inferred.note_code(function, converter)
        return getattr, (owner, name)
    converter.note("bound-method", method)
    return _rebuild.method, (labelled(".__func__", function), labelled(".__self__", owner))


def _lru_cache(cached: Any, converter: Converter) -> Reduction:
    if goes_by_name(cached, converter):
        return NotImplemented
    converter.note("cache", cached)
    options = cached.cache_parameters()
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    wrapped = labelled(".__wrapped__", cached.__wrapped__)
    if converter.is_like_fork and type(cached.__wrapped__) is types.MethodType and cached.cache_info().currsize:
        wrapped = Call(functools.partial, wrapped)
        calls = python_internals.cached_calls(cached)
        converter.add_optional([Call(_fill_cache, cached, wrapped, calls, label="<results of an lru_cache>")])
    return then(_rebuild.lru_cache, (options["maxsize"], options["typed"], wrapped), _rebuild.set_fields, attributes)


def _fill_cache(cached: Any, inner: Any, calls: list[tuple[tuple[Any, ...], dict[str, Any], Any]]) -> None:
    """A cache takes only what its function returns, so the partial inside it is given other functions for a moment."""
    method = inner.func
    try:
        for args, kwargs, result in calls:
            inner.__setstate__((lambda result, /, *_, **__: result, (result,), None, None))
            cached(*args, **kwargs)
    finally:
        inner.__setstate__((method, (), None, None))


def _cached_property(descriptor: Any, converter: Converter) -> Reduction:
    converter.note("cache", descriptor)
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


def partial_with_attributes(partial: functools.partial[Any], converter: Converter) -> Reduction:
    """Send the attributes that multiprocessing's reducer drops, such as those from `functools.wraps`."""
    if converter.destination.has_attachments and vars(partial):
        converter.add_optional([Call(setattr, partial, k, v, label=f".{k}") for k, v in vars(partial).items()])
    return NotImplemented


BY_TYPE: dict[type, Conversion] = {
    types.FunctionType: _function,
    types.CodeType: _code,
    types.MethodType: _method,
    python_internals.lru_cache_type(): _lru_cache,
    functools.cached_property: _cached_property,
}
