"""Classes that the receiver can't import, and the descriptors and typing objects found in them."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import enum
import functools
import inspect
import operator
import os
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from spawnsafe import _rebuild, _received
from spawnsafe._base.inspection import definer, fields, globals_read, namespace_of, native_base, pickles_itself
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, Unsendable, then
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.reducers.functions import goes_by_name
from spawnsafe._pickling.reducers.modules import globals_for, receiver_knows
from spawnsafe._project.class_names import other_name
from spawnsafe._project.receiver_imports import is_registered_by_value, resolves
from spawnsafe._received import received
from spawnsafe._upstream import python_internals

_ABSENT = object()
_LITERALS = (str, int, float, bool, bytes, type(None))
_BUILTIN_TYPE_NAMES = {cls: name for name, cls in vars(types).items() if type(cls) is type}
_DESCRIPTORS = (property, classmethod, staticmethod)
# With one of these hooks, an instance can't be made without the class's own `__new__`.
_CALL_NEW = ("__reduce_ex__", "__reduce__", "__getnewargs__", "__getnewargs_ex__")
_TYPE_VARIABLES = [getattr(typing, name) for name in ("TypeVar", "ParamSpec", "TypeVarTuple") if hasattr(typing, name)]


def _class(cls: type, converter: Converter) -> Reduction:
    if cls is enum.EnumMeta and converter.destination.outlives_process:  # Python 3.10 lacks its newer name
        return _rebuild.imported_global, ("enum", "EnumMeta")
    if cls.__flags__ & python_internals.IMMUTABLE_TYPE or not cls.__flags__ & python_internals.HEAP_TYPE:
        return _native_class(cls, converter)
    token = received.class_tokens.get(cls)
    if token not in received.arrived and goes_by_name(cls, converter):
        return NotImplemented
    converter.note("by-value", cls)
    named = resolves(cls)
    if not named and token not in received.arrived and (place := other_name(cls, converter.receiver)):
        module, qualname = place  # a copy would not be the class that the receiver's own code means
        return functools.reduce, (getattr, qualname.split("."), Call(_rebuild.imported_module, module))
    if token is None:
        token = os.urandom(16).hex()
        received.classes[token], received.class_tokens[cls] = cls, token
    if receiver_knows(token, converter):
        return _received.known_class, (token, cls.__module__, cls.__qualname__)
    if any(type(value).__name__ == "instancemethod" for value in vars(cls).values()):
        raise Unsendable("native-class")

    body, attributes = _body_and_attributes(cls, converter)
    make: tuple[Any, ...] = (_rebuild.empty_class, type(cls), cls.__name__, cls.__bases__, body)
    steps = [Call(abc.ABCMeta.register, cls, subclass) for subclass in python_internals.virtual_subclasses(cls)]
    if issubclass(cls, enum.Enum):
        make = (_rebuild.empty_enum, *make[1:], [_member(*item) for item in cls.__members__.items()])
        steps += _member_steps(cls)
    for name, value in sorted(attributes.items(), key=lambda item: _filling_order(cls, *item)):
        steps.append(Call(_rebuild.fill_class, cls, name, 0, (), value, label=f".{name}"))
    steps += _registration_steps(cls, converter)

    namesake = (cls.__module__, cls.__qualname__) if named and _may_have_namesake(cls, converter) else None
    if named and cls.__qualname__ == cls.__name__ and not converter.destination.outlives_process:
        module_globals = globals_for(namespace_of(sys.modules[cls.__module__]), converter)[0]
        steps.insert(0, Call(_rebuild.provide, module_globals, cls.__name__, cls))
    order = [name for name in vars(cls) if name != "__slotnames__"]  # which pickle adds when it meets an instance
    return then(_rebuild.by_value_class, (token, namesake, *make), _rebuild.finish_class, (steps, 0, order))


def _may_have_namesake(cls: type, converter: Converter) -> bool:
    """Return whether a class that the receiver has under the same name is to be taken for this one."""
    if converter.destination.outlives_process and is_registered_by_value(cls.__module__):
        return False  # the file is to keep this version
    # A child's class of a guarded name is another one. A message's reader may be a fork, which has this one.
    return converter.destination is Destination.MESSAGE or not converter.receiver.is_guarded(cls)


def _native_class(cls: type, converter: Converter) -> Reduction:
    if cls in _BUILTIN_TYPE_NAMES and not resolves(cls) and cls not in (type(None), type(...), type(NotImplemented)):
        converter.note("by-value", cls)
        return _rebuild.imported_global, ("types", _BUILTIN_TYPE_NAMES[cls])
    return NotImplemented


def _body_and_attributes(cls: type, converter: Converter) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a class's attributes into those that only count in its class statement, and those to be set afterwards."""
    if "__annotate_func__" in vars(cls):  # from Python 3.14; this makes it store the annotations themselves
        with contextlib.suppress(Exception):
            cls.__annotations__  # noqa: B018
    members = cls.__members__ if issubclass(cls, enum.Enum) else {}
    attributes = {
        name: _inherited_or(value, name, cls, converter)
        for name, value in vars(cls).items()
        if name not in python_internals.CLASS_MACHINERY and name not in members and not _is_layout(value, cls)
    }
    body: dict[str, Any] = {name: attributes.pop(name) for name in ("__module__", "__dict__") if name in attributes}
    body["__qualname__"] = cls.__qualname__
    if "__orig_bases__" in attributes:
        body["__orig_bases__"] = vars(cls)["__orig_bases__"]
    if "__slots__" in attributes:
        body["__slots__"] = vars(cls)["__slots__"]
    return body, attributes


