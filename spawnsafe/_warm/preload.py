"""Chooses what a warm process imports: the libraries that the user's code, or the payload, names."""

from __future__ import annotations

import sys
import types
from collections.abc import Collection, Iterable, Iterator

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project.origin import Origin, origin
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import torch_internals

# What a child imports whatever it runs, in order to load, to send on a queue and to return a result.
_OURS = (
    "spawnsafe._child.rank",
    "spawnsafe._child.worker",
    "spawnsafe._ipc.results",
    "spawnsafe._parent.multiprocessing_patches",
    "spawnsafe._parent.workers",
    "spawnsafe._pickling.messages",
    "spawnsafe._project.repeated_import",
    "spawnsafe._state.manifest",
    "spawnsafe._state.parent_state",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "hmac",
    "pkgutil",
)
# NumPy imports this one on first use, and each DataLoader worker seeds it.
_WITH_TORCH = ("torch", "numpy.random")
# Stands for all that the server has learned from ranks.
LEARNED = "<learned>"
_CORE = frozenset({"spawnsafe", "torch", "numpy", *sys.stdlib_module_names})


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_core(module: str) -> bool:
    """Whether the module is part of what every warm process needs, however it was installed."""
    return package_of(module) in _CORE or module.startswith(torch_internals.GENERATED_MODULES)


def is_essential(module: str) -> bool:
    """Whether a warm process without this module would be of no use."""
    return module in _OURS or module in _WITH_TORCH


def unit_of(module: str) -> str:
    """Return what to leave out if a module is unfit: its package, unless every child needs that."""
    return module if is_core(module) else package_of(module)


def wanted(named_by_payload: Iterable[str], script_is_imported: bool, unfit: Collection[str]) -> list[str]:
    """List the libraries to import, by following the script, the project's modules and the unfit packages."""
    pending = [*named_by_payload, *(["__main__"] if script_is_imported else [])]
    seen, libraries = set(), set()
    while pending:
        name = pending.pop()
        if name in seen or name not in sys.modules:
            continue
        seen.add(name)
        # An integration is followed too, so that what its library's import does is put down to that library.
        if unit_of(name) in unfit or _is_users(name) or name.startswith("spawnsafe._integrations."):
            pending.extend(_origins(namespace_of(sys.modules[name]).values()))
        elif namespace_of(sys.modules[name]).get("__spec__") is not None:
            libraries.add(name)
    first = [*_OURS, *(_WITH_TORCH if "torch" in sys.modules else ())]
    return [*first, *(name for name in list(sys.modules) if name in libraries and name not in first)]


def _is_users(module: str) -> bool:
    return module in MAIN_NAMES or not (is_core(module) or origin(module) is Origin.LIBRARY)


def _origins(values: Iterable[object]) -> Iterator[str]:
    for value in list(values):
        if issubclass(type(value), types.ModuleType):
            yield str(namespace_of(value).get("__name__"))
        elif type(value) is types.FunctionType or issubclass(type(value), type):
            yield str(getattr(value, "__module__", None))
