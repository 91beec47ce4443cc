"""What `loader_internals` takes the iterator of a DataLoader with workers to do."""

import multiprocessing
import os
import signal

import pytest
import torch
from harness import wait_until

from spawnsafe._upstream import loader_internals

pytestmark = [pytest.mark.linux, pytest.mark.filterwarnings("ignore:.*fork")]


def loader(process_class, dataset=(7,), **options):
    context = type(multiprocessing.get_context("fork"))()
    context.Process = lambda **call: process_class(**call)
    return torch.utils.data.DataLoader(dataset, None, num_workers=1, multiprocessing_context=context, **options)


def test_the_iterator_and_its_workers_and_batches():
    starts = []

    class Noting(multiprocessing.context.ForkProcess):
        def start(self):
            starts.append((loader_internals.starting_iterator(), self))
            super().start()

    iterator = iter(loader(Noting))
    assert starts.pop() == (iterator, *loader_internals.workers(iterator)) and not loader_internals.starting_iterator()
    setattr(iterator, loader_internals.WAIT_METHOD, lambda: loader_internals.try_to_get(iterator, 60)[1])
    assert next(iterator) == 7 and loader_internals.try_to_get(iterator, 0) == (False, None)
    iterator._shutdown_workers()


def test_a_timeout_and_a_worker_that_ends_unnoticed():
    iterator = iter(loader(multiprocessing.context.ForkProcess, timeout=0.05, collate_fn=lambda _: signal.pause()))
    with pytest.raises(RuntimeError) as caught:
        next(iterator)
    assert loader_internals.is_timeout(caught.value) and not loader_internals.is_timeout(RuntimeError("other"))
    loader_internals.ignore_ending_workers(iterator)
    (worker,) = loader_internals.workers(iterator)
    os.kill(worker.pid, signal.SIGKILL)
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)  # torch's handler would raise here
    wait_until(lambda: worker.exitcode == -signal.SIGKILL)
    iterator._shutdown_workers()


def test_a_handler_set_after_torchs_stays():
    class Ignoring(multiprocessing.context.ForkProcess):
        def run(self):
            loader_internals.after_worker_signal_handlers(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
            super().run()

    assert list(loader(Ignoring, collate_fn=lambda item: signal.raise_signal(signal.SIGTERM) or item)) == [7]
