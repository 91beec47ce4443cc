"""Plain torch, with a lambda and a closure that torch's own `spawn` can't send."""

import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def main() -> None:
    target = lambda x: 3 * x + 1  # noqa: E731
    learnt = torch.zeros(2, 2)

    def train(rank: int, folder: str) -> None:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for x in torch.randn(50, 32, 1):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), target(x)).backward()
            optimizer.step()
        learnt[rank] = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        assert mp.get_start_method() == "spawn"
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(folder,), nprocs=2)
    for weight, bias in learnt.tolist():
        print(f"y = {weight:.2f} x + {bias:.2f}")


if __name__ == "__main__":
    main()
