import os

import tools
from torch.utils.data import DataLoader

assert not os.path.exists("run"), "this experiment exists already"
os.mkdir("run")


def collate(indices):
    return os.listdir("run"), indices


if __name__ == "__main__":
    loader = DataLoader(range(2), num_workers=2, collate_fn=collate, multiprocessing_context=tools.context())
    for _ in range(2):
        print(list(loader))
