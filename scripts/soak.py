"""Make many launches or DataLoader epochs from one parent, and check that nothing grows. Linux only.

    python scripts/soak.py [--launches 500] [--warm]
    python scripts/soak.py --epochs 1000

Every third launch fails, by an exception, an exit code or a SIGKILL in turn. Every launch shares a tensor and a queue.
The epochs use `get_context()`, and every third is left after its first batch.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from typing import Any

import numpy as np
import psutil
import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import spawnsafe

# One of each kind of launch, so that what is imported on first use is not taken for growth.
WARM_UP = 9
MEMORY_ALLOWANCE = 4096


def work(rank: int, number: int, counts: torch.Tensor, queue: Any) -> torch.Tensor:
    counts[rank] += 1
    queue.put(rank)
    if number % 3 != 2:
        return counts[rank]
    if rank == 0:
        held = multiprocessing.Lock()  # a semaphore that this rank never gets to remove
        with held:
            time.sleep(600)
    if number % 9 == 2:
        raise ValueError("bad batch")
    os._exit(3) if number % 9 == 5 else os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("still alive")


def launch(number: int, warm: bool) -> None:
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    try:
        results = spawnsafe.run(work, (number, torch.zeros(2), queue), nprocs=2, warm=warm)
    except (ProcessRaisedException, ProcessExitedException) as error:
        assert number % 3 == 2 and error.error_index == 1, error
    else:
        assert number % 3 != 2 and results == [1, 1], results


def epoch(number: int) -> None:
    rows = np.full((4, 1 << 14), number)
    loader = torch.utils.data.DataLoader(
        range(4),
        num_workers=2,
        collate_fn=lambda batch: torch.tensor(rows[batch[0]]),
        multiprocessing_context=spawnsafe.get_context(),
    )
    batches = [next(iter(loader))] if number % 3 == 2 else list(loader)
    assert all(batch[0] == number for batch in batches), batches


def usage() -> dict[str, int]:
    gc.collect()
    time.sleep(1)  # for the threads of closed queues to end
    parent = psutil.Process()
    children = parent.children(recursive=True)
    return {
        "descriptors": parent.num_fds(),
        "threads": parent.num_threads(),
        "memory (kB)": parent.memory_info().rss >> 10,
        "children": len(children),
        "their memory (kB)": sum(child.memory_info().rss for child in children) >> 10,
        "their descriptors": sum(child.num_fds() for child in children),
        "/dev/shm files": len(os.listdir("/dev/shm")),
        "temporary files": len(os.listdir(tempfile.gettempdir())),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", type=int, default=500)
    parser.add_argument("--warm", action="store_true", help="start the ranks warm, which is far quicker")
    parser.add_argument("--epochs", type=int, help="run this many epochs, in place of the launches")
    options = parser.parse_args()
    count = options.launches if options.epochs is None else options.epochs
    if count <= WARM_UP:
        parser.error(f"it takes more than {WARM_UP} launches or epochs")
    rows = []
    with tempfile.TemporaryDirectory(prefix="soak-") as tempfile.tempdir:
        for done in range(1, count + 1):
            epoch(done - 1) if options.epochs else launch(done - 1, options.warm)
            if done in (WARM_UP, count) or done % 100 == 0:
                rows.append(usage())
                print(f"after {done}:", ", ".join(f"{name} {value}" for name, value in rows[-1].items()), flush=True)
    allowed = dict.fromkeys(("memory (kB)", "their memory (kB)"), MEMORY_ALLOWANCE)
    grown = [name for name in rows[0] if rows[-1][name] - rows[0][name] > allowed.get(name, 0)]
    print(f"grew: {', '.join(grown)}" if grown else "flat")
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
