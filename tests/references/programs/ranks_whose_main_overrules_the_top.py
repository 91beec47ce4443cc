import functools
import logging
import sys

import tools
import top_level
import torch
from torch import nn

REGISTRY = {}


class Block:
    class Options:
        pass

    @staticmethod
    @functools.cache
    def make():
        pass


REGISTRY[Block.__module__, Block.__name__] = "found"


def scaled(module, x):
    return 3 * x


def read():
    names = __name__, Block.Options.__module__, Block.make.__module__, REGISTRY.get((Block.__module__, "Block"))
    patched = nn.BatchNorm1d(1).momentum, nn.ReLU6()(torch.tensor(9.0)), nn.Identity()(1)
    return top_level.read(), names, logging.getLogger(__name__).level, patched


if __name__ == "__main__":
    top_level.overrule()
    logging.getLogger(__name__).setLevel(logging.DEBUG)
    nn.BatchNorm1d.__init__ = functools.partialmethod(nn.BatchNorm1d.__init__, momentum=0.01)
    nn.ReLU6.forward = nn.ReLU.forward
    nn.Identity.forward = torch.no_grad()(scaled)
    tools.launch(lambda rank: tools.report(rank, read(), len(sys.argv)))
