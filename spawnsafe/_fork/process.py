"""Finds the threads, children and device runtimes in this process that a forked child could not work with."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import re
import sys
import threading
import time
from collections.abc import Iterator

from spawnsafe._fork import openblas
from spawnsafe._platform import linux
from spawnsafe._report import text
from spawnsafe._report.finding import Finding
from spawnsafe._upstream import mp_internals, python_internals, torch_internals, xla_internals

_CUDA_NOT_INITIALIZED = 3
# Native threads that a child does not miss: libcuda's idle one, jemalloc's, and the server of a TCPStore.
_HARMLESS_NATIVE_THREADS = ("cuda0000", "jemalloc_bg_thd", "pt_tcpstore_uv")
_KERNEL_NATIVE_THREADS = "ZMQbg/"
_KERNEL_PACKAGES = ("ipykernel.", "IPython.", "google.colab.")
_KERNEL_THREAD_NAMES = ("_colab_inspector_thread",)
_MEMORY_PER_RANK = 32 << 20
_AFTER_THE_LAUNCH = "Do that inside fn, or after the launch."


def blockers(asked_for: bool = False, dry_run: bool = False) -> list[Finding]:
    """Return the reasons against a fork. Call this on the thread that will fork, whose OpenMP pool it pauses.

    `asked_for` means that the user has chosen fork, and `dry_run` that no fork may happen, not even a trial.
    """
    if not linux.has_proc():
        return [Finding("platform", sys.platform, reason="Fork can be shown to be safe only on Linux.")]
    found = [*runtimes(), *_children(asked_for), *_python_threads()]
    stubborn = linux.pause_openmp()
    if stubborn and asked_for and not _native_threads(dry_run):
        stubborn = []  # there is no pool, and no tensors will be shared, which could start one
    for library in stubborn:
        reason = "This OpenMP runtime can't be paused, and its pool would hang a child."
        fix = "Import what loads it inside fn. If that is torch, a newer one brings a runtime that can."
        found.append(Finding("openmp", library, reason=reason, fix=fix))
    # A runtime has threads of its own, and naming them as well would only bury the cause.
    return found or _native_threads(dry_run)


def stop_thread_pools() -> None:
    """End the threads that a forked child would wait on. This is the last step: no tensor work may follow it."""
    for thread in filter(_is_progress_monitor, threading.enumerate()):
        thread.exit()  # type: ignore[attr-defined]  # the next progress bar starts another
    linux.flush_native_output()  # or each rank would write it again
    linux.pause_openmp()


def _is_progress_monitor(thread: threading.Thread) -> bool:
    return thread.name == "tqdm_monitor" and hasattr(thread, "exit")


def in_jupyter_kernel() -> bool:
    return any(_is_kernel_thread(thread) for thread in threading.enumerate())


def memory_blockers(nprocs: int) -> list[Finding]:
    """Require free memory for one more copy of the parent and a little for each rank, which copies what it touches."""
    import psutil

    own = psutil.Process().memory_info()
    need = own.rss - getattr(own, "shared", 0) + nprocs * _MEMORY_PER_RANK
    free = min(psutil.virtual_memory().available, linux.cgroup_free_memory())
    if need <= free:
        return []
    reason = f"Forked ranks may need {text.size(need)} of memory, and {text.size(free)} is free."
    return [Finding("memory", "this process", reason=reason, fix="Load large data inside fn.", size=need)]


def cuda_driver_started() -> bool:
    """True if the driver says that it has started. torch's own flag stays false after most calls that start it."""
    context = ctypes.c_void_p()
    drivers = (ctypes.CDLL(library) for library in linux.loaded_libraries(r"libcuda\.so"))
    try:
        return any(driver.cuCtxGetCurrent(ctypes.byref(context)) != _CUDA_NOT_INITIALIZED for driver in drivers)
    except (OSError, AttributeError):  # its file has been replaced since it was loaded, so there is no evidence
        return True


