import builtins
import functools
import tempfile

import numpy
import torch.nn.functional as F

# This one can't be sent, but a child's import makes it too.
numpy.round = functools.partial(numpy.round, decimals=1)


def apply():
    import textwrap

    F.relu6, tempfile.tempdir = F.relu, "."
    numpy.loadtxt = functools.partial(numpy.loadtxt, delimiter=";")
    textwrap.fill = textwrap.dedent
    builtins.SETTINGS = {"crop": 96}
