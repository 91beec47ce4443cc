"""`per_process` stands in for an object that each process makes once, on first use."""

import copy
import io
import multiprocessing
import os
import pickle
import sqlite3
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import in_rank

import spawnsafe
from spawnsafe import per_process


class Labels:
    def __init__(self):
        self.start = 5
        self.by_closure = per_process(lambda: iter(range(self.start, 9)))
        self.by_method = per_process(self.count)

    def count(self):
        return iter(range(self.start, 9))


def test_behaves_as_the_object():
    link = per_process(lambda: sqlite3.connect(":memory:"))
    with link:
        link.execute("create table seen (name)")
    link.row_factory = sqlite3.Row
    assert isinstance(link, sqlite3.Connection) and link.execute("select 1 as one").fetchone()["one"] == 1
    link.close()
    rows = per_process(lambda: [1, 2])
    rows[0] = 3
    rows += [4]
    assert (list(rows), len(rows), rows[-1], 2 in rows, rows == [3, 2, 4]) == ([3, 2, 4], 3, 4, True, True)
    assert per_process(lambda: dict)(self=1) == {"self": 1} and not per_process(lambda: None)
    assert np.asarray(per_process(lambda: np.arange(3))).sum() == 3


def test_storing_sending_and_saving_do_not_make_it(tmp_path):
    made = tmp_path / "made"
    model = torch.nn.Linear(1, 1)
    model.session = per_process(made.touch)
    repr(model.session), copy.deepcopy(model), pickle.dumps(model)
    spawnsafe.save(model, io.BytesIO())
    torch.save(model, io.BytesIO())
    spawnsafe.check(print, (model, (n for n in ())), load=False)
    assert in_rank(lambda model: 1, model) == 1 and not made.exists()


def test_torchs_functions_take_a_stand_in_for_a_tensor():
    table = spawnsafe.per_process(lambda: torch.ones(1))
    assert torch.cat([table, torch.add(table, other=table)]).tolist() == [1, 2]


def test_each_copy_makes_its_own():
    labels = Labels()
    assert next(labels.by_closure) == next(labels.by_method) == 5
    spawnsafe.save(labels, file := io.BytesIO())
    file.seek(0)
    for twin in (pickle.loads(pickle.dumps(labels)), copy.deepcopy(labels), torch.load(file, weights_only=False)):
        assert next(twin.by_closure) == next(twin.by_method) == 5
    assert in_rank(lambda a, b: [next(a), next(b), next(a)], labels.by_closure, labels.by_method) == [5, 5, 6]
    assert next(pickle.loads(pickle.dumps(labels.by_method))) == 5 and next(labels.by_closure) == 6


def test_threads_share_one_object():
    calls, together = [], threading.Barrier(8)

    def make():
        calls.append(1)
        threading.Event().wait(0.05)
        return [object()]

    shared = per_process(make)
    with ThreadPoolExecutor(8) as threads:
        seen = set(threads.map(lambda _: (together.wait(), shared[0])[1], range(8)))
    assert len(seen) == len(calls) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_pool_worker_makes_one_for_all_its_tasks():
    before = per_process(lambda: iter(range(os.getpid(), 10**9)))
    assert next(before) == os.getpid()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        worker, after = pool.apply(os.getpid), per_process(lambda: iter(range(9)))
        assert pool.map(next, [before, after] * 2, chunksize=1) == [worker, 0, worker + 1, 1]


def test_factorys_error_names_the_place_and_is_not_kept():
    answers = [7]
    value, line = per_process(lambda: answers[1]), sys._getframe().f_lineno
    with pytest.raises(IndexError) as caught:
        value + 1
    assert f"per_process at {__file__}:{line}" in "".join(traceback.format_exception(caught.value))
    answers.append(8)
    assert value + 1 == 9
    with pytest.raises(TypeError, match="takes a function that makes the object"):
        per_process([])
