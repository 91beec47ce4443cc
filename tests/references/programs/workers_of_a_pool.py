import pathlib
import time
from concurrent.futures import ProcessPoolExecutor

import options
import tools
import torch

WEIGHT = torch.zeros(2)


def step(_):
    return WEIGHT.add_(1).tolist(), options.CONFIG["rate"], torch.rand(1).item(), torch.is_grad_enabled()


def rate(_):
    time.sleep(0.2)
    return options.CONFIG["rate"]


class Scratch:
    def __init__(self):
        self.path = pathlib.Path("scratch")
        self.path.touch()

    def __del__(self):
        self.path.unlink()


def fill(tensor):
    tensor.fill_(1)


if __name__ == "__main__":
    options.CONFIG["rate"] = 0.003
    torch.manual_seed(1)
    with torch.no_grad(), tools.context().Pool(1) as pool:
        print(pool.map(step, range(2)))
    for tensor in (torch.zeros(2), torch.zeros(2).share_memory_()):
        process = tools.context().Process(target=fill, args=(tensor,))
        process.start()
        process.join()
        print(tensor.tolist(), tensor.is_shared(), WEIGHT.tolist())
    with ProcessPoolExecutor(2, tools.context()) as executor:
        first = executor.submit(rate, 0)
        options.CONFIG["rate"] = 0.5
        print({*executor.map(rate, range(10)), first.result()})
    process = tools.context().Process(target=id, args=[scratch := Scratch()])
    process.start()
    process.join()
    print(scratch.path.exists())
