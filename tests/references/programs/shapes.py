import collections
import dataclasses
import os

Box = dataclasses.make_dataclass("Box", ["width"], namespace={"unit": "px"})
Pair = collections.namedtuple("Pair", "left right")
Span = collections.namedtuple("Range", "start stop")
SCALE = 1


def is_box(box):
    return type(box) is Box, box == Box(1), box.unit


def scaled(value):
    return value * SCALE


if os.environ.get("SHAPE") == "round":

    def corners():
        return 0

else:

    def corners():
        return 4
