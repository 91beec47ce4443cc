"""Put this process in a state, then make launches that only fork can serve, and check what the ranks compute.

    python scripts/fork_states.py big_operation --repeat 50

It prints each outcome with its count: "fork", or the kinds of blocker that refused it. A hang is an error.
tests/fork/test_fork_gate.py runs every state once.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import contextlib
import copy
import ctypes
import json
import logging
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import types
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

import spawnsafe

# A state is a generator that sets things up and yields the outcome of `launch`.
State = Iterator[str]
STATES: dict[str, Callable[[], State]] = {}


def state(function: Callable[[], State]) -> Callable[[], State]:
    STATES[function.__name__] = function
    return function


def compute(rank: int, unsendable: Iterator[int], also: Callable[[], object], *_: object) -> tuple[int, int]:
    assert (torch.ones(4_000_000) * 2).sum() == 8_000_000
    assert (torch.ones(128, 128) @ torch.ones(128, 128))[0, 0] == 128
    weight = torch.ones(1, 1, 3, 3, requires_grad=True)
    torch.conv2d(torch.ones(1, 1, 10, 10), weight).sum().backward()
    assert weight.grad.eq(64).all()
    assert (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0] == 300
    print(f"rank {rank} has computed", file=sys.stderr)
    logging.getLogger("states").warning("rank %d logs", rank)
    also()
    return next(unsendable), torch.get_num_threads()


def launch(also: Callable[[], object] = bool, *arguments: object) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", spawnsafe.SpawnSafeWarning)
            results = spawnsafe.run(compute, ((n for n in [7]), also, *arguments), nprocs=2, timeout=60)
    except spawnsafe.PreflightError as error:
        print(error, file=sys.stderr)
        return " ".join(sorted({blocker.kind for blocker in error.report.fork_blockers}))
    assert results == [(7, torch.get_num_threads())] * 2, results
    return "fork"


def start_openmp() -> None:
    torch.ones(4_000_000).mul_(2)


@contextlib.contextmanager
def running(step: Callable[[], object], name: str) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            step()

    thread = threading.Thread(target=repeat, name=name)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def set_threads(count: int) -> None:
    """Call `torch.set_num_threads`, and say if that has made a pool, which depends on torch's version."""
    before = set(os.listdir("/proc/self/task"))
    torch.set_num_threads(count)
    time.sleep(0.1)
    if set(os.listdir("/proc/self/task")) - before:
        print("torch has made a pool", file=sys.stderr)


def use_a_process_group() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))


@state
def numpy_matmul() -> State:
    numpy.ones((1000, 1000)) @ numpy.ones((1000, 1000))
    yield launch()


@state
def small_work() -> State:
    torch.nn.Linear(1024, 1024)
    torch.ones(2, requires_grad=True).sum().backward()
    yield launch()


@state
def lightning_imported() -> State:
    import lightning  # noqa: F401

    yield launch()


@state
def big_operation() -> State:
    start_openmp()
    yield launch()


@state
def big_backward() -> State:
    layer = copy.deepcopy(torch.nn.Linear(1024, 1024))
    layer(torch.ones(256, 1024)).sum().backward()
    yield launch(bool, layer)


@state
def big_tensor_to_share() -> State:
    start_openmp()
    yield launch(bool, torch.ones(1_000_000))


@state
def one_thread_then_two() -> State:
    start_openmp()
    set_threads(1)
    yield launch(lambda: (torch.set_num_threads(2), start_openmp(), torch.set_num_threads(1)))


@state
def four_threads() -> State:
    set_threads(4)
    yield launch()


@state
def launch_from_another_thread() -> State:
    start_openmp()
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(launch).result()


@state
def after_compile() -> State:
    compiled = torch.compile(lambda x: x * 2 + 1)
    compiled(torch.ones(100_000))
    yield launch(lambda: compiled(torch.ones(100_000)))


