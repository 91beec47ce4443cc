import builtins
import enum
import functools
import hashlib
import logging
import os
import pathlib
import tempfile
import textwrap
import types
import typing
import warnings

import numpy
import patches
import tools
import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader

WEIGHTS = numpy.zeros(1)
LOG = logging.Logger("unregistered")


def base_with(weights):
    class Base:
        __slots__ = ("size",)
        own = weights

        def captured(self):
            return weights

    return Base


class Crop(base_with(WEIGHTS)):
    def __init__(self):
        self.size = 1


class Options(typing.NamedTuple):
    weights: object = WEIGHTS
    process: int = os.getpid()


class Split(enum.Enum):
    TRAIN = {"size": 224}
    PROCESS = os.getpid()


class Folder(str, enum.Enum):
    DATA = "data"
    UNUSED = f"runs/{os.getpid()}"


@torch.no_grad()
def augment():
    return augment.strength


@torch.no_grad()
@functools.cache
def statistics():
    return {"mean": 0}


augment.checksum = hashlib.md5()  # which can't be sent


class Sized:
    size = 3


class Padded:
    pass


class Pair(Padded):
    def __init__(self, *parts):
        self.parts = parts


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    exec('def is_training(split): return split is "train"')


def read(sent, _):
    LOG.warning("read")
    hidden = Crop.own, Crop().captured(), Options().weights, augment(), statistics(), Split.TRAIN.value
    own = (
        Options().process == sent.process,
        Split(sent.process).name,
        Folder.DATA.value,
        Pair.size,
        augment.checksum.name,
    )
    same = globals()["is_training"](sent.split), sent.array.dtype is numpy.dtype("float32"), sent.blank is numpy.nan
    patched = torch.nn.functional.relu6(torch.tensor(9)), numpy.round(0.25 + 0.01), textwrap.fill(" a")
    patched += (numpy.loadtxt(["1;2"]),)
    settings = tempfile.tempdir, builtins.SETTINGS, str(numpy.array([1 / 3])), _pytree.tree_leaves(Pair(1, 2))
    return "\n".join(map(repr, (hidden, own, same, patched, settings)))


if __name__ == "__main__":
    WEIGHTS += 1
    augment.strength, statistics()["mean"], Split.TRAIN.value["size"] = 9, 5, 512
    LOG.addHandler(logging.FileHandler("log"))
    patches.apply()
    Pair.__bases__ += (Sized,)
    numpy.set_printoptions(precision=2)
    _pytree.register_pytree_node(Pair, lambda pair: (list(pair.parts), None), lambda parts, _: Pair(*parts))
    sent = types.SimpleNamespace(process=os.getpid(), split="train", array=numpy.zeros(1, "float32"))
    sent.blank = numpy.nan
    for depth in (0, 20_000):  # the second takes the tracing pickler
        sent.chain = functools.reduce(lambda inner, _: [inner], range(depth), [])
        collate = functools.partial(read, sent)
        print(*DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
    print(pathlib.Path("log").read_text())
