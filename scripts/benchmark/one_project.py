"""Measures workers in a program shaped like a real project: `one_project.py METHOD project RECORDS WORKERS`.

The script imports transformers, Lightning and 60 modules of its own, and has a model among its globals. Each record of
the dataset is a dictionary with 7 nested annotations. The workers are not persistent. Prints JSON.
"""

import importlib
import json
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import lightning  # noqa: F401
import psutil
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel, AutoTokenizer, GPT2Config, Trainer  # noqa: F401

PART = """
import dataclasses, torch
from project import BLOCKS

@dataclasses.dataclass
class Options:
    width: int = 8

class Block(torch.nn.Linear):
    def __init__(self, options):
        super().__init__(options.width, 4)

BLOCKS[__name__] = Block
""" + "".join(f"def helper{number}(x):\n    return x + {number}\n" for number in range(20))
PARTS = [f"part{number}" for number in range(60)]

if __name__ == "__main__":
    Path("project").mkdir()
    for name, source in {"__init__": "BLOCKS = {}\n", **dict.fromkeys(PARTS, PART)}.items():
        Path("project", f"{name}.py").write_text(source)
    sys.path.insert(0, str(Path.cwd()))
for name in PARTS:
    importlib.import_module(f"project.{name}")


class Records(Dataset[float]):
    """Each worker's first item reads one record. Its second reads the worker's share of them, as an epoch would."""

    def __init__(self, size: int, workers: int) -> None:
        self.records, self.workers = list(map(record, range(size))), workers

    def __len__(self) -> int:
        return 2 * self.workers

    def __getitem__(self, index: int) -> float:
        share = self.records[:1] if index < self.workers else self.records[index - self.workers :: self.workers]
        return sum(sum(thing["box"]) + thing["area"] for each in share for thing in each["objects"])


def record(number: int) -> dict[str, Any]:
    things = [{"box": [number * 0.5, k * 0.5, 10.5 + k, 20.5 + k], "label": k, "area": number * 1.5} for k in range(7)]
    return {"file": f"train/{number:012}.jpg", "size": (480, 640), "objects": things}


def measure(method: str, size: int, workers: int) -> dict[str, float]:
    """Time each epoch up to the first batch of every worker. Memory is the PSS of this process and all below it."""
    context = __import__("spawnsafe").get_context() if method == "context" else multiprocessing.get_context(method)
    loader = DataLoader(Records(size, workers), num_workers=workers, multiprocessing_context=context, prefetch_factor=1)
    starts = []
    for _ in range(1 if method == "spawn" else 6):
        began, batches = time.monotonic(), iter(loader)
        for _ in range(workers):
            next(batches)
        starts.append(time.monotonic() - began)
        for _ in range(workers):
            next(batches)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(process.memory_full_info().pss for process in processes)
        del batches
    return {"first": starts[0], "later": statistics.median(starts[1:] or starts), "memory": memory}


if __name__ == "__main__":
    model = AutoModel.from_config(GPT2Config(n_layer=2, vocab_size=5000, bos_token_id=0, eos_token_id=0))
    print(json.dumps(measure(sys.argv[1], *map(int, sys.argv[3:]))))
