"""Has a child import a module with the parent's settings if the parent imported it late, as after parsing its flags.

The state is set only after all imports, which is too late for a base class or a file that a module's top chooses.
So those imports get copies of the data that they read.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call
from spawnsafe._project.modules import Project
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._state import fields
from spawnsafe._state.contents import is_data, is_simple
from spawnsafe._state.small_pickles import plain_pickle
from spawnsafe._state.usage import Usage


def step(project: Project, usage: Usage, receiver: ReceiverImports) -> Call | None:
    """Return the call that imports the late modules, if they read any data of the others."""
    inputs = ((where, value) for where, value in _inputs(project, usage) if receiver.can_import_module(where[0]))
    dumps = functools.partial(plain_pickle, runs_library_hooks=True, excluded_modules=usage.late_modules)
    pickles = {where: data for where, value in inputs if (data := dumps(value))}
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
    """Import with all the values, and after a failure with the simple ones: a registry may refuse a second entry.

    A module that fails both times is imported with the child's own values, as any other is.
    """
    for takes in (lambda _: True, is_simple):
        with contextlib.ExitStack() as originals:
            for where, data in pickles.items():
                with contextlib.suppress(Exception):
                    _swap(where, data, takes, originals)
            if all([_imports(module) for module in modules]):  # noqa: C419  # each one is tried
                return


def _imports(module: str) -> bool:
    with contextlib.suppress(Exception, SystemExit):
        _rebuild.imported_globals(module)
        return True
    return False


def _swap(where: tuple[str, ...], data: bytes, takes: Callable[[Any], bool], originals: contextlib.ExitStack) -> None:
    module, *classes, name = where
    namespace = fields.module_globals(module)
    place: fields.Place = (namespace[classes[0]], "attribute", name) if classes else (namespace, "item", name)
    if plain_pickle(own := fields.get(*place), runs_library_hooks=True) != data and takes(value := pickle.loads(data)):
        fields.put(*place, value)
        if own is not fields.ABSENT:  # the state fills it in place
            originals.callback(fields.put, *place, own)