def runtimes() -> Iterator[Finding]:
    """Yield the devices that this process has started, and its process group."""
    torch = sys.modules.get("torch")
    if cuda_driver_started():
        yield Finding(
            "accelerator",
            "the CUDA driver",
            reason="It is initialised, and a forked child can't use it.",
            fix="Even torch.cuda.is_available(), pin_memory(), or a backward pass or optimizer step on the CPU\n"
            f"starts it. {_AFTER_THE_LAUNCH}\n"
            "With PYTORCH_NVML_BASED_CUDA_CHECK=1 in the environment, is_available() leaves it alone.",
        )
    elif torch is not None:
        # TorchTPU is a custom backend. Its `torch.tpu.is_initialized` asks the runtime without starting it.
        for name in dict.fromkeys(("cuda", "xpu", "mtia", "hpu", "tpu", torch_internals.custom_backend_name())):
            if getattr(vars(torch).get(name), "is_initialized", bool)():
                reason = "It is initialised, and a forked child can't use it."
                yield Finding("accelerator", f"torch.{name}", reason=reason, fix="Use the device only inside fn.")
    if xla_internals.xla_runtime_started():
        reason = "It is initialised, and a forked child would hang on it."
        yield Finding("accelerator", "the XLA runtime", reason=reason, fix="Use XLA devices only inside fn.")
    dist = torch.distributed if torch is not None and torch.distributed.is_available() else None
    if dist is not None and isinstance(dist.group.WORLD, dist.ProcessGroup):  # a worker has a stand-in
        yield Finding(
            "process-group",
            "torch.distributed",
            reason="A process group is initialised; its threads and sockets do not survive a fork.",
            fix="Call init_process_group inside fn, or destroy_process_group() before the launch.",
        )


def _children(asked_for: bool) -> Iterator[Finding]:
    for child in multiprocessing.active_children():
        if asked_for and re.fullmatch(r"\w*Manager-[\d:]+", child.name):
            continue  # its proxies reconnect in a child, and Lightning always has one when it forks
        yield Finding(
            "child-process",
            f"process {child.name!r} (pid {child.pid})",
            reason="It is a live child, such as a DataLoader worker, whose pipes the ranks would share.",
            fix="End it before the launch, or start it inside fn.",
        )


def _python_threads() -> Iterator[Finding]:
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not _is_harmless(thread):
            yield Finding(
                "running-thread",
                f"thread {thread.name!r}",
                reason="A lock that it holds at the fork would stay locked in the ranks.",
                fix="Start it after the launch or inside fn, or end it first.",
            )


def _is_harmless(thread: threading.Thread) -> bool:
    return (
        mp_internals.is_multiprocessing_thread(thread)
        or thread.name == "QueueFeederThread"  # one that is just ending has forgotten its target
        or type(thread).__module__ == "zmq.utils.garbage"  # after a kernel's large output; a child starts its own
        or _is_progress_monitor(thread)
        or _is_kernel_thread(thread)
    )


def _is_kernel_thread(thread: threading.Thread) -> bool:
    owners = (type(thread), python_internals.thread_target(thread))
    modules = (f"{getattr(owner, '__module__', '')}." for owner in owners)
    return thread.name in _KERNEL_THREAD_NAMES or any(module.startswith(_KERNEL_PACKAGES) for module in modules)


def _native_threads(dry_run: bool) -> list[Finding]:
    if _unknown_native_threads():
        openblas.stop_threads()
    if (names := _lasting_native_threads()) and not dry_run:
        linux.drop_fork_aware_pools()
        names = _lasting_native_threads()
    elif names:
        ending_at_fork = openblas.count_unstoppable_threads()
        names = _unknown_native_threads()
        for _ in range(min(ending_at_fork, names.count(unnamed := linux.thread_names()[os.getpid()]))):
            names.remove(unnamed)
    return [
        Finding(
            "native-thread",
            f"native thread {name!r}",
            reason="A library started it, and the ranks would inherit its pool without the threads.",
            fix=f"torch.set_num_threads, torch.jit.fork and many clients start such threads. {_AFTER_THE_LAUNCH}",
            count=names.count(name),
        )
        for name in dict.fromkeys(names)
    ]


def _lasting_native_threads() -> list[str]:
    deadline = time.monotonic() + 0.2  # a thread that has been joined stays listed for a moment
    while (names := _unknown_native_threads()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return names


def _unknown_native_threads() -> list[str]:
    python_threads = {thread.native_id for thread in threading.enumerate()} | {threading.get_native_id()}
    harmless = _HARMLESS_NATIVE_THREADS + (_KERNEL_NATIVE_THREADS,) * in_jupyter_kernel()
    threads = linux.thread_names().items()
    return [name for number, name in threads if number not in python_threads and not name.startswith(harmless)]
