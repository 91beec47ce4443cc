"""What the parent tells its ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from spawnsafe._ranks.transport.shipment import Delivery, Shipment


class Job(NamedTuple):
    fn: Callable[..., Any]
    args: Any
    kwargs: Mapping[str, Any]


@dataclass
class Orders:
    """What all ranks of a launch are told."""

    cargo: Shipment | Delivery | Job  # a Job is inherited through fork
    script: dict[str, str] = field(default_factory=dict)  # how to import the main script, if at all
    keep_results: bool = False
    trial: bool = False  # only load, and say what fails
    # For ranks of the fork fallback: the tensors that were shared for them.
    look_spawned: list[Any] | None = None
    # Filled in by the supervisor.
    barrier: int = 0  # how many ranks must have loaded before any goes on
    parent_releases: bool = False
    answers_for_stack: bool = False
    inherited_setup: Callable[[], None] | None = None
