"""Makes `torch.distributed` in a worker tell its parent's rank and size, as it does in a forked one."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

from spawnsafe._upstream import mp_internals, torch_internals


@dataclass(frozen=True)
class GroupStandIn:
    """Takes the place of one of the parent's process groups. It answers questions, and refuses to communicate."""

    backend: str
    own_rank: int
    ranks: tuple[int, ...]  # of its members, in the default group
    group_name: str

    def rank(self) -> int:
        return self.own_rank

    def size(self) -> int:
        return len(self.ranks)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise RuntimeError(
            "a worker can ask torch.distributed for its parent's rank and size, but is no member of the process "
            "group, and so can't take part in a collective. Call that in the rank itself."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.backend, self.own_rank, self.ranks, self.group_name)


def default_group() -> GroupStandIn | None:
    """Return the stand-in for this process's default group, if it has one."""
    dist = sys.modules.get("torch.distributed")
    return stand_in(dist.group.WORLD) if dist and dist.is_available() and dist.is_initialized() else None


def stand_in(group: Any) -> GroupStandIn:
    dist = sys.modules["torch.distributed"]
    ranks = tuple(dist.get_process_group_ranks(group))
    return GroupStandIn(str(dist.get_backend(group)), group.rank(), ranks, group.group_name)


def is_group_type(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))


def install(group: GroupStandIn) -> None:
    """Make a stand-in the default group, until this process forms a real one."""
    import torch.distributed as dist

    stock = dist.init_process_group

    @functools.wraps(stock)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if isinstance(dist.group.WORLD, GroupStandIn):
            if mp_internals.is_bootstrapping():  # the top of the script, which has already run in the parent
                return
            torch_internals.set_default_group(None)
        stock(*args, **kwargs)

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group
    torch_internals.set_default_group(group)


def _received(*fields: Any) -> GroupStandIn:
    group = GroupStandIn(*fields)
    return torch_internals.list_group(group, group.backend, group.ranks)
