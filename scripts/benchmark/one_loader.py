"""Measures a DataLoader, in a parent of its own: `one_loader.py METHOD WORK SIZE WORKERS`. Prints JSON."""

import json
import multiprocessing
import os
import statistics
import sys
import time
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

# The array grows with the paths: 200,000 of them come with 256 MB.
BYTES_PER_PATH = 1280
TURNS = 60


class Images(Dataset[Any]):
    """Each worker's first item reads one row. Its second reads the whole dataset, as an epoch would."""

    def __init__(self, size: int, workers: int) -> None:
        self.paths = [f"/data/train/class{number % 1000:04}/image{number:08}.jpg" for number in range(size)]
        self.rows = np.ones((size, BYTES_PER_PATH), np.uint8)
        self.workers, self.first_batches_are_in = workers, multiprocessing.RawValue("b")

    def __len__(self) -> int:
        return 2 * self.workers

    def __getitem__(self, index: int) -> Any:
        if index >= self.workers:
            while not self.first_batches_are_in.value:
                time.sleep(0.02)
            sum(map(len, self.paths)), self.rows[:, 0].sum()
        return os.getpid(), self.paths[index], torch.tensor(self.rows[index])


def context(method: str) -> Any:
    if method == "context":
        import spawnsafe

        return spawnsafe.get_context()
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(["torch"])
    return multiprocessing.get_context(method if method in ("fork", "forkserver") else "spawn")


def memory_of_children() -> int:
    """Add up the PSS of the workers and of all that serves them. Only Linux has that figure."""
    if sys.platform != "linux":
        return 0
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))


def measure_starts(method: str, size: int, workers: int, with_training: bool) -> dict[str, float]:
    """Run at least two epochs, and up to ten if they are quick. `with_training` makes each last, as real ones do."""
    data = Images(size, workers)
    loader = DataLoader(data, num_workers=workers, multiprocessing_context=context(method))
    starts: list[float] = []
    ends = []
    while len(starts) < 2 or (len(starts) < 10 and sum(starts[1:]) < 3 and not with_training):
        data.first_batches_are_in.value, began = False, time.monotonic()
        batches = iter(loader)
        pids = {next(batches)[0].item() for _ in range(workers)}
        starts.append(time.monotonic() - began)
        assert len(pids) == workers
        data.first_batches_are_in.value = True
        for _ in range(workers):
            next(batches)
        memory = memory_of_children()
        if with_training and method == "context" and len(starts) == 1:  # stock does nothing in that time
            time.sleep(2 + 1.5 * starts[0])
        began = time.monotonic()
        assert not list(batches)
        ends.append(time.monotonic() - began)
    return {
        "first": starts[0],
        "later": statistics.median(starts[1:]),
        "end": statistics.median(ends),
        "memory": memory,
    }


def measure_rates(batches: int, workers: int) -> dict[str, float]:
    """Give the rate of each way. They take turns, since a machine's speed drifts by more than they differ."""
    import spawnsafe

    data = TensorDataset(torch.randn(32 * batches, 256), torch.zeros(32 * batches))
    loaders = {
        way: DataLoader(data, 32, num_workers=workers, persistent_workers=True, multiprocessing_context=context(way))
        for way in ("spawn", "context", "opt-in")
    }
    seconds = dict.fromkeys(loaders, 0.0)
    for turn in range(1 + TURNS):
        for way, loader in loaders.items():
            spawnsafe.install() if way == "opt-in" else spawnsafe.uninstall()
            began = time.monotonic()
            assert sum(1 for _ in loader) == batches
            seconds[way] += time.monotonic() - began if turn else 0  # the first turn starts the workers
    return {way: TURNS * batches / total for way, total in seconds.items()}


if __name__ == "__main__":
    method, work, size, workers = *sys.argv[1:3], *map(int, sys.argv[3:])
    if work == "rate":
        print(json.dumps(measure_rates(size, workers)))
    else:
        print(json.dumps(measure_starts(method, size, workers, work == "training")))
