import logging
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import numpy
import tools
import torch
from torch.utils.data import DataLoader

shutil.rmtree("run", ignore_errors=True)
os.makedirs("run")
METRICS = open("run/metrics.csv", "w", buffering=1)
METRICS.write("header\n")
PREDICTIONS = numpy.memmap("run/predictions", dtype="f4", mode="w+", shape=3)
pathlib.Path("run/draft").write_text("started")
os.replace("run/draft", "run/status")
with os.fdopen(os.open("run/owner", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as private:
    private.write("started")
torch.save(0, "run/last")
os.symlink("status", "run/latest")
os.system("echo started > run/shell")
subprocess.run("echo started > run/command", shell=True, check=True)
assert subprocess.check_output(["echo", "read"]) == b"read\n"
torch.jit._script.script(torch.nn.Identity()).save("run/last traced")
logging.basicConfig(filename="run/log", format="%(message)s")
logging.warning("imported")
with tempfile.TemporaryDirectory(dir="run") as scratch:
    pathlib.Path(scratch, "own").write_text("first")
    pathlib.Path(scratch, "own").write_text("second")
    assert pathlib.Path(scratch, "own").read_text() == "second"


class Tee:
    def __init__(self, terminal, file):
        self.terminal, self.file = terminal, file

    def write(self, text):
        self.file.write(text)
        self.terminal.write(text)
        self.flush()

    def flush(self):
        self.file.flush()
        self.terminal.flush()


sys.stdout = Tee(sys.stdout, open("printed", "w"))


def collate(indices):
    print("in a worker")
    METRICS.write(f"worker {indices}\n")
    PREDICTIONS[1 + indices[0]] += 1
    logging.warning("batch")
    return indices


if __name__ == "__main__":
    PREDICTIONS[0] = 7
    pathlib.Path("run/status").write_text("training")
    pathlib.Path("run/owner").write_text("training")
    pathlib.Path("run/shell").write_text("training")
    pathlib.Path("run/command").write_text("training")
    pathlib.Path("run/last traced").write_text("replaced")
    torch.save(5, "run/last")
    for epoch in range(2):
        pathlib.Path(f"run/checkpoint{epoch}").write_text("weights")
        list(DataLoader(range(2), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
        METRICS.write(f"epoch {epoch}\n")
    print(torch.load("run/last"), repr(pathlib.Path("printed").read_text()))
    for path in sorted(pathlib.Path("run").iterdir()):
        print(path.name, path.read_bytes()[:200] if path.name != "last" else "")
