"""Classes and functions that a module gained after its import, so that a message's reader may lack their names.

Graph libraries make the class of a batch on first use, and that use is in a DataLoader's worker.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import pkgutil
import sys
import types
from typing import Any

from spawnsafe._pickling.converter import ALWAYS_IMPORTED, Reduction
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._pickling.reducers import find_code_conversion
from spawnsafe._project.receiver_imports import ReceiverImports, module_code, resolves


def reduce(thing: Any) -> Reduction | None:
    """Return what loads as the reader's object of this name, or else as a copy. None if the name is enough."""
    if not (type(thing) is types.FunctionType or isinstance(thing, type)) or not _is_late(thing):
        return None
    by_value = _by_value(thing)
    return by_value and (_named_or_loaded, (f"{thing.__module__}:{thing.__qualname__}", by_value))


def _is_late(thing: Any) -> bool:
    names = _names_at_import(str(thing.__module__))
    return names is not None and thing.__qualname__.partition(".")[0] not in names and resolves(thing)


@functools.cache
def _names_at_import(module: str) -> frozenset[str] | None:
    package = module.partition(".")[0]
    code = None if package in ALWAYS_IMPORTED or package in sys.stdlib_module_names else module_code(module)
    return None if code is None or ("*",) in code.co_consts else frozenset(code.co_names)


class _WithoutLateNames(ReceiverImports):
    def can_import(self, thing: Any) -> bool:
        return super().can_import(thing) and not _is_late(thing)


@functools.lru_cache(maxsize=256)
def _by_value(thing: Any) -> bytes | None:
    receiver = _WithoutLateNames.with_all_names()
    payload = Packer(thing, Destination.MESSAGE, receiver, find_conversion=find_code_conversion).pack()
    return None if payload.culprits else payload.stream.getvalue()  # with culprits, the name may do after all


def _named_or_loaded(name: str, by_value: bytes) -> Any:
    with contextlib.suppress(AttributeError, ImportError):
        return pkgutil.resolve_name(name)
    return pickle.loads(by_value)
