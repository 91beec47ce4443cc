"""What a source of idle children is asked for, and what it must offer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from spawnsafe._ipc.protocol import ChildConfig
from spawnsafe._pickling.pack import Payload
from spawnsafe._warm import preload
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.inputs import ImportRecord


class CannotPreload(Exception):
    """Raised with the packages that must not be imported ahead of need, and the reason for each."""


class Request(NamedTuple):
    modules: list[str]
    unfit: Collection[str]
    count: int = 1  # type: ignore[assignment]
    for_ranks: bool = False
    own_variables: Collection[str] = ()  # each child sets these for itself, before it imports the script
    will_repeat: bool = True

    def allows(self, module: str) -> bool:
        return preload.unit_of(module) not in self.unfit

    def check(self, record: ImportRecord) -> None:
        """Raise CannotPreload unless these imports may stand in for the children's own."""
        readers = ((package, name) for name in self.own_variables for package in record.variables.get(name, ()))
        if unfit := record.unfit | {package: f"importing {package} reads {name}" for package, name in readers}:
            raise CannotPreload(unfit)


class LoaderStart(NamedTuple):
    """The start of a DataLoader's workers, which get the parent's state."""

    loader: Any
    count: int  # type: ignore[assignment]
    config: ChildConfig  # without a payload
    payload: Payload
    stack: ExitStack  # closes once the workers have started


class Source(Protocol):
    def request(self, request: Request) -> Callable[[], list[IdleChild]]:
        """Ask for idle children, or raise CannotPreload. Return the function that waits for them, or for fewer."""

    def start_early(self, modules: list[str]) -> None:
        """Begin with these imports, if that can be done before the number of children is known."""

    def close(self) -> None:
        """End every process that has not been handed out."""

    def close_after_fork(self) -> None:
        """Close a forked child's copies of the links."""
