"""What the preflight says: every culprit, by its path, with a fix, and never a value."""

import concurrent.futures
import ctypes
import enum
import functools
import json
import mmap
import multiprocessing
import os
import pickle
import sqlite3
import subprocess
import sys
import threading
import traceback
import types
import warnings

import numpy as np
import pytest
import torch
from harness import in_rank, own_ranks
from torch.multiprocessing import ProcessRaisedException

import spawnsafe
from spawnsafe import PreflightError

SECRET = "hunter" + "2"


def generator():
    return (number for number in range(3))


def culprits(*args, fn=print):
    return spawnsafe.check(fn, args, load=False).culprits


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("feed",)


class Drops(Holder):
    def __getstate__(self):
        return {}


class Repacks(Holder):
    def __getstate__(self):
        return self.feed, 1


class Leaks(Holder):
    def __reduce__(self):
        raise ValueError(f"bad token {self.token}")


class Explains:
    def __reduce__(self):
        raise NotImplementedError("a session can't be moved")


class FailsToLoad(Holder):
    def __setstate__(self, state):
        raise OSError("the device is busy")


class NeedsItsPart(Holder):
    def __setstate__(self, state):
        self.size = state["part"].size


class Split(enum.Enum):
    TRAIN = 1


def test_refusal_starts_nothing_and_changes_nothing():
    weights = torch.zeros(2)
    with pytest.raises(PreflightError) as caught:
        spawnsafe.spawn(print, (weights, Holder(feed=generator())), fork="never")
    assert not weights.is_shared() and not own_ranks()
    assert isinstance(caught.value, pickle.PicklingError) and not caught.value.report
    assert "args[1].feed (generator)" in str(caught.value) and "Fix: " in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_paths_are_what_the_user_would_type():
    slotted, model = Slotted(), torch.nn.Sequential(torch.nn.ModuleDict({"head": torch.nn.ReLU()}))
    slotted.feed, model[0].head.feed = generator(), generator()
    args = (
        Holder(callbacks=[0, 1, Holder(writer=generator())]),
        {"a b": generator(), (1, "x"): [generator()], Split.TRAIN: Holder(feed=generator())},
        slotted,
        model,
        Repacks(feed=generator()),
        functools.partial(print, generator()),
        Holder(**{"not a name": generator()}),
    )
    found = culprits(*args)
    assert len(found) == 9
    for culprit in found:
        assert isinstance(eval(culprit.path, {"args": args, "Split": Split}), types.GeneratorType), culprit.path
    assert {"args[0].callbacks[2].writer", "args[3][0].head.feed"} <= {culprit.path for culprit in found}


def test_closure_variable_is_named_with_its_functions_place():
    feed = generator()

    def work(rank):
        return feed

    (culprit,) = culprits(fn=work)
    assert culprit.path == f"fn.<closure variable feed of work at test_report.py:{work.__code__.co_firstlineno}>"


def test_only_what_pickle_visits_is_blamed():
    assert [culprit.path for culprit in culprits(Drops(feed=generator()), generator())] == ["args[1]"]


def test_each_kind_has_its_own_fix(tmp_path):
    lock, stop = threading.Lock(), threading.Event()
    thread = threading.Thread(target=stop.wait)
    reading, writing = os.pipe()
    with (
        lock,
        open(tmp_path / "out", "w") as written,
        open(reading, "rb") as pipe,
        open(writing, "wb"),
        subprocess.Popen([sys.executable, "-c", ""]) as child,
        mmap.mmap(-1, 16, access=mmap.ACCESS_COPY) as memory,
    ):
        kinds = {
            "generator": generator(),
            "held-lock": lock,
            "thread": thread,
            "process": child,
            "pending-future": concurrent.futures.Future(),
            "written-file": written,
            "open-file": pipe,
            "connection": sqlite3.connect(":memory:"),
            "pointer": [ctypes.pointer(ctypes.c_int()), memory],
            "frame": sys._getframe(),
            "unpicklable": Explains(),
        }
        found = culprits(Holder(**{kind.replace("-", "_"): value for kind, value in kinds.items()}))
    assert {(culprit.kind, culprit.path.partition(".")[2].partition("[")[0]) for culprit in found} == {
        (kind, kind.replace("-", "_")) for kind in kinds
    }
    assert len({(culprit.reason, culprit.fix) for culprit in found}) == len(kinds)
    assert "'connection': None, 'unpicklable': None}  # in class Holder" in found[7].fix
    assert "a session can't be moved" in found[-1].reason


@pytest.mark.slow
def test_many_culprits_fold_and_fit_a_screen():
    rows = [Holder(feed=generator()) for _ in range(10_000)]
    named = Holder(**{f"feed{index}": generator() for index in range(200)})
    report = spawnsafe.check(print, (rows, named), load=False)
    assert (report.culprits[0].path, report.culprits[0].count) == ("args[0][0].feed", 10_000)
    assert "10,200" in str(report) and len(str(report).splitlines()) <= 45


def test_long_path_is_shortened():
    node = Holder(feed=generator())
    for _ in range(20_000):
        node = Holder(next=node)
    (culprit,) = culprits(node)
    assert culprit.path.startswith("args[0].next.next") and culprit.path.endswith(".next.feed")
    assert "19,985 more steps" in culprit.path and len(culprit.path) < 200


