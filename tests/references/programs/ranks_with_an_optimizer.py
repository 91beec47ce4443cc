import argparse
import warnings

import tools
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class Clipped(torch.optim.SGD):
    limit = 9.0


class Forwarding(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def main():
    parser, calls = argparse.ArgumentParser(), []
    parser.add_argument("--rate", default=argparse.SUPPRESS)
    layer, weight = torch.nn.Identity(), torch.nn.Parameter(torch.ones(1))
    layer.register_forward_hook(lambda *_: calls.append("the parent's"))
    weight.grad = torch.full([1], 4.0)
    frozen = weight.register_hook(torch.zeros_like)
    optimizer, search = Clipped([weight], lr=0), torch.optim.LBFGS([weight], lr=0)
    optimizer.limit = 2.0
    optimizer.register_step_pre_hook(lambda own, *_: calls.append(own.limit))
    register_optimizer_step_post_hook(lambda *_: calls.append("any"))
    schedule, wrapper = torch.optim.lr_scheduler.StepLR(optimizer, 1), Forwarding(optimizer)

    def train(rank):
        warnings.simplefilter("error", UserWarning)
        layer.register_forward_hook(lambda *_: calls.append("the rank's"))
        layer(weight).backward()
        frozen.remove()
        (weight * 3).backward()
        optimizer.step()
        schedule.step()
        search.step(lambda: 0.0)
        tools.report(rank, weight.grad.item(), calls, parser.parse_args([]), wrapper.limit)

    tools.launch(train)


if __name__ == "__main__":
    main()
