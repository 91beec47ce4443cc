"""Measures how many batches a second two DataLoader workers deliver, against forked workers in the same run.

    python scripts/benchmark/batches.py [ROW ...]

The two loaders have persistent workers and take turns, and the consumer reads every tensor. A figure is the median of
five epochs, after one to warm up. The exit status is 1 if a row misses its target. The row "jpeg" needs Pillow.
"""

import io
import statistics
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import spawnsafe

BATCH_SIZE, WORKERS, EPOCHS = 32, 2, 5


class Rows(Dataset):
    batches, target, collate = 600, 2.5, None

    def __init__(self):
        self.sample = self.make()

    def make(self):
        return torch.ones(64), 1

    def __len__(self):
        return BATCH_SIZE * self.batches

    def __getitem__(self, index):
        return self.sample


class Tokens(Rows):
    batches = 300

    def make(self):
        return {name: torch.ones(256, dtype=torch.int64) for name in ("ids", "mask", "types", "labels")}


class Boxes(Rows):
    batches, target, collate = 30, 15, list

    def __getitem__(self, index):
        return {name: torch.ones(7, 4) for name in ("boxes", "labels", "area", "crowd")}


class Images(Rows):
    batches, target = 60, 2

    def make(self):
        return torch.ones(3, 224, 224), 1


class Photos(Rows):
    """What a classifier's loader does: decode a JPEG of ImageNet's usual size, crop, resize and normalise it."""

    batches, target = 16, None

    def make(self):
        from PIL import Image

        coarse = np.random.default_rng(0).integers(0, 256, (47, 63, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    def __getitem__(self, index):
        from PIL import Image

        left = index % 100
        image = Image.open(io.BytesIO(self.sample)).resize((224, 224), Image.BILINEAR, (left, 20, left + 320, 340))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255).sub_(0.45).div_(0.225), index % 1000


ROWS = {"tabular": Rows, "text": Tokens, "detection": Boxes, "images": Images, "jpeg": Photos}


def checksum(batch):
    if isinstance(batch, torch.Tensor):
        return batch.view(-1)[::1024].sum().item()  # one element of each page
    return sum(map(checksum, batch.values() if isinstance(batch, dict) else batch))


def measure(data):
    """Return the batches a second of forked workers, and of spawnsafe's."""
    options = {"num_workers": WORKERS, "collate_fn": data.collate, "persistent_workers": True}
    contexts = ("fork", spawnsafe.get_context())
    rates = {DataLoader(data, BATCH_SIZE, multiprocessing_context=context, **options): [] for context in contexts}
    totals = set()
    for _ in range(1 + EPOCHS):
        for loader, seen in rates.items():
            start = time.perf_counter()
            totals.add(sum(map(checksum, loader)))
            seen.append(len(loader) / (time.perf_counter() - start))
    assert len(totals) == 1, "the loaders gave different data"
    return [statistics.median(seen[1:]) for seen in rates.values()]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"unknown rows {sorted(unknown)}; choose from {list(ROWS)}")
    torch.set_num_threads(1)
    missed = False
    print("| Batches a second | fork | spawnsafe | Ratio | Target |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or ROWS:
        (fork, ours), target = measure(ROWS[name]()), ROWS[name].target
        missed |= target is not None and ours < target * fork
        print(f"| {name} | {fork:,.0f} | {ours:,.0f} | {ours / fork:.2f} | {target or ''} |", flush=True)
    sys.exit(missed)
