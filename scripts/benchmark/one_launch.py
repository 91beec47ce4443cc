"""Measures a launch, in a parent of its own: `one_launch.py LAUNCHER WORK SIZE RANKS`. Prints JSON."""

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

if sys.argv[2:3] == ["frameworks"]:
    from lightning import LightningModule  # noqa: F401
    from transformers import Trainer  # noqa: F401


class Record:
    def __init__(self, number: int, before: "Record | None" = None) -> None:
        self.number, self.before = number, before


def chain(length: int) -> Record | None:
    last = None
    for number in range(length):
        last = Record(number, last)
    return last


def memmap(size: int) -> np.ndarray:
    with open("map", "wb") as file:
        file.truncate(size)
    return np.memmap("map", mode="r")


def train_step(rank: int, ranks: int) -> None:
    """Take one step with DDP. The first optimizer of a process imports much of torch."""
    store = Path(f"store-{os.getppid()}").absolute().as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()


WORK: dict[str, Callable[[int], Any]] = {
    "nothing": lambda size: None,
    "frameworks": lambda size: None,
    "step": lambda size: train_step,
    "memmap": memmap,
    "bytes": lambda size: np.ones(size, np.uint8),
    "objects": lambda size: [Record(number) for number in range(size)],
    "depth": chain,
    "model": lambda size: torch.nn.Sequential(*(torch.nn.Linear(22, 22) for _ in range(size // 2))),
    "tensors": lambda size: [torch.zeros(16) for _ in range(size)],
}


def in_rank(rank: int, ranks: int, data: Any) -> None:
    """Note the time of arrival. Then, once all are here and have read their data, note the memory in use."""
    if data is train_step:
        train_step(rank, ranks)
    Path(f"arrived-{rank}").write_text(str(time.monotonic()))
    wait_for("arrived", ranks)
    if isinstance(data, np.ndarray):  # all of an array, and the first 4 MB of a map
        data[: 4 << 20 if isinstance(data, np.memmap) else None : 4096].sum()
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

        inherit = launcher.endswith("inherit") or None
        spawnsafe.spawn(in_rank, args, ranks, warm=launcher.startswith("warm"), inherit=inherit, fork="never")


def measure_launch(launcher: str, work: str, size: int, ranks: int) -> dict[str, float]:
    if work == "tensors":
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    data = WORK[work](size)
    for _ in range(2 if launcher.startswith("warm-again") else 1):
        for path in Path().glob("*-*"):
            path.unlink()
        start, cpu = time.monotonic(), time.process_time()
        launch(launcher, (ranks, data), ranks)
    noted = {topic: [float(path.read_text()) for path in Path().glob(f"{topic}-*")] for topic in ("arrived", "memory")}
    return {
        "time": max(noted["arrived"]) - start,
        "cpu": time.process_time() - cpu,
        "memory": sum(noted["memory"]),
        "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


if __name__ == "__main__":
    launcher, work, size, ranks = sys.argv[1:]
    print(json.dumps(measure_launch(launcher, work, int(size), int(ranks))))
