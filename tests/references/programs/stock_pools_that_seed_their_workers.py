import multiprocessing

import numpy
import tools
import torch


def seed():
    numpy.random.seed(5)


def draw(_):
    return numpy.random.rand() * SCALE, torch.rand(1)


if __name__ == "__main__":
    SCALE = 2
    numpy.random.seed(0)
    torch.manual_seed(0)
    with multiprocessing.get_context(tools.STOCK_METHOD).Pool(1, seed) as pool:
        print(*pool.map(draw, range(2)), sep="\n")