def test_report_shows_no_values_and_stays_plain_text():
    class Loud(str):
        def __repr__(self):
            return SECRET

    keys = [
        "line\nbreak",
        "\x1b[31m",
        "\u202eright",
        "{0}%s",
        "\ud800",
        "k" * 10_000,
        Loud("key"),
        Holder(token=SECRET),
    ]
    args = [
        Leaks(token=SECRET),
        SECRET * 1000,
        *(Holder(**{f"n{i}": {key: generator()}}) for i, key in enumerate(keys)),
    ]
    with pytest.raises(PreflightError) as caught:
        spawnsafe.spawn(print, args, fork="never")
    report = caught.value.report
    text = "".join([*traceback.format_exception(caught.value, chain=False), str(report), json.dumps(report.to_dict())])
    assert SECRET not in text and "ValueError" in text
    assert all(line.isprintable() and len(line) < 250 for line in str(report).split("\n"))
    assert r"['line\nbreak']" in str(report)


def test_where_the_bytes_are():
    trainer = Holder(logger=Holder(dataset=np.zeros(1 << 20)), names=["n"] * 10, model=torch.nn.Linear(500, 500))
    report = spawnsafe.check(lambda rank, trainer: None, (trainer,), load=False)
    assert report and report.way == "spawn" and not trainer.model.weight.is_shared()
    assert [part.path for part in report.largest_copied] == ["args[0].logger.dataset"]
    assert [(part.path, part.size) for part in report.largest_shared] == [("args[0].model.weight", 1_000_000)]
    assert report.shared_bytes == 1_002_000 and 8 << 20 < report.copied_bytes < 9 << 20
    assert [(found.kind, found.path) for found in report.conversions] == [("registered-callable", "fn")]


@pytest.mark.slow
def test_log_prints_the_report_of_a_good_launch(monkeypatch, capfd):
    monkeypatch.setenv("SPAWNSAFE_LOG", " Info ")
    spawnsafe.spawn(lambda rank, hook: None, ([lambda: 1],), warm=True)
    output = capfd.readouterr().err
    assert "args[0][0] (function): rebuilt on its module's globals" in output and "spawnsafe: loaded (" in output


@pytest.mark.slow
def test_good_launch_pickles_once_and_is_silent():
    calls = []

    class Counted:
        def __reduce__(self):
            calls.append(1)
            return int, ()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        spawnsafe.spawn(lambda rank, value: None, (Counted(),), 3, warm=True)
    assert calls == [1]


@pytest.mark.slow
def test_load_failures_are_traced_and_no_rank_enters(tmp_path):
    entered = tmp_path / "entered"
    job = Holder(good=[1], first=FailsToLoad(x=1), outer=NeedsItsPart(part=FailsToLoad(size=1)))
    with pytest.raises(PreflightError) as caught:
        spawnsafe.spawn(lambda rank, job: entered.touch(), (job,), 2, fork="never", warm=True)
    found = caught.value.report.culprits
    assert [(culprit.kind, culprit.path) for culprit in found] == [
        ("load-failed", "args[0].first"),
        ("load-failed", "args[0].outer.part"),
    ]
    assert "OSError: the device is busy (in __setstate__, test_report.py:" in found[0].reason
    assert 'raise OSError("the device is busy")' in str(caught.value.__cause__) and not entered.exists()


class NoMemory(Holder):
    def __setstate__(self, state):
        raise MemoryError


def test_shortage_while_loading_is_reported_as_it_is():
    with pytest.raises(ProcessRaisedException, match="MemoryError"):
        spawnsafe.spawn(print, (NoMemory(x=1),), warm=True)


def test_check_loads_copies_in_a_fresh_process(tmp_path):
    weights, queue = torch.ones(3), multiprocessing.get_context("spawn").SimpleQueue()
    method = multiprocessing.get_start_method(allow_none=True)
    report = spawnsafe.check(lambda *_: (tmp_path / "ran").touch(), (weights, queue, {"k": FailsToLoad(x=1)}))
    assert [culprit.path for culprit in report.culprits] == ["args[2]['k']"]
    assert not weights.is_shared() and not (tmp_path / "ran").exists()
    assert multiprocessing.get_start_method(allow_none=True) == method


def test_register_teaches_a_type():
    class Client:
        def __init__(self, address):
            self.address, self.link = address, generator()

    spawnsafe.register(Client, lambda client: (Client, (client.address,)))
    returned = in_rank(lambda client: client, Client("here"))
    assert type(returned) is Client and returned.address == "here"
    with pytest.raises(TypeError, match="takes a class"):
        spawnsafe.register(Client("here"), print)


ROOM = """
    import os, resource, sys, torch, spawnsafe

    def refusal(*args):
        try:
            spawnsafe.spawn(print, args, 2)
        except spawnsafe.PreflightError as error:
            return str(error)
"""


def test_too_few_descriptors(programs):
    programs.script(
        ROOM
        + """
    if __name__ == "__main__":
        refusal(iter(open(__file__, "r+")), (x for x in ()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 10,) * 2)
        weights = torch.ones(1)
        assert "ulimit -n" in refusal(weights) and not weights.is_shared()
    """
    )


def test_the_suggested_getstate_leaves_out_every_culprit_of_its_class():
    class Tables:
        def __init__(self):
            self.size, self.images, self.labels = 3, sqlite3.connect(":memory:"), sqlite3.connect(":memory:")

    fix = spawnsafe.check(print, (Tables(),), load=False).culprits[0].fix
    exec(next(line for line in fix.splitlines() if line.startswith("def ")), suggested := {})
    Tables.__getstate__ = suggested["__getstate__"]
    assert spawnsafe.check(print, (Tables(),), load=False).way == "spawn"
