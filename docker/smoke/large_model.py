"""Sends a model of 144 MB, which does not fit in Docker's default /dev/shm."""

import torch
import torch.multiprocessing as mp

if __name__ == "__main__":
    mp.spawn(lambda rank, model: print("entered"), args=(torch.nn.Linear(6000, 6000),), nprocs=2)
