import multiprocessing
import pathlib
import sqlite3

import numpy
import options
import tools
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

HISTORY = []
STEPS = iter(number for number in range(9))


class Rows(Dataset):
    def __init__(self, group):
        self.data, self.group = torch.tensor([10.0, 20.0]), group
        self.epoch, self.cache = multiprocessing.Value("i", 0), numpy.frombuffer(multiprocessing.RawArray("d", 2))
        self.never_used = sqlite3.connect(":memory:"), (path for path in ".")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        import edited

        self.data[index] -= 3
        self.cache[index] += 1
        place = dist.is_initialized(), dist.get_rank(), dist.get_world_size(self.group), dist.get_backend()
        return repr((self.data[index], self.epoch.value, options.SHUFFLER.random(), place, edited.shift(index)))


if __name__ == "__main__":
    pathlib.Path("edited.py").write_text("SHIFT = 1\ndef shift(value):\n    return value + SHIFT\n")
    pathlib.Path("plots.py").write_text("with open('imports', 'a') as file:\n    file.write('plots ')\n")
    import edited  # noqa: F401
    import plots  # noqa: F401

    options.SHUFFLER.seed(7)
    dist.init_process_group("gloo", init_method=pathlib.Path("store").resolve().as_uri(), rank=0, world_size=1)
    rows = Rows(dist.new_group([0]))
    loader = DataLoader(rows, batch_size=None, num_workers=2, multiprocessing_context=tools.context())
    for rows.epoch.value in range(3):
        print(list(loader))
        HISTORY.extend(range(100_000))
        next(STEPS)
        pathlib.Path("edited.py").write_text("SHIFT = 9\ndef shift(value):\n    return helper(value\n")
    print(rows.data.tolist(), rows.cache.tolist(), pathlib.Path("imports").read_text())
    dist.destroy_process_group()
