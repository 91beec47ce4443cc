"""Two ranks that print their process ids and then wait to be stopped, which takes them a second."""

import os
import signal
import time

import torch.multiprocessing as mp


def wait(rank: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        os.write(1, b"%d\n" % os.getpid())
        while True:
            time.sleep(0.1)
    finally:
        time.sleep(1)
        os.write(1, b"saved\n")


if __name__ == "__main__":
    mp.spawn(wait, nprocs=2)
