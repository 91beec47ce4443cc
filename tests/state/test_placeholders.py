"""A child that uses what could not be sent fails, even if its code swallows the error."""

import gc
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import spawnsafe

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::spawnsafe.SpawnSafeWarning")]
LABELS = None


@pytest.fixture(autouse=True)
def labels(monkeypatch):
    monkeypatch.setitem(globals(), "LABELS", (label for label in range(9)))


def skipping_errors(*_):
    try:
        return next(LABELS)
    except:  # noqa: E722
        return 0


def on_a_thread(*_):
    thread = threading.Thread(target=lambda: next(LABELS))
    thread.start()
    thread.join()
    return 0


@pytest.mark.parametrize("read", [skipping_errors, on_a_thread])
def test_a_loader(read):
    loader = DataLoader(range(2), num_workers=1, collate_fn=read, multiprocessing_context=spawnsafe.get_context())
    with pytest.raises(spawnsafe.PreflightError, match="LABELS"):
        next(iter(loader))
    gc.collect()  # the error's traceback holds the iterator


def test_pools_fail_that_task_and_go_on():
    with spawnsafe.get_context().Pool(1) as pool, ProcessPoolExecutor(1, spawnsafe.get_context()) as executor:
        for run in (pool.map, executor.map):
            with pytest.raises(spawnsafe.PreflightError, match="LABELS"):
                list(run(skipping_errors, [1]))
            assert list(run(abs, [-1])) == [1]


def test_a_process():
    process = spawnsafe.get_context().Process(target=skipping_errors)
    process.start()
    process.join()
    assert process.exitcode == 1


def test_a_rank():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="LABELS"):
        spawnsafe.run(skipping_errors, inherit=True, warm=True)
