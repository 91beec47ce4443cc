"""Trains one model on several nodes, from a closure that holds a lambda. Run it once on every node:

    python multinode.py --nodes 2 --node-rank 0 --endpoint first-node:29500    # GPUs or CPUs
    python multinode.py --xla                                                  # the hosts of a TPU slice

Each node starts its own ranks, and they meet through torch's rendezvous. Nothing is pickled between nodes.
"""

import argparse
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import spawnsafe

Target = Callable[[torch.Tensor], torch.Tensor]


def fit(target: Target, device: torch.device, end_step: Callable[[], None] = lambda: None) -> None:
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(50):
        x = torch.randn(32, 1).to(device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), target(x)).backward()
        optimizer.step()
        end_step()
    weight, bias = (parameter.item() for parameter in model.parameters())
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()}: y = {weight:.2f} x + {bias:.2f}\n")
    dist.destroy_process_group()


def launch_on_gpus_or_cpus(target: Target, options: argparse.Namespace) -> None:
    def train() -> None:
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        fit(target, device)

    config = LaunchConfig(
        min_nodes=options.nodes,
        max_nodes=options.nodes,
        nproc_per_node=options.ranks_per_node or torch.cuda.device_count() or 1,
        run_id="multinode",
        # The scheduler numbers the nodes, so only the first one needs a name that the others can resolve.
        rdzv_backend="static",
        rdzv_endpoint=options.endpoint,
        rdzv_configs={"rank": options.node_rank},
        max_restarts=0,
    )
    elastic_launch(config, train)()


def launch_on_xla(target: Target) -> None:
    import torch_xla
    import torch_xla.distributed.xla_backend  # registers xla://

    def train(index: int) -> None:
        dist.init_process_group("xla", init_method="xla://")
        fit(target, torch_xla.device(), torch_xla.sync)

    torch_xla.launch(train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0, help="this node's number, from 0")
    parser.add_argument("--endpoint", default="127.0.0.1:29500", help="the address of node 0, and a free port there")
    parser.add_argument("--ranks-per-node", type=int, help="default: one for each GPU, or one")
    parser.add_argument("--xla", action="store_true", help="use torch_xla, which finds the hosts and chips itself")
    options = parser.parse_args()
    if not 0 <= options.node_rank < options.nodes:
        parser.error("--node-rank must be at least 0 and less than --nodes")

    spawnsafe.install()  # not needed with SPAWNSAFE=1, as in the images
    if options.xla:
        launch_on_xla(lambda x: 3 * x + 1)
    else:
        launch_on_gpus_or_cpus(lambda x: 3 * x + 1, options)


if __name__ == "__main__":
    main()
