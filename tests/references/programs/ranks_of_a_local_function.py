import logging
import pathlib
import signal

import numpy
import options
import tools
import torch
from torch.utils.data import DataLoader

MODEL = torch.zeros(2)
SIGNALS = []


def main():
    options.CONFIG["rate"] = 0.003
    torch.manual_seed(3)
    numpy.random.seed(4)
    torch.set_default_dtype(torch.float64)
    logging.basicConfig(filename="train.log", filemode="w", level=logging.INFO, format="%(message)s")
    signal.signal(signal.SIGUSR1, lambda *_: SIGNALS.append("pre-empted"))
    table = numpy.memmap("table", numpy.int8, "w+", shape=2)

    def train(rank):
        drawn = torch.randperm(9).tolist(), numpy.random.rand()
        logging.info("rank %d", rank)
        signal.raise_signal(signal.SIGUSR1)
        MODEL.add_(1)
        table[rank] = 5
        data = torch.ones(2)
        loader = DataLoader([0], num_workers=1, collate_fn=lambda _: (data.add_(1).tolist(), options.CONFIG["rate"]))
        tools.report(rank, drawn, SIGNALS, MODEL.tolist(), torch.get_default_dtype(), list(loader), data.tolist())

    with torch.no_grad():
        tools.launch(train)
    print(MODEL.tolist(), table.tolist(), sorted(pathlib.Path("train.log").read_text().splitlines()))


if __name__ == "__main__":
    main()
