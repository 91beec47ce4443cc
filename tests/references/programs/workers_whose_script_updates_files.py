import decimal
import mmap
import os
import pathlib
import subprocess
import sys
import warnings

import numpy
import tools
import torch
from torch.utils.data import DataLoader

print("step,loss")
pathlib.Path("runs").write_text("0")
with open("runs", "r+") as counter:
    RUN = int(counter.read()) + 1
    counter.seek(0)
    counter.truncate()
    counter.write(str(RUN))
HISTORY = open("history", "a+", buffering=1)
HISTORY.write("started\n")
descriptor = os.open("events", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
os.write(descriptor, b"started\n")
os.close(descriptor)
with os.fdopen(os.open("status", os.O_RDWR | os.O_CREAT), "r+b") as status:
    status.write(b"started")
os.close(os.open("lock", os.O_CREAT | os.O_EXCL))
pathlib.Path("cache").write_bytes(bytes(12))
CACHE = numpy.memmap("cache", dtype="i4", mode="r+")
CACHE[:] = -1
assert CACHE.sum() == -3
pathlib.Path("counts").write_bytes(bytes(4))
with open("counts", "r+b") as counts:
    # A library's registry is not sent, so a worker keeps the map that its own import has made.
    warnings.onceregistry["counts"] = mmap.mmap(counts.fileno(), 0)
warnings.onceregistry["counts"][0] = 1
torch.save(0, "draft")
os.replace("draft", "weights")
PREPARE = [sys.executable, "-c", "open('prepared', 'w').write('started')"]
subprocess.run(PREPARE, check=True, capture_output=True)
subprocess.run("echo 2 > cores.tmp", shell=True, check=True)
CORES = int(pathlib.Path("cores.tmp").read_text())
os.remove("cores.tmp")
try:
    subprocess.run([sys.executable, "-c", "1 / 0"], check=True, capture_output=True)
except subprocess.CalledProcessError:
    pass
else:
    sys.exit("the command has failed in the parent")
if subprocess.call([sys.executable, "-c", "raise SystemExit(1)"]) == 0:
    sys.exit("the command has failed in the parent")
# A library's setting tells whether the children have imported the script.
decimal.getcontext().prec = 2


def collate(indices):
    CACHE[1 + indices[0]] += 2
    warnings.onceregistry["counts"][1] += 1
    return CACHE.tolist(), RUN, str(decimal.Decimal(1) / 3)


if __name__ == "__main__":
    CACHE[0] = warnings.onceregistry["counts"][0] = 7
    HISTORY.write("training\n")
    for name in ("runs", "status", "prepared", "weights"):
        pathlib.Path(name).write_text("55555555")
    print(*DataLoader(range(2), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context()))
    for name in ("runs", "history", "events", "status", "cache", "counts", "prepared", "weights", "draft"):
        print(name, os.path.exists(name) and pathlib.Path(name).read_bytes())
