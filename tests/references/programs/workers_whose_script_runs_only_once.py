import os
import sys

import tools
from torch.utils.data import DataLoader

if os.path.exists("run"):
    sys.exit("this experiment exists already")
os.mkdir("run")


def collate(indices):
    return os.listdir("run"), indices


if __name__ == "__main__":
    loader = DataLoader(range(2), num_workers=2, collate_fn=collate, multiprocessing_context=tools.context())
    for _ in range(2):
        print(list(loader))
