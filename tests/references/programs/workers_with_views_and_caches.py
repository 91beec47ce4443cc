import csv
import functools
import socket
import types

import numpy
import tools
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.collate import default_collate_fn_map


@functools.cache
def settings():
    return types.SimpleNamespace(crop=224)


@functools.lru_cache(maxsize=4, typed=True)
def vocabulary(name, *, size=2):
    return [name] * size


def logged(function):
    return functools.wraps(function)(lambda: function())


@functools.cache
@logged
def limits():
    return [1]


@torch.jit._script.script
def double(x):
    return x * 2


DEFAULTS = dict(globals())
TRANSFORMS = {"double": lambda x: double(x)}


class Box:
    def __init__(self, text):
        self.text = text


class Rollouts(IterableDataset):
    def __init__(self):
        self.state = numpy.array([0.0, 1.0])
        self.position, self.velocity = self.state[:1], self.state[1:]
        self.table = numpy.zeros((2**12, 2**10), order="F")
        self.corner, self.backwards = self.table[1:2, 1:2], self.table[::-1]
        self.as_tensor = torch.from_numpy(self.table)
        self.windows = numpy.lib.stride_tricks.sliding_window_view(self.state, 1)
        self.buffer = torch.zeros(2)
        self.as_array = self.buffer.numpy()[1:]

    def __iter__(self):
        for step in range(2):
            self.position += self.velocity
            self.corner += 1
            self.as_array[:] = step + 1
            views = (
                self.windows,
                self.windows.strides,
                self.state,
                self.table[1, 1],
                self.backwards[-2, 1],
                self.as_tensor[1, 1],
                self.buffer,
            )
            cached = settings().crop, vocabulary("a"), vocabulary("a", size=1), vocabulary("b"), limits()
            python = numpy.geterr(), csv.field_size_limit(), socket.getdefaulttimeout()
            yield Box(repr((views, cached, python, TRANSFORMS["double"](self.buffer))))


if __name__ == "__main__":
    settings().crop = 96
    limits().append(2)
    vocabulary("a").append("added")
    vocabulary("a", size=1).append("too")
    default_collate_fn_map[Box] = lambda boxes, **_: [box.text for box in boxes]
    numpy.seterr(divide="raise")
    csv.field_size_limit(10**7)
    socket.setdefaulttimeout(50)
    rollouts = Rollouts()
    for batch in DataLoader(rollouts, num_workers=1, multiprocessing_context=tools.context()):
        print(batch)
    print(rollouts.state, rollouts.table.sum(), rollouts.buffer)