def _filling_order(cls: type, name: str, value: Any) -> int:
    """Put methods and constants first: another attribute may hold an instance, which needs them in order to load."""
    if name == "__new__" and not pickles_itself(cls, hooks=_CALL_NEW):
        return 3  # a singleton's would read the very attribute that is being loaded
    if name.startswith("__"):
        return 0
    return 1 if type(value) in (*_LITERALS, *_DESCRIPTORS, types.FunctionType) else 2


def _is_layout(value: Any, cls: type) -> bool:
    """Return whether an attribute is the descriptor that Python made for a slot, `__dict__` or `__weakref__`."""
    if type(value) not in (types.MemberDescriptorType, types.GetSetDescriptorType):
        return False
    # From Python 3.15, all classes share one descriptor for each of the two names, and it belongs to `object`.
    return value.__objclass__ is cls or (value.__objclass__ is object and value.__name__ in ("__dict__", "__weakref__"))


def _inherited_or(value: Any, name: str, cls: type, converter: Converter) -> Any:
    """Return what to send for an attribute. One that is also an imported base's stays that very object."""
    if type(value) not in _LITERALS:
        for base in cls.__bases__:
            if vars(base).get(name) is value and converter.receiver.can_import(base):
                return Call(inspect.getattr_static, base, name, None)
    return value


def _member(name: str, member: Any) -> tuple[Any, ...]:
    """Describe an enum's member for `empty_enum`. With a `__new__` of its own, its data may differ from its value."""
    data_type: Any = native_base(type(member))
    if hasattr(data_type, "__getnewargs__"):
        args = data_type.__getnewargs__(member)
    elif data_type in (list, dict):
        args = (data_type.copy(member),)
    else:
        args = () if data_type is object else data_type.__reduce__(member)[1]
    return name, member._value_, data_type, args


def _member_steps(cls: type[enum.Enum]) -> list[Call]:
    """Return steps that give each member the attributes that the enum's constructors gave it."""
    return [
        Call(_rebuild.fill_member, cls, name, key, value, label=f".{name}.{key}")
        for name, member in cls.__members__.items()
        for key, value in vars(member).items()
        if key == "__doc__" or not key[0] == key[-1] == "_"
    ]


def _registration_steps(cls: type, converter: Converter) -> list[Call]:
    """Return steps that enter a class in the registries where its base's `__init_subclass__` has put it.

    The receiver usually runs that hook again. But a class does not record the keywords of its statement, so a hook
    that takes some would register it under another key, or not at all.
    """
    owner = next(filter(None, (definer(base, "__init_subclass__") for base in cls.__bases__)), None)
    hook = owner and getattr(vars(owner)["__init_subclass__"], "__func__", None)
    if owner is None or type(hook) is not types.FunctionType or not converter.receiver.can_import(owner):
        return []
    if hook.__code__.co_argcount + hook.__code__.co_kwonlyargcount < 2:  # it names no keyword
        return []
    steps = [
        Call(operator.setitem, there, key, cls)
        for registry, there in _possible_registries(owner, hook, converter)
        if issubclass(type(registry), dict)
        for key, value in list(dict.items(registry))
        if value is cls
    ]
    return [*steps, Call(_rebuild.finish, cls, None)] if steps else []  # a finished class is not given to the hook


