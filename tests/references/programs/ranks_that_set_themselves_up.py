"""Written for spawn. It has objects that spawnsafe treats in its own way, but that torch can send."""

import logging

import numpy
import options
import tools
import torch


class Stopped(Exception):
    def __init__(self, message):
        super().__init__(message)


class Job:
    def __call__(self, rank, weight, table, *unused):
        set_up()
        weight[rank] += 1
        table[rank] = 5
        tools.report(rank, options.CONFIG, torch.get_default_dtype(), torch.initial_seed() == 3, logging.root.level)

    def only_for_the_parent(self):
        return summary


def set_up():
    options.CONFIG["rate"] *= 2


if __name__ == "__main__":
    set_up()
    torch.manual_seed(3)
    torch.set_default_dtype(torch.float64)
    logging.basicConfig(level=logging.INFO)
    summary, weight, table = "done", torch.zeros(2), numpy.memmap("table", numpy.int8, "w+", shape=2)
    weight.note = "an attribute"
    tools.launch(Job(), weight, table, Stopped("why"))
    print(weight.tolist(), table.tolist())
