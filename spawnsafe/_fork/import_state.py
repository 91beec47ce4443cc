"""Gives a rank of the fork fallback what importing the script would have set in a spawned rank.

The parent can't tell which of its settings the import made and which came later. So, if it has any, new processes
import the script, one for each rank, and each returns its settings, random streams and signal handlers.
"""

from __future__ import annotations

import contextlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from spawnsafe import _rebuild
from spawnsafe._base.inspection import instance_dict
from spawnsafe._platform import signal_handlers
from spawnsafe._project.modules import Project, unwrap_descriptor
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._state import fields, settings
from spawnsafe._state.discovery import generator_types, state_of_module

# How far below a module's global a random generator is looked for, and in containers of what size.
_MOST_DEPTH, _MOST_ITEMS = 3, 200
Path = tuple[Any, ...]


class ImportState(NamedTuple):
    settings: list[settings.Captured]
    generators: dict[Path, Any]
    # How each handler is built, and the handler itself if it is a plain function.
    handlers: dict[int, tuple[list[Any], Any]]


def modules_to_import(fn: Any, receiver: ReceiverImports, inherit: bool) -> list[str]:
    """Return the project's modules that a spawned rank would import first, or none if they can't have set anything."""
    project = Project()
    names = ("__main__", str(getattr(unwrap_descriptor(fn), "__module__", "")))
    modules = [name for name in dict.fromkeys(names) if name in project.modules and receiver.can_import_module(name)]
    if not modules or any(project.owns(each) or project.owns(type(each)) for each in _handlers().values()):
        return modules
    changed = not inherit and (
        settings.changed_numeric_settings()
        or settings.changed_modes()
        or settings.seeded_streams()
        or any(_generators(project))
        or re.search(settings.SEEDS_PYTHON, project.source())
    )
    return modules if changed else []


def capture(rank: int, modules: list[str]) -> ImportState:
    """Runs in a new process, which has imported the script."""
    for name in modules:
        _rebuild.imported_module(name)
    captured = settings.capture_torch() | settings.capture_modes() | settings.capture_random_streams()
    generators = {path: fields.get(*place) for path, place in _generators(Project())}
    handlers = {
        number: (fields.describe_layers(handler), handler if _is_plain_function(handler) else None)
        for number, handler in _handlers().items()
    }
    return ImportState(list(captured.values()), generators, handlers)


def restore_settings(state: ImportState) -> None:
    for restore, value in state.settings:
        with contextlib.suppress(RuntimeError):  # torch refuses some mixtures of its older and newer TF32 settings
            restore(value)
    # Only the name is bound anew, so a generator that is an argument too continues the parent's stream there.
    for path, place in list(_generators(Project())):
        if path in state.generators:
            fields.put(*place, state.generators[path])


def restore_handlers(state: ImportState, of_parent: dict[int, Any]) -> None:
    """Install the import's signal handlers. The parent's own is best, since it refers to the parent's objects."""
    for number, (layers, function) in state.handlers.items():
        is_same = number in of_parent and fields.describe_layers(of_parent[number]) == layers
        if handler := of_parent[number] if is_same else function:
            signal_handlers.install({number: handler})


def _handlers() -> dict[int, Any]:
    installed = signal_handlers.installed().items()
    return {
        number: each for number, each in installed if not str(getattr(each, "__module__", "")).startswith("spawnsafe")
    }


def _is_plain_function(handler: Any) -> bool:
    return type(handler) is types.FunctionType and not handler.__closure__


def _generators(project: Project) -> Iterator[tuple[Path, fields.Place]]:
    """Yield the random generators in the project's modules, classes and small objects."""
    wanted = generator_types()
    libraries = {id(getattr(sys.modules.get("torch"), "default_generator", None))}

    def search(path: Path, owner: Any, kind: fields.Kind, values: dict[Any, Any]) -> Iterator[Any]:
        for key, value in values.items():
            cls = type(value)
            if type(key) not in (str, int) or id(value) in libraries:
                continue
            if issubclass(cls, wanted) and cls.__name__ != "SystemRandom":
                yield (*path, key), (owner, kind, key)
            elif len(path) <= _MOST_DEPTH and cls is dict and len(value) <= _MOST_ITEMS:
                yield from search((*path, key), value, "item", dict(value))
            elif len(path) <= _MOST_DEPTH and project.owns(value if issubclass(cls, type) else cls):
                attributes = vars(value) if issubclass(cls, type) else instance_dict(value)
                yield from search((*path, key), value, "attribute", dict(attributes))

    for name, namespace in project.modules.items():
        yield from search((name,), namespace, "item", state_of_module(namespace))