def _possible_registries(owner: type, hook: types.FunctionType, converter: Converter) -> Iterator[tuple[Any, Call]]:
    """Yield the attributes of the hook's class, and the globals of its module and of those that it calls into."""
    for name, value in list(vars(owner).items()):
        yield value, Call(getattr, owner, name)
    used = (hook, *globals_read(hook).values())
    namespaces = (each.__globals__ if type(each) is types.FunctionType else namespace_of(each) for each in used)
    for namespace in {id(each): each for each in namespaces}.values():
        if (module := converter.receiver.module_of(namespace)) is not None:
            for name, value in list(namespace.items()):
                if module not in _rebuild.MAIN_NAMES or name in globals_read(hook):  # others may be guarded
                    yield value, Call(_rebuild.imported_global, module, name)


def _descriptor(obj: Any, converter: Converter) -> Reduction:
    converter.note("code", obj)
    cls = type(obj)
    base = next(base for base in _DESCRIPTORS if issubclass(cls, base))
    args = (obj.fget, obj.fset, obj.fdel, obj.__doc__) if base is property else (obj.__func__,)
    if cls is property:
        return cls, args
    return then(_rebuild.descriptor, (cls, base, args), _rebuild.set_fields, fields(obj))


def _partial_method(method: Any, converter: Converter) -> Reduction:
    """From Python 3.14 its `__new__` takes the function, which pickle does not give it."""
    if sys.version_info < (3, 14):
        return NotImplemented
    converter.note("code", method)
    return then(_rebuild.descriptor, (type(method), object, ()), _rebuild.set_fields, vars(method))


def _native_descriptor(obj: Any, converter: Converter) -> Reduction:
    converter.note("code", obj)
    return getattr, (obj.__objclass__, obj.__name__)


def _cell(cell: types.CellType, converter: Converter) -> Reduction:
    converter.note("code", cell)
    try:
        return _rebuild.cell, (), (None, {"cell_contents": cell.cell_contents})
    except ValueError:  # it is empty
        return _rebuild.cell, ()


def _type_variable(variable: Any, converter: Converter) -> Reduction:
    if _is_named(variable, converter):
        return NotImplemented
    converter.note("code", variable)
    options = {name: getattr(variable, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")}
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    if hasattr(variable, "has_default") and variable.has_default() and sys.version_info >= (3, 13):
        options["default"] = variable.__default__
    args = (variable.__name__, *getattr(variable, "__constraints__", ()))
    return _rebuild.type_variable, (type(variable).__name__, args, options)


def _new_type(new_type: Any, converter: Converter) -> Reduction:
    if _is_named(new_type, converter):
        return NotImplemented
    converter.note("code", new_type)
    return typing.NewType, (new_type.__name__, new_type.__supertype__)


def _is_named(obj: Any, converter: Converter) -> bool:
    if namespace_of(sys.modules.get(obj.__module__)).get(obj.__name__, _ABSENT) is not obj:
        return False
    script = converter.receiver.script
    guarded = obj.__module__ in _rebuild.MAIN_NAMES and script is not None and not script.binds(obj.__name__)
    return converter.receiver.can_import_module(obj.__module__) and not guarded


def _dataclass_marker(marker: Any, converter: Converter) -> Reduction:
    """Send by name the markers that `dataclasses` compares by identity."""
    name = next((name for name, value in vars(dataclasses).items() if value is marker), None)
    return NotImplemented if name is None else (_rebuild.imported_global, ("dataclasses", name))


def _mapping_proxy(proxy: Any, converter: Converter) -> Reduction:
    converter.note("view", proxy)
    return _rebuild.mapping_proxy, (python_internals.viewed_mapping(proxy),)


BY_TYPE: dict[type, Conversion] = {
    type: _class,
    **dict.fromkeys(_DESCRIPTORS, _descriptor),
    functools.partialmethod: _partial_method,
    types.GetSetDescriptorType: _native_descriptor,
    types.CellType: _cell,
    **dict.fromkeys(_TYPE_VARIABLES, _type_variable),
    typing.NewType: _new_type,
    **dict.fromkeys(python_internals.dataclass_marker_types(), _dataclass_marker),
    types.MappingProxyType: _mapping_proxy,  # here because every dataclass holds one
}


def for_class(cls: type) -> Conversion | None:
    if issubclass(cls, _DESCRIPTORS) and not pickles_itself(cls):
        return _descriptor
    return _class if issubclass(cls, type) else None
