import contextlib
import enum
import glob
import os
import time
from typing import NamedTuple

import tools
import torch

RUN = f"run-{time.time_ns()}"
os.makedirs(RUN)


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
        defaults = Folder.LOGS.value == f"{RUN}/logs", Paths().run == RUN, born() == parent
        tools.report(rank, defaults, Folder.latest, torch.get_default_dtype())

    with open("output", "w") as file, contextlib.redirect_stdout(file):
        tools.launch(train)
    with open("output") as file:
        print(file.read().count("printed"), len(glob.glob("run-*")), file.seek(0), file.readlines()[-2:], sep="\n")
