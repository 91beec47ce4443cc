"""One measurement, in a parent of its own: `one_figure.py LAUNCHER WORK SIZE RANKS`. Prints it as JSON."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch


class Record:
    def __init__(self, number: int, before: "Record | None" = None) -> None:
        self.number, self.before = number, before


def chain(length: int) -> Record | None:
    last = None
    for number in range(length):
        last = Record(number, last)
    return last


WORK: dict[str, Callable[[int], Any]] = {
    "nothing": lambda size: None,
    "bytes": lambda size: np.ones(size, np.uint8),
    "objects": lambda size: [Record(number) for number in range(size)],
    "depth": chain,
    "model": lambda size: torch.nn.Sequential(*(torch.nn.Linear(22, 22) for _ in range(size // 2))),
    "tensors": lambda size: [torch.zeros(16) for _ in range(size)],
}


def in_rank(rank: int, ranks: int, data: Any) -> None:
    """Note the time of arrival. Then, once all are here and have read their data, note the memory in use."""
    Path(f"arrived-{rank}").write_text(str(time.monotonic()))
    wait_for("arrived", ranks)
    if isinstance(data, np.ndarray):
        data[::4096].sum()
    Path(f"read-{rank}").touch()
    wait_for("read", ranks)
    Path(f"memory-{rank}").write_text(str(proportional_memory()))
    wait_for("memory", ranks)


def wait_for(topic: str, ranks: int) -> None:
    while sum(name.startswith(topic) for name in os.listdir()) < ranks:
        time.sleep(0.1)


def proportional_memory() -> int:
    return 1024 * int(Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0])


def load_and_call(rank: int, blob: bytes) -> None:
    import cloudpickle

    fn, args = cloudpickle.loads(blob)
    fn(rank, *args)


def launch(launcher: str, args: tuple[Any, ...], ranks: int) -> None:
    if launcher == "torch":
        torch.multiprocessing.spawn(in_rank, args, ranks)
    elif launcher == "cloudpickle":
        import cloudpickle

        torch.multiprocessing.spawn(load_and_call, (cloudpickle.dumps((in_rank, args)),), ranks)
    else:
        import spawnsafe

        spawnsafe.spawn(in_rank, args, ranks, warm=launcher.startswith("warm"), fork="never")


def measure_launch(launcher: str, work: str, size: int, ranks: int) -> dict[str, float]:
    if work == "tensors":
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    data = WORK[work](size)
    for _ in range(2 if launcher == "warm-again" else 1):
        for name in os.listdir():
            os.unlink(name)
        start, cpu = time.monotonic(), time.process_time()
        launch(launcher, (ranks, data), ranks)
    noted = {topic: [float(path.read_text()) for path in Path().glob(f"{topic}-*")] for topic in ("arrived", "memory")}
    return {
        "time": max(noted["arrived"]) - start,
        "cpu": time.process_time() - cpu,
        "memory": sum(noted["memory"]),
        "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


def measure_epoch(batches: int) -> dict[str, float]:
    """Spawned workers, so that the time includes their start as well as every batch that they send."""
    data = torch.utils.data.TensorDataset(torch.randn(32 * batches, 256), torch.zeros(32 * batches))
    start = time.monotonic()
    for _ in torch.utils.data.DataLoader(data, 32, num_workers=2, multiprocessing_context="spawn"):
        pass
    return {"time": time.monotonic() - start}


if __name__ == "__main__":
    launcher, work, size, ranks = sys.argv[1:]
    figure = measure_epoch(int(size)) if work == "epoch" else measure_launch(launcher, work, int(size), int(ranks))
    print(json.dumps(figure))
