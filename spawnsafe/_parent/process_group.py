"""The parent's part of `backend=`: choosing the backend without starting a device."""

from __future__ import annotations

import socket
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist

from spawnsafe._child.process_group import ADDRESS
from spawnsafe._ipc.protocol import GroupConfig
from spawnsafe._pickling import plugins
from spawnsafe._upstream import device_internals

# Device types whose runtime binds each process to a device by LOCAL_RANK, and refuses `set_device`.
# An integration adds its own.
bound_by_variables: set[str] = set()
# For device types whose own `device_count` may not be called.
device_counters: dict[str, Callable[[], int]] = {}


def plan(backend: object, nprocs: int) -> GroupConfig | None:
    """Check the option, and return what the ranks need in order to form their group."""
    if backend is None:
        return None
    if not isinstance(backend, str):
        raise TypeError(f'backend must be a name such as "auto" or "gloo", not {type(backend).__name__}')
    if not dist.is_available():
        raise ValueError("backend= needs torch.distributed, which this build of torch lacks")
    name = "".join(backend.lower().split())
    if name == "auto":
        name, device_type = _default_backend()
    else:
        device_type = _device_type(name, backend)
    if device_type is not None and nprocs > (count := _device_count(device_type)):
        raise ValueError(
            f"backend={backend!r} needs a {device_type} device for each rank, but nprocs is {nprocs} and {count} "
            f'{"is" if count == 1 else "are"} visible. Start fewer ranks, or run on the CPU with backend="gloo".'
        )
    selected = None if device_type in bound_by_variables else device_type
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return GroupConfig(name, selected, max(1, min(cores, torch.get_num_threads()) // nprocs), _free_port())


def _free_port() -> int:
    """Return a value for MASTER_PORT. Nothing of ours listens there, but a program may start a store of its own."""
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return probe.getsockname()[1]


def _default_backend() -> tuple[str, str | None]:
    accelerator = device_internals.accelerator_type()
    if accelerator is None or not hasattr(getattr(torch, accelerator), "set_device") or not _device_count(accelerator):
        return "gloo", None
    name = dist.Backend.default_device_backend_map.get(accelerator, "gloo")
    return name if dist.is_backend_available(name) else "gloo", accelerator


def _device_type(name: str, as_given: str) -> str | None:
    """Return the kind of device that a backend needs, if any. The name may be a list, like "cpu:gloo,cuda:nccl"."""
    known, needed = dist.Backend.backend_capability, []
    for device, _, backend in (part.rpartition(":") for part in name.split(",")):
        if problem := _why_unusable(backend):
            usable = ", ".join(repr(other) for other in ["auto", *known] if other == "auto" or not _why_unusable(other))
            raise ValueError(f"backend={as_given!r} {problem}; use one of {usable}")
        if (device or "," in name) and device not in known[backend]:
            form = " or ".join(f"'{supported}:{backend}'" for supported in known[backend])
            raise ValueError(f"backend={as_given!r} must pair {backend} with a device that it supports: {form}")
        devices = [device] if device else known[backend]
        needed += [] if "cpu" in devices else devices
    return next((device for device in needed if hasattr(getattr(torch, device, None), "set_device")), None)


def _why_unusable(backend: str) -> str | None:
    if backend not in dist.Backend.backend_capability:
        return "is unknown"
    if backend == "mpi":  # each rank would find itself in a group of one
        return "needs ranks that mpirun has started"
    if backend == "fake":
        return "only pretends to connect the ranks"
    return None if dist.is_backend_available(backend) else "is not in this build of torch"


def _device_count(device_type: str) -> int:
    plugins.activate(f"torch_{device_type}")  # how the packages of out-of-tree devices are named
    return device_counters.get(device_type, getattr(torch, device_type).device_count)()
