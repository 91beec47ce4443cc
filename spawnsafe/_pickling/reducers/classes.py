"""Classes that the receiver can't import, and the descriptors and typing objects found in them."""

from __future__ import annotations

import abc
import dataclasses
import enum
import inspect
import os
import sys
import types
import typing
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call, Conversion, Converter, Destination, Reduction, Unsendable, then
from spawnsafe._pickling.inspection import definer, namespace_of
from spawnsafe._pickling.receiver_imports import resolves
from spawnsafe._pickling.reducers.functions import goes_by_name
from spawnsafe._pickling.reducers.modules import globals_for, receiver_knows
from spawnsafe._upstream import python_internals

_ABSENT = object()
_LITERALS = (str, int, float, bool, bytes, type(None))
_BUILTIN_TYPE_NAMES = {cls: name for name, cls in vars(types).items() if type(cls) is type}


def _class(cls: type, converter: Converter) -> Reduction:
    if cls.__flags__ & python_internals.IMMUTABLE_TYPE or not cls.__flags__ & python_internals.HEAP_TYPE:
        return _native_class(cls, converter)
    token = _rebuild.class_tokens.get(cls)
    if token not in _rebuild.arrived and goes_by_name(cls, converter):
        return NotImplemented
    if token is None:
        token = os.urandom(16).hex()
        _rebuild.classes[token], _rebuild.class_tokens[cls] = cls, token
    converter.note("by-value", cls)
    if receiver_knows(token, converter):
        return _rebuild.known_class, (token, cls.__module__, cls.__qualname__)
    if any(type(value).__name__ == "instancemethod" for value in vars(cls).values()):
        raise Unsendable("native-class")

    make, arguments, attributes, virtual_subclasses = python_internals.take_class_apart(cls)
    steps = [Call(abc.ABCMeta.register, cls, subclass) for subclass in virtual_subclasses]
    if issubclass(cls, enum.Enum):
        steps += _enum_members(cls, arguments[3], attributes)
    else:
        _complete_statement(cls, arguments, attributes)
        owner, keywords = _hook_keywords(cls)
        if keywords:
            converter.note("class-keywords", cls)
        if any(keyword.default is keyword.empty for keyword in keywords):
            make, arguments = _rebuild.class_without_hook, [owner, make, *arguments]
    # Special methods first: filling the others may meet an instance, which needs them in order to load.
    for name in sorted(attributes, key=lambda name: not name.startswith("__")):
        steps.append(Call(_rebuild.fill_attribute, cls, name, attributes[name], label=f".{name}"))

    named = resolves(cls)
    # A child's class of a guarded name is another one. A message's reader may be a fork, which has this one.
    has_twin = named and (converter.destination is Destination.MESSAGE or not converter.receiver.is_guarded(cls))
    twin = (cls.__module__, cls.__qualname__) if has_twin else None
    if named and cls.__qualname__ == cls.__name__ and not converter.destination.outlives_process:
        home = globals_for(namespace_of(sys.modules[cls.__module__]), converter)[0]
        steps.insert(0, Call(_rebuild.provide, home, cls.__name__, cls))
    return then(_rebuild.by_value_class, (token, twin, make, *arguments), _rebuild.finish, steps)


def _native_class(cls: type, converter: Converter) -> Reduction:
    if cls in _BUILTIN_TYPE_NAMES and not resolves(cls) and cls not in (type(None), type(...), type(NotImplemented)):
        converter.note("by-value", cls)
        return _rebuild.imported_global, ("types", _BUILTIN_TYPE_NAMES[cls])
    return NotImplemented


def _complete_statement(cls: type, arguments: list[Any], attributes: dict[str, Any]) -> None:
    """Add what only has an effect if it is there when the class is made."""
    body = arguments[3]
    body["__qualname__"] = cls.__qualname__
    if type(cls) not in (type, abc.ABCMeta):
        return  # another metaclass would work through a finished class's attributes a second time
    if "__orig_bases__" in attributes:  # as written they may be factories, such as NamedTuple, that have already run
        arguments[2], body["__orig_bases__"] = cls.__bases__, attributes["__orig_bases__"]
    if isinstance(attributes.get("__slots__"), tuple | list | str):
        body["__slots__"] = attributes["__slots__"]
        for name in [name for name, value in attributes.items() if type(value) is types.MemberDescriptorType]:
            del attributes[name]
    # `__init_subclass__` often reads a plain setting, such as the name to register the class under.
    body.update((name, value) for name, value in attributes.items() if type(value) in _LITERALS)


def _hook_keywords(cls: type) -> tuple[type | None, list[inspect.Parameter]]:
    """The base whose `__init_subclass__` made this class, and the keywords that it names."""
    owner = next(filter(None, (definer(base, "__init_subclass__") for base in cls.__bases__)), None)
    hook = getattr(vars(owner)["__init_subclass__"], "__func__", None) if owner else None
    parameters = list(inspect.signature(hook).parameters.values())[1:] if hook else []
    return owner, [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _enum_members(cls: type[enum.Enum], members: dict[str, Any], attributes: dict[str, Any]) -> list[Call]:
    """cloudpickle leaves out aliases, and the attributes that `__init__` gave each member."""
    steps = []
    for name, member in cls.__members__.items():
        members[name] = member.value
        attributes.pop(name, None)
        own = {key: value for key, value in vars(member).items() if not (key[0] == key[-1] == "_")}
        steps += [Call(_rebuild.fill_member, cls, name, k, v, label=f".{name}.{k}") for k, v in own.items()]
    return steps


def _as_cloudpickle_does(obj: Any, converter: Converter) -> Reduction:
    return python_internals.cloudpickle_reducer(type(obj))(obj)


def _descriptor(obj: Any, converter: Converter) -> Reduction:
    converter.note("code", obj)
    return _as_cloudpickle_does(obj, converter)


def _type_variable(variable: Any, converter: Converter) -> Reduction:
    return NotImplemented if _is_named(variable, converter) else _descriptor(variable, converter)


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


def _missing(marker: object, converter: Converter) -> Reduction:
    return getattr, (dataclasses, "MISSING")


def _mapping_proxy(proxy: Any, converter: Converter) -> Reduction:
    converter.note("view", proxy)
    return _rebuild.mapping_proxy, (python_internals.viewed_mapping(proxy),)


_FIELD_KIND, _MISSING = python_internals.dataclass_marker_types()
BY_TYPE: dict[type, Conversion] = {
    type: _class,
    **dict.fromkeys((classmethod, staticmethod, property, types.GetSetDescriptorType, types.CellType), _descriptor),
    typing.TypeVar: _type_variable,
    typing.NewType: _new_type,
    _FIELD_KIND: _as_cloudpickle_does,
    _MISSING: _missing,
    types.MappingProxyType: _mapping_proxy,  # here because every dataclass holds one
}


def for_class(cls: type) -> Conversion | None:
    return _class if issubclass(cls, type) else None
