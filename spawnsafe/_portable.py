"""`portable`: a callable that carries spawnsafe's pickler into plain pickle."""

from __future__ import annotations

import functools
import pickle
import types
from collections.abc import Callable
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Reduction, by_fields, labelled
from spawnsafe._pickling.credentials import pack_without_credentials
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.main_script import reimportable
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import warn
from spawnsafe._upstream import mp_internals

# Set during a save, which may pickle a callable's objects twice: inside its own pickle, and then in a converted file.
hook_answers: ContextVar[dict[Any, Any]] = ContextVar("hook_answers")


class Portable:
    """A callable that any pickler can send. Its name and module are part of the saved format."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __copy__(self) -> Portable:
        return self

    def __deepcopy__(self, memo: object) -> Portable:
        return self  # as for a function

    def __repr__(self) -> str:
        return f"portable({self.__wrapped__!r})"

    def __reduce__(self) -> Reduction:
        return _packed(self, may_be_stored=not mp_internals.is_spawning())


def _packed(portable: Portable, may_be_stored: bool = False) -> Reduction:
    # While a process starts, the reader is known to be a child, which imports the same script.
    receiver = ReceiverImports(reimportable() if mp_internals.is_spawning() else None)
    destination = Destination.NESTED if mp_internals.is_spawning() else Destination.BYTES
    packer = Packer(labelled("fn", portable), destination, receiver, reductions=hook_answers.get({}))
    payload = pack_without_credentials(packer) if may_be_stored else packer.pack()
    if payload.culprits:
        raise findings.refusal(payload)
    warn(findings.describe_warnings(payload, packer))
    return pickle.loads, (payload.stream.getvalue(),)


def _take_apart(portable: Portable) -> Reduction:
    return by_fields(portable, vars(portable))


registry.register(Portable, _take_apart)
ForkingPickler.register(Portable, _packed)  # multiprocessing's pickles go to a process, and not to a file
