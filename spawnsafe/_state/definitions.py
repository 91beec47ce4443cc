"""Finds the data that a definition holds out of sight: behind a library's decorator, or in what a factory has made."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from spawnsafe._pickling.converter import Call
from spawnsafe._project.functions import layers_of, unwrap_descriptor
from spawnsafe._project.modules import Project
from spawnsafe._state import fields
from spawnsafe._state.contents import is_data


class Holder(NamedTuple):
    """Some fields of a function or class that has no name of its own. `find` loads as the child's."""

    find: Call
    kind: fields.Kind
    values: dict[str, Any]


def behind_decorators(value: Any, place: fields.Place, project: Project) -> Iterator[Holder]:
    """Yield the public attributes of each wrapper, and the closures of those that are the project's."""
    for index, layer in enumerate(layers_of(value)):
        if type(layer) is types.FunctionType:
            find = layer_at(place, index)
            yield Holder(find, "attribute", _data({key: each for key, each in vars(layer).items() if key[0] != "_"}))
            if project.owns(layer):
                yield Holder(find, "cell", _data(fields.read(layer, "cell")))


def layer_at(place: fields.Place, index: int) -> Call:
    return Call(operator.getitem, Call(layers_of, Call(fields.get, *place)), index)


def in_local_bases(cls: type, project: Project) -> Iterator[Holder]:
    """Yield the attributes of each base class that a function has made, and the closures of its methods."""
    for index, base in enumerate(cls.__mro__):
        if index and "<locals>" in base.__qualname__ and project.owns(base):
            find = Call(operator.getitem, Call(getattr, cls, "__mro__"), index)
            yield Holder(find, "attribute", _data(vars(base)))
            for name, member in vars(base).items():
                yield from behind_decorators(member, (find, "attribute", name), project)


def generated_defaults(cls: type) -> dict[str, tuple[Any, Any]]:
    """Return the default arguments of a constructor that a library has compiled, as for a named tuple."""
    functions = {name: unwrap_descriptor(vars(cls).get(name)) for name in ("__new__", "__init__")}
    return {
        name: (each.__defaults__, each.__kwdefaults__)
        for name, each in functions.items()
        if type(each) is types.FunctionType and each.__code__.co_filename.startswith("<")
        if each.__defaults__ or each.__kwdefaults__
    }


def _data(values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if is_data(name, value)}
