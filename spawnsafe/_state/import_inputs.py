"""Has a child import a module with the parent's settings if the parent imported it late, as after parsing its flags.

The state is set only after all imports, which is too late for a base class or a file that a module's top chooses.
So those imports get copies of the data that they read.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call
from spawnsafe._project import sources
from spawnsafe._project.import_order import names_before
from spawnsafe._project.module_tops import assigned_through_globals, top_of
from spawnsafe._project.modules import Project
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._state import fields
from spawnsafe._state.contents import is_data, is_simple
from spawnsafe._state.small_pickles import plain_pickle
from spawnsafe._state.usage import Usage


def step(project: Project, usage: Usage, receiver: ReceiverImports) -> Call | None:
    """Return the call that imports the late modules, if code before their import may have changed what they read."""
    inputs = {where: value for where, value in _inputs(project, usage) if receiver.can_import_module(where[0])}
    if not (inputs and usage.script and usage.script.tree):
        return None
    late = tuple(filter(receiver.can_import_module, usage.late_modules))
    before = names_before(usage.script.tree, late, frozenset(project.modules))
    # What such a module assigns itself is a result of its import, and may be frozen by now.
    codes = filter(None, (sources.code_of(project.modules[module]) for module in late))
    assigned = {name for code in codes for chain in assigned_through_globals(top_of(code)[0]) for name in chain[-2:]}
    pickles, after_changes = {}, set[str]()
    for where, value in inputs.items():
        owner = project.modules[where[0]][where[1]]
        aliases = (name for name, each in project.modules.get("__main__", {}).items() if each is owner)
        names = {where[1], *(() if is_simple(owner) else aliases)}
        readers = [module for module in late if names & before[module]] if where[1] not in assigned else []
        if readers and (data := plain_pickle(value, runs_library_hooks=True, excluded_modules=late)):
            pickles[where] = data
            after_changes.update(readers)
    first, then = ([module for module in late if (module in after_changes) is each] for each in (False, True))
    return Call(_import_in_order, first, pickles, then) if pickles else None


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


def _import_in_order(first: list[str], pickles: dict[tuple[str, ...], bytes], then: list[str]) -> None:
    _try_to_import(first)
    with contextlib.ExitStack() as originals:
        for where, data in pickles.items():
            with contextlib.suppress(Exception):
                _swap(where, data, originals)
        _try_to_import(then)


def _try_to_import(modules: list[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception, SystemExit):  # the step that sets its state tries again
            _rebuild.imported_globals(module)


def _swap(where: tuple[str, ...], data: bytes, originals: contextlib.ExitStack) -> None:
    module, *classes, name = where
    namespace = fields.module_globals(module)
    place: fields.Place = (namespace[classes[0]], "attribute", name) if classes else (namespace, "item", name)
    if plain_pickle(own := fields.get(*place), runs_library_hooks=True) != data:
        fields.put(*place, pickle.loads(data))
        if own is not fields.ABSENT:  # the state fills it in place
            originals.callback(fields.put, *place, own)
