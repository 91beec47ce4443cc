"""The launcher and the context of the tool that the variable TOOL names."""

import multiprocessing
import os
import pathlib

TOOL = os.environ["TOOL"]
STOCK_METHOD = "fork" if TOOL == "fork" else "spawn"


def context():
    return __import__("spawnsafe").get_context() if TOOL == "spawnsafe" else multiprocessing.get_context(TOOL)


def launch(fn, *args):
    """Run two ranks, and print what they have given to `report`."""
    import torch.multiprocessing as mp

    if TOOL == "spawnsafe":
        __import__("spawnsafe").spawn(fn, args, nprocs=2)
    else:
        mp.start_processes(fn, args, nprocs=2, start_method=TOOL)
    for rank in range(2):
        print(pathlib.Path(f"{rank}.txt").read_text())


def report(rank, *values):
    pathlib.Path(f"{rank}.txt").write_text(repr(values))
