"""However a launch fails, its true cause is raised at once. The peers here would otherwise sleep for ten minutes."""

import multiprocessing
import os
import signal
import sqlite3
import sys
import time
import traceback
from concurrent.futures.process import BrokenProcessPool

import chips  # noqa: F401
import pytest
from harness import fail_on_leaks

import spawnsafe

SPAWN = multiprocessing.get_context("spawn")


def fail_in_rank_one(ordinals, failure, start_method="fork", **options):
    barrier = SPAWN.Barrier(len(ordinals))

    def train(ordinal):
        barrier.wait(60)
        failure() if ordinal == 1 else time.sleep(600)

    spawnsafe.xla.spawn(train, start_method=start_method, **options)


class Diverged(ArithmeticError):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step


@pytest.mark.parametrize(
    ("layout", "start_method"), [("four_devices", "spawn"), ("four_devices", "fork"), ("two_chips", "fork")]
)
def test_an_exception_keeps_its_type_and_names_its_ordinal(layout, start_method, request):
    def diverge():
        raise Diverged(7, "nan")

    with pytest.raises(Diverged, match="loss nan at step 7") as caught:
        fail_in_rank_one(request.getfixturevalue(layout), diverge, start_method)
    assert caught.value.step == 7
    assert "ordinal 1" in caught.value.__notes__[0]
    assert "in diverge" in "".join(traceback.format_exception(caught.value))


def test_an_exception_that_cannot_be_sent_arrives_as_text(four_devices):
    def fail():
        raise ValueError("bad batch", (n for n in range(3)))

    with pytest.raises(RuntimeError, match=r"ValueError.*bad batch"):
        fail_in_rank_one(four_devices, fail)


def test_an_exit_code_is_raised_as_stock_does(ordinals):
    with pytest.raises(SystemExit) as caught:
        fail_in_rank_one(ordinals, lambda: sys.exit(3))
    assert caught.value.code == 3


def test_exit_zero_waits_for_the_others_as_stock_does(four_devices, tmp_path):
    barrier = SPAWN.Barrier(4)

    def train(ordinal):
        barrier.wait(60)
        if ordinal == 0:
            sys.exit(0)
        time.sleep(0.3)
        (tmp_path / str(ordinal)).touch()

    with pytest.raises(SystemExit) as caught:
        spawnsafe.xla.spawn(train, start_method="fork")
    assert caught.value.code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("death", "words"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal SIGKILL"), (lambda: os._exit(0), "exit code 0")],
)
def test_a_process_that_dies_is_named_with_its_ordinal(two_chips, death, words):
    with pytest.raises(BrokenProcessPool, match=rf"\(ordinal 1\) terminated with {words}"):
        fail_in_rank_one(two_chips, death)


def test_a_runtime_that_does_not_start_is_reported_while_the_peer_waits(two_chips, monkeypatch):
    monkeypatch.setenv("TEST_BUSY_CHIP", "1")
    with pytest.raises(RuntimeError, match="chip 1 is busy"):
        spawnsafe.xla.spawn(lambda ordinal: time.sleep(600), start_method="fork")


def test_a_timeout_shows_where_the_ranks_are(four_devices):
    def stuck_here(ordinal):
        time.sleep(600)

    with pytest.raises(TimeoutError, match="stuck_here"):
        spawnsafe.xla.spawn(stuck_here, start_method="fork", timeout=5)


def test_culprits_are_named_before_anything_starts(four_devices):
    connection = sqlite3.connect(":memory:")
    with pytest.raises(spawnsafe.PreflightError, match=r"args\[0\]\['db'\]"):
        spawnsafe.xla.spawn(print, ({"db": connection},), fork="never")
    connection.close()


def load_only_once(path):
    try:
        open(path, "x").close()
    except FileExistsError:
        time.sleep(2)  # long enough for the other process to start its runtime, if it were allowed to
        raise ValueError("the only licence is taken") from None


class Licence:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return load_only_once, (self.path,)


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_load_failure_shows_its_cause_and_no_rank_enters_fn(two_chips, tmp_path, start_method):
    def train(ordinal, licence):
        (tmp_path / "entered").touch()

    with pytest.raises(spawnsafe.PreflightError, match=r"ValueError.*load_only_once") as caught:
        spawnsafe.xla.spawn(train, (Licence(tmp_path / "taken"),), start_method=start_method, fork="never")
    assert str(caught.value.__cause__) == "the only licence is taken"
    assert not (tmp_path / "entered").exists()


def test_the_failed_ranks_last_output_is_kept(four_devices, programs):
    source = """
        import spawnsafe, time

        def train(ordinal):
            if ordinal != 2:
                time.sleep(600)
            print("last words")
            return 1 / 0

        spawnsafe.xla.spawn(train, start_method="fork")
    """
    outcome = programs.python(programs.write("main.py", source), env={"PYTHONUNBUFFERED": ""})
    assert outcome.code == 1
    assert "last words" in outcome.out
    assert "ZeroDivisionError" in outcome.err and "ordinal 2" in outcome.err


@pytest.mark.parametrize(
    ("start_method", "count", "number"), [("spawn", 1, signal.SIGKILL), ("fork", 2, signal.SIGINT)]
)
def test_no_worker_outlives_the_parent(two_chips, monkeypatch, programs, start_method, count, number):
    monkeypatch.setenv("TEST_CHIPS", str(count))
    script = f"""
        import pathlib, signal, time
        import chips, spawnsafe

        def train(ordinal):
            pathlib.Path(f"running{{ordinal}}").touch()
            time.sleep(600)

        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            spawnsafe.xla.spawn(train, start_method={start_method!r})
    """
    # With so long a grace period, the workers have to go without needing SIGKILL.
    with programs.start(programs.write("main.py", script), env={"SPAWNSAFE_GRACE_PERIOD": "100"}) as parent:
        try:
            while len(list(programs.folder.glob("running*"))) < count:
                assert parent.poll() is None
                time.sleep(0.1)
            parent.send_signal(number)
            assert parent.wait(60) == -number
        finally:
            parent.kill()
    fail_on_leaks(programs.alive, patience=30)
