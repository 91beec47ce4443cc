"""The one answer to "where is this going?": who loads a pickle and, if that is a child, whose state wins."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Destination(enum.Enum):
    """Who will load the pickle."""

    CHILD = enum.auto()  # a process that is being started
    FORKED_CHILD = enum.auto()  # a fork of this process, which still gets a copy of the objects
    PARENT = enum.auto()  # the reader of a result or an exception, after the sender has gone
    MESSAGE = enum.auto()  # the other end of a queue or a pipe
    NESTED = enum.auto()  # a child that stock multiprocessing is starting; our pickle is inside its pickle
    BYTES = enum.auto()  # an unknown reader of a plain pickle
    FILE = enum.auto()  # the reader of a checkpoint

    @property
    def is_child(self) -> bool:
        return self in (Destination.CHILD, Destination.FORKED_CHILD)

    @property
    def has_attachments(self) -> bool:
        """Whether spawnsafe does the loading, and so can hand things over beside the stream."""
        return self.is_child or self is Destination.PARENT

    @property
    def outlives_process(self) -> bool:
        return self in (Destination.BYTES, Destination.FILE)


@dataclass(frozen=True)
class Start:
    """How children start. Torch's start gives them what their import makes, and fork's the parent's state."""

    # Why the start is fork's, as words that follow "because". Empty for torch's start.
    reason: str = ""
    for_ranks: bool = False
    # The program has asked for what fork does: through `get_context()`, or through a framework that would fork.
    replaces_fork: bool = False
    # The installed packages to treat as the project's own.
    packages: frozenset[str] = frozenset()
    # `inherit=False` has ruled out fork's start, so nothing that is found can change the start.
    is_fixed: bool = False

    @property
    def has_parents_state(self) -> bool:
        return bool(self.reason)

    @property
    def shares_arguments(self) -> bool:
        """Whether tensors among the arguments move to shared memory. Otherwise a child's writes to them are its own."""
        return not self.has_parents_state or (self.for_ranks and not self.replaces_fork)

    @property
    def allows_placeholders(self) -> bool:
        """Whether what can't travel is an error only once a child uses it."""
        return self.has_parents_state and self.replaces_fork and not self.for_ranks

    def describe(self) -> str:
        """Say which start this is, and why."""
        if self.reason:
            return f"fork's start, with the parent's state, because {self.reason}"
        return "torch's start, with what importing the script makes, because torch could have made it or inherit is off"


TORCH_START = Start()
