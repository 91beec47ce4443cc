"""Private names of torch that concern how the ranks of a process group find each other."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def replace_tcp_store(port: int, make_store: Callable[[int], Any]) -> None:
    """Have `env://` and `tcp://` use `make_store(world_size)` where they would serve or connect to this port."""
    module = vars(importlib.import_module("torch.distributed.rendezvous"))
    stock = module["_create_c10d_store"]

    def create(hostname: str, asked_port: int, rank: int, world_size: int, *rest: Any) -> Any:
        return make_store(world_size) if asked_port == port else stock(hostname, asked_port, rank, world_size, *rest)

    module["_create_c10d_store"] = create
