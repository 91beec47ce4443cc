"""Train on a DataLoader whose workers are spawned, from a script that has a lambda and no main guard.

    python examples/loader.py
    python examples/loader.py --torch      # the same loader with torch's own spawn, which fails

The dataset keeps its samples in a memory map and its labels in an open SQLite connection.
"""

import argparse
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import spawnsafe

SAMPLES, FEATURES = 2048, 32


class Points(Dataset):
    def __init__(self, folder: Path, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.points = np.load(folder / "points.npy", mmap_mode="r")
        self.labels = sqlite3.connect(f"{(folder / 'labels.db').as_uri()}?mode=ro", uri=True)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        (label,) = self.labels.execute("select label from labels where rowid = ?", (index + 1,)).fetchone()
        return self.transform(torch.tensor(self.points[index])), label


def write_data(folder: Path) -> None:
    points = np.random.default_rng(0).standard_normal((SAMPLES, FEATURES), np.float32)
    np.save(folder / "points.npy", points)
    with closing(sqlite3.connect(folder / "labels.db")) as database, database:
        database.execute("create table labels (label)")
        database.executemany("insert into labels values (?)", [(int(point.sum() > 0),) for point in points])


parser = argparse.ArgumentParser(description="Train a classifier on a DataLoader with spawned workers.")
parser.add_argument("--torch", action="store_true", help="start the workers with torch's own spawn")
context = "spawn" if parser.parse_args().torch else spawnsafe.get_context()

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
    write_data(Path(name))
    noise = 0.05
    dataset = Points(Path(name), lambda point: point + noise * torch.randn_like(point))
    loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2, multiprocessing_context=context)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(3):
        began, correct = time.monotonic(), 0
        for points, labels in loader:
            scores = model(points)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            correct += (scores.argmax(1) == labels).sum().item()
        print(f"epoch {epoch}  accuracy {correct / SAMPLES:.2f}  {time.monotonic() - began:.2f} s")
    dataset.labels.close()
