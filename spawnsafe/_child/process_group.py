"""Puts a rank inside the process group that `backend=` asks for."""

from __future__ import annotations

import os
import sys
from collections import Counter
from typing import Any

from spawnsafe._ipc.protocol import GroupConfig
from spawnsafe._platform import system
from spawnsafe._upstream import rendezvous_internals, torch_internals

ADDRESS = "127.0.0.1"


def set_variables(group: GroupConfig, rank: int, nprocs: int) -> None:
    """Set torchrun's variables and the number of threads. This comes before the script, which may read them."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(nprocs), LOCAL_WORLD_SIZE=str(nprocs))
    os.environ.update(MASTER_ADDR=ADDRESS, MASTER_PORT=str(group.port))
    # Left to themselves, gloo and NCCL listen on the address of the host's name.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = os.environ.get(name) or system.LOOPBACK_INTERFACE
    if nprocs > 1 and not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(group.threads)
        torch = sys.modules.get("torch")
        if torch is not None and torch.get_num_threads() > group.threads:  # it has already read the variable
            torch.set_num_threads(group.threads)


def join(group: GroupConfig, rank: int, nprocs: int, store_path: str) -> None:
    """Select the rank's device and join the group.

    The ranks meet in a file of the launch's private folder. Any user of the machine could join a store on a port.
    """
    import torch
    import torch.distributed as dist

    if group.device_type is not None:
        getattr(torch, group.device_type).set_device(rank)
    store = dist.FileStore(store_path)  # type: ignore[attr-defined]
    groups_of_size: Counter[int] = Counter()

    def unused_keys(world_size: int) -> Any:
        groups_of_size[world_size] += 1  # a group that `fn` makes must not read the addresses of an earlier one
        return dist.PrefixStore(f"{world_size}/{groups_of_size[world_size]}", store)  # type: ignore[attr-defined]

    rendezvous_internals.replace_tcp_store(group.port, unused_keys)
    dist.init_process_group(group.backend, f"tcp://{ADDRESS}:{group.port}", rank=rank, world_size=nprocs)
    # gloo fails in a rank that is still connecting when a quick peer leaves.
    store.set(f"joined/{rank}", "")
    store.wait([f"joined/{peer}" for peer in range(nprocs)])


def leave() -> None:
    """Destroy the launch's group. Call this only after a success, because it may wait for the other ranks."""
    import torch.distributed as dist

    if dist.is_initialized():
        # In torch 2.4, a group that frees its gloo backend holds the GIL as it joins threads that may need it.
        backends = torch_internals.cpu_backends()
        dist.destroy_process_group()
        del backends
