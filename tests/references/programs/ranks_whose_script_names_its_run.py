import contextlib
import ctypes
import enum
import glob
import os
import tempfile
import time
from typing import NamedTuple

import tools
import torch

RUN = f"run-{time.time_ns()}"
os.makedirs(RUN)
DESCRIPTOR, _ = tempfile.mkstemp(dir=RUN)
os.write(DESCRIPTOR, b"written")
os.close(DESCRIPTOR)
ctypes.MARK = ["only an import of the script sets this"]


class Native(ctypes.Structure):
    pass


class Folder(enum.Enum):
    LOGS = f"{RUN}/logs"


Folder.latest = 0


class Paths(NamedTuple):
    run: str = RUN


@torch.no_grad()
def born(*, pid=os.getpid()):  # noqa: B008
    return pid


if __name__ == "__main__":
    parent, Folder.latest = os.getpid(), 5
    with open("late.py", "w") as file:
        file.write("import torch\ntorch.set_default_dtype(torch.float64)")
    import late  # noqa: F401

    torch.set_default_dtype(torch.float32)

    def train(rank):
        print("printed", flush=True)
        os.write(1, b"to the terminal\n")
        defaults = Folder.LOGS.value == f"{RUN}/logs", Paths().run == RUN, born() == parent
        tools.report(rank, defaults, Folder.latest, torch.get_default_dtype(), ctypes.MARK)

    with open("output", "w") as file, contextlib.redirect_stdout(file):
        tools.launch(train)
    with open("output") as file:
        print(file.read().count("printed"), len(glob.glob("run-*")), file.seek(0), file.readlines()[-2:], sep="\n")
