import logging
import os
import pathlib
import shutil
import tempfile

import numpy
import tools
from torch.utils.data import DataLoader

shutil.rmtree("run", ignore_errors=True)
os.makedirs("run")
METRICS = open("run/metrics.csv", "w", buffering=1)
METRICS.write("header\n")
PREDICTIONS = numpy.memmap("run/predictions", dtype="f4", mode="w+", shape=3)
pathlib.Path("run/draft").write_text("started")
os.replace("run/draft", "run/status")
logging.basicConfig(filename="run/log", format="%(message)s")
logging.warning("imported")
with tempfile.TemporaryDirectory(dir="run") as scratch:
    pathlib.Path(scratch, "own").write_text("first")
    pathlib.Path(scratch, "own").write_text("second")
    assert pathlib.Path(scratch, "own").read_text() == "second"


def collate(indices):
    METRICS.write(f"worker {indices}\n")
    PREDICTIONS[1 + indices[0]] += 1
    logging.warning("batch")
    return indices


if __name__ == "__main__":
    PREDICTIONS[0] = 7
    pathlib.Path("run/status").write_text("training")
    for epoch in range(2):
        pathlib.Path(f"run/checkpoint{epoch}").write_text("weights")
        list(DataLoader(range(2), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
        METRICS.write(f"epoch {epoch}\n")
    for path in sorted(pathlib.Path("run").iterdir()):
        print(path.name, path.read_bytes())
