"""Takes on the parent's state in a pool's worker that has already run its initializer, and perhaps some tasks.

Under fork those would have run after the state was there, so what they have set stands.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._platform import running_child
from spawnsafe._project.modules import Project
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._state import fields, fork_hooks, random_streams
from spawnsafe._state.contents import state_of_module
from spawnsafe._upstream import mp_internals

# Larger dictionaries and lists are data, and are only looked at whole.
_MOST_ITEMS = 200
# The id of what the import has left in each place, by the place's path. It is empty once the state has been taken.
_after_import: dict[tuple[Any, ...], int] = {}
_streams_after_import: set[bytes] = set()


def remember_import() -> None:
    _streams_after_import.update(map(pickle.dumps, random_streams.current().values()))
    _after_import[()] = 0
    _after_import.update((path, _version(value)) for path, _, value in _places())


def take(address: Any) -> None:
    if not _after_import:
        return
    modules = {path[0] for path in _after_import if path}
    changed = {
        path: (place, value)
        for path, place, value in _places()
        if path[0] in modules and _after_import.get(path) != _version(value)
    }
    # A global's object stays too if something in it has changed.
    changed_globals = {path[:2] for path in changed}
    holders = [(place, value) for path, place, value in _places() if path in changed_globals]
    lists = [(value, value.copy()) for _, value in changed.values() if type(value) is list]
    streams = [each for each in random_streams.current().values() if pickle.dumps(each) not in _streams_after_import]
    _after_import.clear()
    with mp_internals.connect_to_parent(address) as link:
        before_import, payload = running_child.receive_object(link)
    before_import()
    warn(Report(warnings=findings.left_out(payload.open().load()[1])))
    fork_hooks.run()
    for place, value in [*holders, *changed.values()]:
        fields.put(*place, value)
    for value, items in lists:
        value[:] = items
    for restore in streams:
        restore()


def _version(value: Any) -> int:
    return id(value) + len(value) if type(value) is list else id(value)


def _places() -> Iterator[tuple[tuple[Any, ...], fields.Place, Any]]:
    """Yield each global of the project, and each item or attribute of one, with its path and its place."""
    for module, namespace in (project := Project()).modules.items():
        for name, value in state_of_module(namespace).items():
            yield (module, name), (namespace, "item", name), value
            is_foreign_class = issubclass(type(value), type) and not project.owns(value)
            if namespace_of(value) or is_foreign_class or (callable(value) and not issubclass(type(value), type)):
                continue
            kind: fields.Kind = "item" if isinstance(value, dict) and len(value) <= _MOST_ITEMS else "attribute"
            for key, inner in fields.read(value, kind).items():
                yield (module, name, key), (value, kind, key), inner
