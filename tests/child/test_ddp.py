"""DistributedDataParallel on a model that the parent has made, and whose memory the ranks therefore share."""

import copy

import pytest
import torch
import torch.distributed as dist
from openmp import needs_pause
from torch.nn.parallel import DistributedDataParallel

import spawnsafe

pytestmark = pytest.mark.linux
BATCH = torch.tensor([[1.0, 2.0], [3.0, -1.0], [0.5, 4.0]])


def model_and_optimizer():
    """Return them after one step, so that the optimizer has state. The step uses no thread, which fork needs."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    model[2].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(BATCH).pow(3).mean().backward()
        optimizer.step()


def train_with_ddp(rank, model, optimizer, *unused):
    train(DistributedDataParallel(model), optimizer)
    dist.barrier()
    return model.state_dict(), optimizer.state_dict()["state"]


def test_each_update_is_applied_once():
    model, optimizer = model_and_optimizer()
    alone, its_optimizer = copy.deepcopy((model, optimizer))
    results = spawnsafe.run(train_with_ddp, (model, optimizer), 2, backend="gloo", warm=True)
    train(alone, its_optimizer)  # both ranks had the same batch, so one process gets the same result
    for weights, state in [*results, (model.state_dict(), optimizer.state_dict()["state"])]:
        torch.testing.assert_close(weights, alone.state_dict())
        torch.testing.assert_close(state, its_optimizer.state_dict()["state"])


@pytest.mark.slow
def test_a_tensor_that_ddp_does_not_wrap_stays_shared():
    model, seen = torch.nn.Linear(1, 1), torch.zeros(2)

    def work(rank):
        DistributedDataParallel(model)
        seen[rank] = 1

    spawnsafe.spawn(work, nprocs=2, backend="gloo", warm=True)
    assert seen.tolist() == [1, 1]


@needs_pause
def test_the_fork_fallback_applies_each_update_once(programs):
    programs.script("""
        import pytest, torch, spawnsafe

        def step(rank, model, optimizer, batches):
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            wrapped(next(batches)).sum().backward()
            optimizer.step()
            torch.distributed.barrier()
            return model.weight.item()

        if __name__ == "__main__":
            model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.ones_(model.weight)
            arguments = model, torch.optim.SGD(model.parameters(), lr=0.1), (torch.ones(1) for _ in "a")
            with pytest.warns(spawnsafe.SpawnSafeWarning, match="fork"):
                weights = spawnsafe.run(step, arguments, 2, backend="gloo")
            assert [*weights, model.weight.item()] == pytest.approx([0.9] * 3)
    """)


@pytest.mark.parametrize("destroys_group", [False, True])
def test_a_wrapped_model_can_be_a_result(destroys_group):
    def work(rank):
        model, optimizer = model_and_optimizer()
        train(wrapped := DistributedDataParallel(model), optimizer)
        expected = wrapped.eval()(BATCH).detach()
        if destroys_group:
            dist.destroy_process_group()
        return wrapped, expected

    ((wrapped, expected),) = spawnsafe.run(work, backend="gloo", warm=True)
    assert type(wrapped) is DistributedDataParallel and "module.0.weight" in wrapped.state_dict()
    assert torch.equal(wrapped(BATCH), expected) and torch.equal(wrapped.module(BATCH), expected)
