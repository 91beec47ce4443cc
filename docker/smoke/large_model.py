"""Shares a model of 144 MB and loads batches of 77 MB. Neither fits in Docker's default /dev/shm."""

import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader

import spawnsafe


def count_batches(rank: int, model: torch.nn.Linear) -> None:
    images = [torch.ones(3, 224, 224)] * 256
    loader = DataLoader(images, batch_size=128, num_workers=1, multiprocessing_context=spawnsafe.get_context())
    model.weight.data[rank, 0] = sum(batch.min() for batch in loader)


if __name__ == "__main__":
    model = torch.nn.Linear(6000, 6000)
    mp.spawn(count_batches, args=(model,), nprocs=2)
    print(f"the ranks shared the model and read {model.weight[:2, 0].sum():g} batches")
