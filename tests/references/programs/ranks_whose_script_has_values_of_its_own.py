import contextlib
import ctypes
import enum
import os
import subprocess
import tempfile

import tools
import torch
from torch.jit._script import script  # no longer public in torch 2.16

with tempfile.TemporaryDirectory() as folder:
    subprocess.check_call(["cp", "tools.py", folder])
    ctypes.MARK = [os.listdir(folder), subprocess.call(["false"])]  # only an import of the script sets this


class Native(ctypes.Structure):
    pass


class Stage(enum.Enum):
    TRAIN = 1


Stage.latest = 0


@script
class Box:
    def __init__(self, size: int):
        self.size = size


def boxed(size: int) -> int:
    return Box(size).size


@torch.no_grad()
def born(*, pid=os.getpid()):  # noqa: B008
    return pid


if __name__ == "__main__":
    parent, Stage.latest = os.getpid(), 5
    with open("late.py", "w") as file:
        file.write("import torch\ntorch.set_default_dtype(torch.float64)")
    import late  # noqa: F401

    torch.set_default_dtype(torch.float32)

    def train(rank):
        print("printed", flush=True)
        os.write(1, b"to the terminal\n")
        values = born() == parent, Stage.latest, torch.get_default_dtype(), ctypes.MARK, script(boxed)(3)
        tools.report(rank, *values)

    with open("output", "w") as file, contextlib.redirect_stdout(file):
        tools.launch(train)
    with open("output") as file:
        print(file.read().count("printed"), file.seek(0), file.readlines()[-2:], sep="\n")
