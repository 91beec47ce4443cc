"""The launchers' own arguments: torch's behaviour, and clear errors for calls that can't work."""

import functools
import gc
import inspect
import multiprocessing
import weakref

import pytest
import torch
from harness import own_ranks

import spawnsafe


def train(rank, model):
    return rank, model


BAD_CALLS = {
    "fn was called": ((None,), {}, TypeError, r"fn must be callable.*\n.*spawnsafe.spawn\(train, args="),
    "no rank": ((lambda: None,), {}, TypeError, r"def fn\(rank\):"),
    "too many": ((train, (1, 2)), {}, TypeError, r"def train\(rank, arg1, arg2\):"),
    "too few": ((train,), {}, TypeError, "missing a required argument: 'model'"),
    "no comma": ((train, torch.nn.Linear(1, 1)), {}, TypeError, r"(?s)of type Linear.*args=\(value,\)"),
    "no comma, text": ((train, "config.yaml"), {}, TypeError, r"args=\(value,\)"),
    "no comma, tensor": ((train, torch.ones(3)), {}, TypeError, r"args=\(value,\)"),
    "unknown kwarg": ((train, (1,)), {"kwargs": {"rate": 1}}, TypeError, "unexpected keyword argument 'rate'"),
    "kwargs": ((train, (1,)), {"kwargs": [1]}, TypeError, "kwargs must map names"),
    "option": ((train, (1,)), {"nproc": 2}, TypeError, "Did you mean nprocs="),
    "nprocs": ((train, (1,), 2.0), {}, TypeError, "nprocs must be an integer"),
    "method": ((train, (1,)), {"start_method": "thread"}, ValueError, "'spawn', 'fork', 'forkserver'"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_call_shows_the_right_one(case):
    args, keywords, error, message = BAD_CALLS[case]
    with pytest.raises(error, match=message):
        (spawnsafe.start_processes if case == "method" else spawnsafe.spawn)(*args, **keywords)
    assert not own_ranks()


def test_signatures_begin_as_torchs_do():
    for name in ("spawn", "start_processes"):
        ours, theirs = (
            inspect.signature(getattr(module, name)).parameters for module in (spawnsafe, torch.multiprocessing)
        )
        assert [(p.name, p.default) for p in ours.values()][:6] == [(p.name, p.default) for p in theirs.values()][:6]


@pytest.mark.slow
def test_what_runs_under_torch_is_accepted():
    @functools.wraps(train)
    def injects(rank):
        return train(rank, "injected")

    def lies(rank):
        return rank

    lies.__signature__ = inspect.signature(train)
    assert spawnsafe.run(injects, warm=True) == [(0, "injected")] and spawnsafe.run(lies, warm=True) == [0]
    assert spawnsafe.run(train, ["listed"], torch.tensor(2), warm=True) == [(0, "listed"), (1, "listed")]
    assert spawnsafe.run(train, {"key": 1}, warm=True) == [(0, "key")]
    assert spawnsafe.run(train, kwargs={"model": "named"}, warm=True) == [(0, "named")]


def test_no_ranks_is_no_launch():
    assert spawnsafe.spawn(None, nprocs=0) is None and spawnsafe.run(train, nprocs=0) == []
    assert spawnsafe.spawn(train, nprocs=0, join=False).join() is True


def test_spawn_only_warns_about_another_start_method():
    method = torch.zeros(1)
    with pytest.warns(FutureWarning, match="start_processes"):
        spawnsafe.spawn(
            lambda rank: method.fill_(multiprocessing.get_start_method() == "spawn"), start_method="fork", warm=True
        )
    assert method.item() == 1


@pytest.mark.linux
def test_fork_server(programs):
    programs.script("""
        import torch, spawnsafe

        if __name__ == "__main__":
            tensors = [torch.zeros(1) for _ in range(300)]
            spawnsafe.start_processes(lambda _, ts: [t.add_(1) for t in ts], (tensors,), start_method="forkserver")
            assert sum(tensors) == 300
    """)


def test_public_surface_and_no_torch_on_import(programs):
    programs.script("""
        import sys, spawnsafe
        assert "torch" not in sys.modules and "multiprocessing" not in sys.modules
        public = {name for name in vars(spawnsafe) if not name.startswith("_")} - {"annotations"}
        assert public == set(spawnsafe.__all__) == {
            "spawn", "start_processes", "run", "check", "get_context", "per_process",
        "portable", "register_state", "register", "save", "install", "uninstall", "xla",
            "Report", "Finding", "PreflightError", "SpawnSafeWarning",
        }
    """)


def test_launch_keeps_nothing_alive():
    weights = torch.ones(1)
    watcher = weakref.ref(weights)
    gc.disable()
    try:
        spawnsafe.spawn(train, (weights,), warm=True)
        del weights
        assert watcher() is None
    finally:
        gc.enable()
