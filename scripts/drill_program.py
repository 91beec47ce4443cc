"""The program that drills.py starts: a parent and two ranks, with one fault. It runs in the drill's folder."""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from drills import BY_NAME, RANKS, SHARED_MEMORY, Drill
from torch.multiprocessing.reductions import reduce_storage

Spawn = Callable[..., Any]
FOR_GOOD = 600


def strike() -> None:
    Path("fault").touch()


if "DRILL_BREAKS_IMPORT" in os.environ:
    strike()
    raise ImportError("only in a rank")


def work(rank: int, drill: Drill, *_payload: object) -> None:
    if drill.worker:
        loader = torch.utils.data.DataLoader(range(1000), num_workers=1, multiprocessing_context=drill.worker)
        batches = iter(loader)
        next(batches)
    globals()[drill.culprit if rank == 1 else drill.others](rank)


def ready(rank: int) -> None:
    Path(f"ready-{rank}").touch()


def wait_for_ranks(ranks: range) -> None:
    while not all(Path(f"ready-{rank}").exists() for rank in ranks):
        time.sleep(0.02)


def strike_when_ready() -> None:
    wait_for_ranks(range(1))
    strike()


def join_group(rank: int) -> None:
    dist.init_process_group("gloo", init_method=Path("store").resolve().as_uri(), rank=rank, world_size=RANKS)
    dist.barrier()


# --- What a rank does ---


def waits(rank: int) -> None:
    ready(rank)
    time.sleep(FOR_GOOD)


def finishes(rank: int) -> None:
    ready(rank)
    time.sleep(1)
    Path(f"finished-{rank}").touch()


def blocks_in_c(rank: int) -> None:
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)  # PyDLL keeps the GIL
    libc.pthread_mutex_lock(mutex)
    ready(rank)
    libc.pthread_mutex_lock(mutex)


def ignores_sigterm(rank: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    waits(rank)


def waits_beside_popen(rank: int) -> None:
    subprocess.Popen(["sleep", str(FOR_GOOD)])
    waits(rank)


def reduces(rank: int) -> None:
    join_group(rank)
    ready(rank)
    dist.all_reduce(torch.ones(1))


def raises(rank: int) -> None:
    strike_when_ready()
    raise ValueError("bad batch")


def raises_in_group(rank: int) -> None:
    join_group(rank)
    raises(rank)


def raises_through_finally(rank: int) -> None:
    try:
        raises_in_group(rank)
    finally:
        dist.destroy_process_group()
        time.sleep(1)  # stands for the rest of the tidying up, and lets the bystander fail first


def raises_beside_popen(rank: int) -> None:
    subprocess.Popen(["sleep", str(FOR_GOOD)])
    raises(rank)


def raises_50_megabytes(rank: int) -> None:
    strike_when_ready()
    raise ValueError("x" * 50_000_000 + ", the end")


def is_interrupted(rank: int) -> None:
    strike_when_ready()
    raise KeyboardInterrupt


def exits(rank: int) -> None:
    strike_when_ready()
    os._exit(3)


def segfaults(rank: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    strike_when_ready()
    ctypes.string_at(0)


def is_killed(rank: int) -> None:
    strike_when_ready()
    os.kill(os.getpid(), signal.SIGKILL)


def forks_and_is_killed(rank: int) -> None:
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(FOR_GOOD,)).start()
    is_killed(rank)


def fails_if(rank: int, failing: bool) -> None:
    if failing:
        raise ValueError("bad batch")


# --- What the parent does ---


def launches(spawn: Spawn, drill: Drill, *payload: object) -> None:
    spawn(work, (drill, *payload), nprocs=RANKS)


def fails_to_pickle_twice(spawn: Spawn, drill: Drill) -> None:
    """A storage is the one thing that both launchers pickle again for each rank."""
    calls = itertools.count()

    def reduce_once(storage: torch.UntypedStorage) -> Any:
        if next(calls):
            strike()
            raise OSError("no second copy")
        return reduce_storage(storage)

    ForkingPickler.register(torch.UntypedStorage, reduce_once)
    launches(spawn, drill, torch.ones(4))


def breaks_the_import(spawn: Spawn, drill: Drill, *payload: object) -> None:
    os.environ["DRILL_BREAKS_IMPORT"] = "1"
    launches(spawn, drill, *payload)


def breaks_the_import_with_10_megabytes(spawn: Spawn, drill: Drill) -> None:
    breaks_the_import(spawn, drill, bytes(10_000_000))


def launches_from_a_thread(spawn: Spawn, drill: Drill) -> None:
    contexts = []

    def start() -> None:
        contexts.append(spawn(work, (drill,), nprocs=RANKS, join=False))
        wait_for_ranks(range(RANKS))

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    strike()
    while not contexts[0].join():
        pass


def sends_3000_tensors(spawn: Spawn, drill: Drill) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    launches(spawn, drill, [torch.ones(4) for _ in range(3000)])


def sends_128_megabytes(spawn: Spawn, drill: Drill) -> None:
    try:
        launches(spawn, drill, torch.ones(32 << 20))
    finally:  # this /dev/shm can't be seen from outside
        Path("shm-listing").write_text(" ".join(os.listdir(SHARED_MEMORY)))


def launches_repeatedly(spawn: Spawn, drill: Drill) -> None:
    """Two rounds of three launches, the last of each failing. soak.py is the long version."""
    usage, process = [], psutil.Process()
    for round_number in range(RANKS):
        spawn(fails_if, (False,))
        spawn(fails_if, (False,))
        try:
            spawn(fails_if, (True,))
        except torch.multiprocessing.ProcessRaisedException:
            Path(f"finished-{round_number}").touch()
        usage.append((process.num_fds(), process.num_threads()))
    assert usage[0] == usage[1], f"descriptors and threads grew: {usage}"


def main(launcher: str, name: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    spawn = __import__("spawnsafe").spawn if launcher == "spawnsafe" else torch.multiprocessing.spawn
    with open("error", "w") as report:  # opened first, since the fault may leave no descriptor
        try:
            globals()[BY_NAME[name].parent](spawn, BY_NAME[name])
        except BaseException:
            traceback.print_exc(file=report)
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
