import random
from random import random as draw

import tools
import torch

LABELS = {f"label {n}" for n in range(20)}


def main():
    frozen, stepped = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
    frozen.register_hook(lambda gradient: gradient * 0)
    seen = []
    stepped.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.tolist()))

    def train(rank):
        torch.distributed.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
        torch.distributed.all_gather_object(orders := [None, None], list(LABELS))
        (frozen * stepped * 3).sum().backward()
        random.seed(rank)
        tools.report(rank, frozen.grad.tolist(), seen, orders[0] == orders[1], draw())

    tools.launch(train)


if __name__ == "__main__":
    main()
