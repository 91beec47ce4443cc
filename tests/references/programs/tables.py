"""Large globals, each with a reader that a search may miss."""

import enum
import functools

import numpy
import torch

FOR_TRANSFORM, FOR_REGISTRY = numpy.zeros(100_000), numpy.zeros(100_000)
MEAN = numpy.zeros(1)
ROOT = "default"
RECORDS = [{"label": 0, "id": n} for n in range(50_000)]
ARGUMENTS = LABELS = None
__registry__ = {}


class Lookup:
    def __call__(self):
        return FOR_TRANSFORM[-1]


class Augmentation:
    __scale__ = 1

    @classmethod
    @functools.cache
    def settings(cls):
        return {"crop": 224}


class Split(enum.Enum):
    TRAIN = enum.auto()


def registered():
    return FOR_REGISTRY[-1]


@torch.no_grad()
def mean(value=MEAN):
    return value[0]


@functools.cache
def root():
    return ROOT


root()
