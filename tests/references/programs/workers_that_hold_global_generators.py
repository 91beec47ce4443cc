import functools
import random
from random import uniform

import numpy
import tools
import torch
from numpy.random import rand
from torch.utils.data import DataLoader, Dataset

NOISE = {"normal": numpy.random.normal, "shift": functools.partial(random.randint, 0, 999)}


class Augmented(Dataset):
    def __init__(self):
        self.pick, self.state, self.generator = random.choice, rand.__self__, torch.default_generator
        self.own = random.Random(1)

    def __len__(self):
        return 2

    def __getitem__(self, index, draw=random.random):
        from_globals = uniform(0, 1), rand(), NOISE["normal"](), NOISE["shift"](), draw()
        held = self.pick(range(999)), self.state.rand(), torch.rand(1, generator=self.generator), self.own.random()
        return repr((from_globals, held))


if __name__ == "__main__":
    torch.manual_seed(0)
    loader = DataLoader(Augmented(), batch_size=None, num_workers=2, multiprocessing_context=tools.context())
    for _ in range(2):
        print(*loader, sep="\n")
