"""Objects that have not changed pack to the same bytes, so that a payload can be compared with an earlier one."""

import dataclasses
import multiprocessing

import numpy as np
import torch

from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports


def packed(root):
    payload = Packer(root, Destination.CHILD, ReceiverImports(None)).pack()
    payload.close()
    assert not payload.culprits
    return payload.stream.getvalue()


def test_the_same_objects_give_the_same_bytes():
    @dataclasses.dataclass
    class Local:
        rate: float = 0.125

        def scaled(self):
            return self.rate * 1e-3

    context, cell = multiprocessing.get_context("spawn"), {}
    exec("GAIN = 2\ndef gain(x): return GAIN * x", cell)
    root = [Local, Local(), cell["gain"], context.Value("i"), context.Queue(), torch.nn.Linear(1, 1), np.ones(10**5)]
    first = packed(root)
    root_of_constants = list(Local.scaled.__code__.co_consts)  # marshal notices these references
    assert root_of_constants and packed(root) == first


def test_another_pipe_gives_other_bytes():
    one, other = multiprocessing.Pipe(), multiprocessing.Pipe()
    assert packed(one) != packed(other)
