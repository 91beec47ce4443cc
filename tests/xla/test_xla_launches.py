"""Launches that work. torch_xla takes seconds to import, so ranks are forked unless the start method is the point."""

import inspect
import multiprocessing
import os
import signal
import sys
import threading

import chips  # noqa: F401
import pytest
import torch
import torch_xla
import torch_xla.distributed.xla_multiprocessing as xmp
from harness import REPOSITORY

import spawnsafe

SPAWN = multiprocessing.get_context("spawn")
SETTINGS = {"rate": 0.1}
loads = []


def runtime_started():
    return torch_xla._XLAC._xla_runtime_is_initialized()


def note_load():
    loads.append(runtime_started())


class Witness:
    def __reduce__(self):
        return note_load, ()


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_closure_runs_on_every_device_with_shared_arguments(ordinals, start_method):
    written, queue, event, barrier = torch.zeros(4), SPAWN.Queue(), SPAWN.Event(), SPAWN.Barrier(len(ordinals))
    scale = lambda tensor: tensor * 10

    def train(ordinal, written, queue, event, witness, *, offset):
        barrier.wait(60)
        on_device = scale(torch.tensor(ordinal + offset, device=torch_xla.device()))
        written[ordinal] = on_device.item()
        queue.put(ordinal)
        event.set()
        return {"loss": on_device, "pid": os.getpid(), "loads": loads}

    results = spawnsafe.xla.run(
        train, (written, queue, event, Witness()), kwargs={"offset": 1}, start_method=start_method, fork="never"
    )

    assert list(results) == ordinals == sorted(queue.get(timeout=5) for _ in ordinals)
    assert event.is_set()
    expected = [10 * (ordinal + 1) for ordinal in ordinals]
    assert written[: len(ordinals)].tolist() == expected == [result["loss"].item() for result in results.values()]
    assert len({result["pid"] for result in results.values()} - {os.getpid()}) == int(os.environ.get("TEST_CHIPS", 1))
    # One load in each process, before its runtime started. And results on a device don't start ours.
    assert all(result["loads"] == [False] for result in results.values())
    assert not runtime_started()


def test_the_signatures_begin_as_torch_xlas_do():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert described(spawnsafe.xla.spawn) == described(xmp.spawn)
    assert described(spawnsafe.xla.launch) == described(torch_xla.launch)


def test_spawn_and_launch_block_and_take_any_iterable(four_devices):
    seen = torch.zeros(4)

    def add(ordinal, *amounts):
        seen[ordinal] += sum(amounts)

    assert spawnsafe.xla.spawn(add, (n for n in (1, 2)), join=False, daemon=True, start_method="fork") is None
    assert spawnsafe.xla.launch(add, {10: "a key"}.keys(), start_method="fork") is None
    assert seen.tolist() == [13] * 4


def test_other_numbers_of_processes_get_torch_xlas_error(four_devices):
    with pytest.raises(ValueError, match=r"Unsupported nprocs \(4\)"):
        spawnsafe.xla.spawn(print, nprocs=4)


def test_warm_ranks_and_their_logs(two_chips, tmp_path):
    barrier = SPAWN.Barrier(2)

    def greet(ordinal):
        barrier.wait(60)
        os.write(1, f"hello from {ordinal}\n".encode())
        return "spawnsafe-warm" in sys.orig_argv

    were_warm = spawnsafe.xla.run(greet, warm=True, log_dir=tmp_path)
    assert set(were_warm.values()) == {True}
    logs = [(tmp_path / f"rank{process}.log").read_text() for process in (0, 1)]
    assert sorted(line for log in logs for line in log.splitlines() if "hello" in line) == [
        "hello from 0",
        "hello from 1",
    ]


def test_a_parent_that_ignores_sigchld_gets_its_results(four_devices):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert list(spawnsafe.xla.run(abs, start_method="fork").values()) == four_devices
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_forked_rank_starts_threads_that_are_not_daemons(four_devices):
    results = spawnsafe.xla.run(lambda ordinal: threading.Thread().daemon, start_method="fork")
    assert results == dict.fromkeys(four_devices, False)


def test_one_warning_names_what_was_left_out(four_devices):
    local = threading.local()
    local.feed = (x for x in ())
    with pytest.warns(spawnsafe.SpawnSafeWarning) as caught:
        spawnsafe.xla.spawn(lambda ordinal, state: None, (local,), start_method="fork")
    (warning,) = (w for w in caught if w.category is spawnsafe.SpawnSafeWarning)
    assert "args[0].feed" in str(warning.message)
    assert warning.filename == __file__


def test_in_this_process_nothing_is_sent_and_a_started_runtime_is_refused(four_devices, programs):
    programs.script("""
        import os, pytest, spawnsafe, torch_xla

        numbers = (n for n in range(9))
        draw = lambda ordinal, numbers: (os.getpid(), next(numbers))
        assert spawnsafe.xla.run(draw, (numbers,), nprocs=1) == {0: (os.getpid(), 0)}
        spawnsafe.xla.launch(draw, (numbers,), debug_single_process=True)
        assert next(numbers) == 2

        with pytest.raises(RuntimeError, match=r"Runtime is already initialized.*Move .*device\\(\\).* inside fn"):
            spawnsafe.xla.spawn(draw, (numbers,))

        os.environ.update(TORCHELASTIC_RUN_ID="run", LOCAL_RANK="3")  # as torchrun sets them
        seen = []
        spawnsafe.xla.launch(lambda rank: seen.append(rank))
        assert seen == [3]

        os.environ["XLA_USE_SPMD"] = "1"
        with pytest.raises(NotImplementedError, match="SPMD"):
            spawnsafe.xla.launch(print)
    """)


def test_the_examples_in_the_manual(four_devices, programs):
    about_torch_xla = (REPOSITORY / "docs/platforms.md").read_text("utf-8").partition("\n### TorchTPU")[0]
    blocks = about_torch_xla.split("```py\n")[1:]
    assert blocks
    for block in blocks:
        programs.script(block.partition("```")[0])


def test_returned_tensors_and_parameters_arrive_on_the_cpu(four_devices):
    def work(ordinal):
        start = torch.ones(2, device=torch_xla.device(), requires_grad=True)
        return start.sum(), torch.nn.Parameter(start.detach() + 1)

    total, parameter = spawnsafe.xla.run(work)[0]
    assert total.item() == 2 and total.is_cpu and total.requires_grad and not runtime_started()
    assert type(parameter) is torch.nn.Parameter and parameter.tolist() == [2, 2]


def test_inherit_reaches_every_device(ordinals, monkeypatch):
    monkeypatch.setitem(SETTINGS, "rate", 0.5)
    torch.manual_seed(3)
    seen = spawnsafe.xla.run(lambda ordinal: (SETTINGS["rate"], torch.initial_seed()), inherit=True, warm=True)
    assert seen == dict.fromkeys(ordinals, (0.5, 3))