def _double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def _double_elsewhere(x: torch.Tensor) -> torch.Tensor:
    return torch.jit._wait(torch.jit._fork(_double, x))


@state
def after_jit_fork() -> State:
    torch.jit._script.script(_double_elsewhere)(torch.ones(4))  # torch 2.16 has only the private names
    yield launch()


@state
def idle_executor() -> State:
    with ThreadPoolExecutor(1, "idle") as pool:
        pool.submit(bool).result()
        yield launch()


@state
def gloo_initialised() -> State:
    use_a_process_group()
    yield launch()
    dist.destroy_process_group()


@state
def gloo_destroyed() -> State:
    use_a_process_group()
    dist.destroy_process_group()
    yield launch(use_a_process_group)


@state
def store_being_served() -> State:
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    yield launch()
    store.set("still", "served")


@state
def colab_inspector() -> State:
    with running(lambda: time.sleep(0.01), "_colab_inspector_thread"):
        yield launch()


@state
def tpu_initialised() -> State:
    """A custom backend that is registered as TorchTPU registers its own."""
    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", types.SimpleNamespace(is_initialized=lambda: True))
    yield launch()


@state
def read_only_map() -> State:
    with tempfile.TemporaryDirectory() as folder:
        numpy.arange(3).tofile(path := Path(folder, "rows"))
        rows = numpy.memmap(path, int, "r")
        yield launch(lambda: numpy.testing.assert_equal(rows[2], 2), rows)


@state
def thread_holds_a_lock() -> State:
    lock = threading.Lock()

    def hold() -> None:
        lock.acquire(timeout=0.05)

    with running(hold, "holder"):
        while not lock.locked():
            time.sleep(0.001)
        yield launch(lock.acquire)


@state
def thread_is_printing() -> State:
    with running(lambda: (print(end=" ", file=sys.stderr), time.sleep(0.001)), "printer"):
        yield launch()


@state
def progress_bar() -> State:
    from tqdm import tqdm

    list(tqdm(range(3)))
    yield launch(lambda: list(tqdm(range(3))))


@state
def queue_in_use() -> State:
    """Its feeder, and the thread that hands out the tensors' descriptors, are both running."""
    queue = multiprocessing.get_context("spawn").Queue()
    queue.put(torch.ones(2))
    queue.get()
    outcome = launch(lambda: queue.put("from a rank"))
    assert outcome != "fork" or [queue.get(timeout=30), queue.get(timeout=30)] == ["from a rank"] * 2
    yield outcome


@state
def queue_being_fed() -> State:
    """The feeder keeps asking for the GIL while the gate ends OpenBLAS's threads."""

    class Busy:
        def __reduce__(self) -> Any:
            while not done:
                pass
            return int, ()

    done = False
    queue = multiprocessing.get_context("spawn").Queue()
    queue.put(Busy())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    numpy.ones((500, 500)) @ numpy.ones((500, 500))
    try:
        yield launch()
    finally:
        done = True
        sys.setswitchinterval(interval)
    queue.get(timeout=30)


@state
def persistent_workers() -> State:
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    list(loader)
    yield launch()
    assert len(list(loader)) == 4


@state
def running_event_loop() -> State:
    async def inside() -> str:
        return launch(lambda: asyncio.run(asyncio.sleep(0)))

    yield asyncio.run(inside())


@state
def another_openmp() -> State:
    """A copy of libgomp, loaded under the name of LLVM's runtime."""
    gomp = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line)
    with tempfile.TemporaryDirectory() as folder:
        ctypes.CDLL(shutil.copy(gomp, Path(folder, "libomp.so")))
        yield launch()


def outcomes(name: str, repeat: int = 1) -> dict[str, int]:
    return dict(collections.Counter(outcome for _ in range(repeat) for outcome in STATES[name]()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("state", choices=STATES)
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    print(json.dumps(outcomes(options.state, options.repeat)))
