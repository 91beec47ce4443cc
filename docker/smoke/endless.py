"""Two ranks that print their process ids and then wait to be stopped."""

import os
import time

import torch.multiprocessing as mp


def wait(rank: int) -> None:
    os.write(1, b"%d\n" % os.getpid())
    time.sleep(600)


if __name__ == "__main__":
    mp.spawn(wait, nprocs=2)
