"""Has a child import a module with the parent's settings if the parent imported it late, as after parsing its flags.

The state is set only after all imports, which is too late for a base class or a file that a module's top chooses.
So those imports get copies of the data that they read.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Container, Iterator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call
from spawnsafe._project.modules import Project
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._state import fields
from spawnsafe._state.contents import is_data
from spawnsafe._state.small_pickles import plain_pickle
from spawnsafe._state.usage import Usage


def step(project: Project, usage: Usage, receiver: ReceiverImports) -> Call | None:
    """Return the call that imports the late modules, if they read any data of the others."""
    inputs = ((where, value) for where, value in _inputs(project, usage) if receiver.can_import_module(where[0]))
    pickles = {where: data for where, value in inputs if (data := plain_pickle(value, usage.late_modules))}
    if not pickles:
        return None
    return Call(_import_with, list(filter(receiver.can_import_module, usage.late_modules)), pickles)


def _inputs(project: Project, usage: Usage) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each global or class attribute with its module and its path there."""
    modules = {id(namespace): name for name, namespace in project.modules.items() if name not in usage.late_modules}
    for namespace, name, _ in usage.on_import.reads.values():
        if (module := modules.get(id(namespace))) is None or name not in namespace:
            continue
        if issubclass(type(value := namespace[name]), type) and project.owns(value):
            attributes = vars(value).items()
            yield from (((module, name, key), each) for key, each in attributes if is_data(key, each))
        elif is_data(name, value):
            yield (module, name), value


def _import_with(modules: list[str], pickles: dict[tuple[str, ...], bytes]) -> None:
    """If an import fails with these values, it is made again with the child's own, as it is for any other module."""
    with contextlib.ExitStack() as originals:
        for where, data in pickles.items():
            with contextlib.suppress(Exception):
                _swap(where, data, originals, modules)
        for module in modules:
            with contextlib.suppress(Exception, SystemExit):
                _rebuild.imported_globals(module)


def _swap(where: tuple[str, ...], data: bytes, originals: contextlib.ExitStack, late: Container[str]) -> None:
    module, *classes, name = where
    namespace = fields.module_globals(module)
    place: fields.Place = (namespace[classes[0]], "attribute", name) if classes else (namespace, "item", name)
    if plain_pickle(own := fields.get(*place), late) != data:
        fields.put(*place, pickle.loads(data))
        if own is not fields.ABSENT:  # the state fills it in place
            originals.callback(functools.partial(fields.put, *place, own))
