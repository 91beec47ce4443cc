"""Puts a rank inside the process group that `backend=` asks for."""

from __future__ import annotations

import datetime
import os
import socket
import sys
from typing import Any

from spawnsafe._ipc.protocol import RankConfig
from spawnsafe._platform import system

ADDRESS = "127.0.0.1"
_STORE_TIMEOUT = datetime.timedelta(minutes=30)  # torch's default for a group
# Kept for the life of the rank. If `fn` destroys the group and makes its own from the variables, torch then reuses
# this store's server, where a new server would bind every interface.
_store: Any = None


def set_variables(config: RankConfig, rank: int) -> None:
    """Set torchrun's variables and the number of threads. This comes before the script, which may overrule them."""
    group, nprocs = config.group, config.nprocs
    if group is None or config.listener is None:
        return
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(nprocs), LOCAL_WORLD_SIZE=str(nprocs))
    os.environ.update(MASTER_ADDR=ADDRESS, MASTER_PORT=str(config.listener.getsockname()[1]))
    # Left to themselves, gloo and NCCL listen on the address of the host's name.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = os.environ.get(name) or system.LOOPBACK_INTERFACE
    if nprocs > 1 and not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(group.threads)
        torch = sys.modules.get("torch")
        if torch is not None and torch.get_num_threads() > group.threads:  # it has already read the variable
            torch.set_num_threads(group.threads)


def join(config: RankConfig, rank: int) -> None:
    """Select the rank's device and join the group, if the launch has one."""
    global _store
    if config.group is None or config.listener is None:
        return
    import torch
    import torch.distributed as dist

    if config.group.device_type is not None:
        getattr(torch, config.group.device_type).set_device(rank)
    store = _store = _connect(config.listener, rank)
    own_keys = dist.PrefixStore("spawnsafe", store)  # type: ignore[attr-defined]
    dist.init_process_group(config.group.backend, store=own_keys, rank=rank, world_size=config.nprocs)
    store.set(f"joined/{rank}", "")
    if rank == 0:  # the store ends with this rank, and the others need it until they have joined
        store.wait([f"joined/{other}" for other in range(config.nprocs)])


def explain_second_init(config: RankConfig, error: ValueError) -> None:
    """Add the fix to torch's error for a `fn` that still calls `init_process_group`."""
    if config.group is not None and type(error) is ValueError and "default process group twice" in str(error):
        error.args = (f"{error} backend= has already made the group: remove this call, or that option.",)


def leave(config: RankConfig) -> None:
    """Destroy the launch's group. Call this only after a success, because it may wait for the other ranks."""
    if config.group is not None:
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()


def _connect(listener: socket.socket, rank: int) -> Any:
    """Connect to the store. Rank 0 serves it, on the parent's socket: TCPStore's own would bind every interface."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    options: dict[str, Any] = {"timeout": _STORE_TIMEOUT, "wait_for_workers": False, "multi_tenant": True}
    port = listener.getsockname()[1]
    if rank == 0:
        options.update(is_master=True, master_listen_fd=listener.detach())
    listener.close()
    try:
        return TCPStore(ADDRESS, port, **options)
    except RuntimeError as error:
        if "libuv" not in str(error):
            raise
    # Windows wheels lack libuv, and in torch 2.4 it takes no socket.
    return TCPStore(ADDRESS, port, use_libuv=False, **options)
