"""Is imported under the guard, but before the options are set."""

import enum

import options
import torch

options.MODELS.append("first")


class Model(enum.IntEnum):
    FIRST = len(options.MODELS)


@torch.autocast("cpu", enabled=options.Paths.run == "default")
def dtype():
    return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
