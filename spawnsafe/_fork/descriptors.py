"""Lists the open descriptors that have no known owner, and that a native object may therefore hold."""

from __future__ import annotations

import contextlib
import gc
import sys
from multiprocessing import connection, heap

from spawnsafe._fork.process import in_jupyter_kernel
from spawnsafe._platform import anonymous_memory, linux
from spawnsafe._upstream import mp_internals

_STATELESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/shm/torch_", "/dev/nvidia")
_TENSORS = f"/memfd:{anonymous_memory.NAME}"


def unexplained(harmless_files: set[str]) -> dict[int, str]:
    """Return what each descriptor without a known owner is open on."""
    targets = linux.descriptor_targets()
    standard = {targets.get(number) for number in _standard_descriptors()}
    known = _multiprocessing_descriptors() | (_kernel_descriptors(targets) if in_jupyter_kernel() else set())
    known_targets = (
        standard | harmless_files | {targets.get(number) for number in known if targets.get(number, "")[:1] == "/"}
    )
    return {
        number: target
        for number, target in targets.items()
        if number not in known and target not in known_targets and not target.startswith((*_STATELESS, _TENSORS))
    }


def _standard_descriptors() -> set[int]:
    numbers = {0, 1, 2}
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # a stream that has been replaced need not have one
            numbers.add(stream.fileno())
    return numbers


def _multiprocessing_descriptors() -> set[int]:
    numbers = {mp_internals.tracker_descriptor() or 0, *mp_internals.resource_sharer_descriptors()}
    popen = getattr(sys.modules.get("multiprocessing.popen_fork"), "Popen", ())
    for obj in gc.get_objects():
        if issubclass(type(obj), connection.Connection) and not obj.closed:
            numbers.add(obj.fileno())
        elif type(obj) is heap.Arena:
            numbers.add(obj.fd)
        elif issubclass(type(obj), popen):  # of a child that has ended
            numbers.update(mp_internals.popen_descriptors(obj))
    return numbers


def _kernel_descriptors(targets: dict[int, str]) -> set[int]:
    """Return a Jupyter kernel's descriptors: its ports, its pipes and local sockets, and its history file."""
    import psutil

    links = psutil.Process().net_connections("inet")
    ports = {link.laddr.port for link in links if link.status == psutil.CONN_LISTEN}
    ends = {link.laddr for link in links}  # the kernel also connects to itself
    outgoing = {link.fd for link in links if link.laddr.port not in ports and link.raddr not in ends}
    outgoing.update(filter(linux.is_local_client, targets))
    return {
        number
        for number, target in targets.items()
        if (not target.startswith("/") and number not in outgoing) or "history.sqlite" in target
    }
