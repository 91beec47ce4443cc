"""Supervision, beyond the table of faults in test_faults.py. Launches are warm, since starting is not the point."""

import atexit
import contextlib
import ctypes
import dataclasses
import errno
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Listener
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from torch.multiprocessing import ProcessContext, ProcessExitedException, ProcessRaisedException

import spawnsafe
from spawnsafe._child import rank as ranks_side
from spawnsafe._ipc.protocol import Status
from spawnsafe._parent import diagnosis, start, supervisor
from spawnsafe._platform import system

pytestmark = [pytest.mark.slow, pytest.mark.linux]
resource = pytest.importorskip("resource")
FOR_GOOD = 600


@pytest.fixture(autouse=True)
def warm(monkeypatch):
    monkeypatch.setenv("SPAWNSAFE_WARM", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def failure_of(fn, *args, nprocs=1, expected=ProcessRaisedException, **options):
    with pytest.raises(expected) as caught:
        spawnsafe.run(fn, args, nprocs, **options)
    return caught.value


def notes(error):
    return "\n".join(error.__notes__)


def barrier(parties):
    return multiprocessing.get_context("spawn").Barrier(parties)


def join(context):
    while not context.join():
        pass


def join_group(rank, folder, size):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    dist.barrier()


def crash(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort() if how == "SIGABRT" else ctypes.string_at(0)


# --- The cause ---


def test_the_first_failure_is_named_and_the_others_are_summarised(tmp_path):
    def work(rank):
        join_group(rank, tmp_path, 3)
        try:
            if rank == 2:
                raise ValueError("bad batch")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            if rank == 2:
                wait_until(lambda: len(ranks_side.current.status.ranks_with(Status.FAILED)) == 2)

    error = failure_of(work, nprocs=3)
    assert error.error_index == 2 and "ValueError: bad batch" in str(error) and "by peer" not in str(error)
    assert "rank 0: RuntimeError" in notes(error) and "rank 1: RuntimeError" in notes(error)


def test_a_rank_stuck_in_its_finally_block_still_shows_its_exception(tmp_path, monkeypatch):
    def work(rank):
        join_group(rank, tmp_path, 2)
        if rank == 0:
            dist.all_reduce(torch.ones(1))
        try:
            raise ValueError("bad batch")
        finally:
            dist.destroy_process_group()
            time.sleep(FOR_GOOD)

    monkeypatch.setattr(diagnosis, "_TIME_TO_SETTLE", 0.5)
    error = failure_of(work, nprocs=2)
    assert "Rank 1 was in an `except` or `finally` block" in notes(error) and "ValueError: bad batch" in notes(error)


def test_a_peer_that_returned_early_is_pointed_out(tmp_path):
    def work(rank):
        join_group(rank, tmp_path, 2)
        dist.all_reduce(torch.ones(1)) if rank == 0 else dist.destroy_process_group()

    assert "The lost peer may be rank 1" in notes(failure_of(work, nprocs=2))


def test_a_later_crash_is_not_taken_for_the_cause():
    def work(rank):
        if rank == 1:
            raise ValueError("first")
        wait_until(lambda: ranks_side.current.status.ranks_with(Status.FAILED))
        time.sleep(0.1)
        crash("SIGABRT")

    context = spawnsafe.spawn(work, nprocs=2, join=False)
    for process in context.processes:
        process.join()
    with pytest.raises(ProcessRaisedException, match="first") as caught:
        join(context)
    assert "rank 0: terminated with signal SIGABRT" in notes(caught.value)


def test_the_cause_is_the_ranks_own_exception():
    class BadBatch(Exception):
        def __init__(self, step, loss):
            super().__init__(f"step {step}")
            self.loss = loss

    def train_step():
        try:
            {}["label"]
        except KeyError as missing:
            raise BadBatch(7, torch.tensor(2.5)) from missing

    cause = failure_of(lambda rank: train_step()).__cause__
    assert type(cause) is BadBatch and str(cause) == "step 7" and cause.loss == 2.5
    assert type(cause.__cause__) is KeyError
    last = traceback.extract_tb(cause.__traceback__)[-1]
    assert (last.name, last.filename) == ("train_step", __file__) and last.line.startswith("raise BadBatch")


class HoldsAGenerator(Exception):
    def __init__(self, text):
        self.batches = (n for n in ())


class FailsToLoad(Exception):
    def __reduce__(self):
        return int, ("not a number",)


class DiesWhenPickled(Exception):
    def __reduce__(self):
        os._exit(9)


class CannotBePrinted(RuntimeError):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    ("cls", "travels"),
    [(HoldsAGenerator, False), (FailsToLoad, False), (DiesWhenPickled, False), (CannotBePrinted, True)],
)
def test_an_awkward_exception_still_arrives_as_text(cls, travels):
    def work(rank):
        raise cls("the true cause")

    error = failure_of(work)
    assert f"{cls.__name__}: " in str(error) and 'raise cls("the true cause")' in str(error)
    assert type(error.__cause__) is (cls if travels else type(None))


def test_a_rank_that_has_used_up_its_descriptors_can_report():
    def work(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        while True:
            os.open(os.devnull, os.O_RDONLY)

    assert failure_of(work).__cause__.errno == errno.EMFILE


@pytest.mark.parametrize("how", ["SIGSEGV", "SIGABRT"])
def test_a_crash_shows_the_python_stack(how):
    def decode_image(depth):
        decode_image(depth - 1) if depth else crash(how)

    def work(rank):
        for _ in range(8):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        decode_image(70)

    error = failure_of(work, expected=ProcessExitedException)
    assert error.signal_name == how and "in crash\n" in notes(error) and "in decode_image" in notes(error)


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [((4, 4), "Memory is not the likely"), ((4, 5), "Memory is the likely"), ((None, None), "does not say")],
)
def test_sigkill_says_whether_memory_is_the_reason(counts, verdict, monkeypatch):
    """The kernel's counter is replaced, because a test must not run the machine out of memory."""
    monkeypatch.setattr(system, "memory_kills", iter(counts).__next__)
    error = failure_of(lambda rank: os.kill(os.getpid(), signal.SIGKILL), expected=ProcessExitedException)
    assert error.signal_name == "SIGKILL" and verdict in notes(error)


@pytest.mark.skipif(not os.path.exists("/proc/vmstat"), reason="a sandbox without the counter")
def test_the_count_of_memory_kills_can_be_read():
    assert system.memory_kills() >= 0


def test_exit_codes(monkeypatch):
    def exits_but_lingers(rank):
        atexit.register(time.sleep, FOR_GOOD)
        sys.exit(3)

    assert spawnsafe.run(lambda rank: sys.exit([0, None][rank]), nprocs=2) == [None, None]
    assert failure_of(lambda rank: sys.exit(""), expected=ProcessExitedException).exit_code == 1
    monkeypatch.setattr(diagnosis, "_TIME_TO_SETTLE", 0.2)
    assert failure_of(exits_but_lingers, expected=ProcessExitedException).exit_code == 3


def test_a_child_of_os_fork_does_not_speak_for_its_rank():
    def work(rank):
        if (pid := os.fork()) == 0:
            sys.exit(4)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert spawnsafe.run(work) == [4]


def test_a_parent_that_ignores_sigchld_does_not_hang():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert spawnsafe.run(lambda rank: "done", warm=False, timeout=100) == ["done"]
    finally:
        signal.signal(signal.SIGCHLD, before)


# --- What is stopped, and what is not ---


def test_descendants_go_and_nothing_foreign_is_touched(tmp_path):
    def work(rank):
        # An orphan in a session of its own, with an empty environment, that ignores SIGTERM.
        hide = f"trap '' TERM; sleep {FOR_GOOD} & echo $! > {tmp_path}/orphan"
        subprocess.run(["sh", "-c", hide], env={}, start_new_session=True, check=True)
        raise ValueError

    gate = barrier(2)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as foreign:
        neighbour = spawnsafe.spawn(lambda rank: gate.wait(), join=False)
        failure_of(work, grace_period=0.2)
        orphan = int((tmp_path / "orphan").read_text())
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not system.is_alive(psutil.Process(orphan))
        assert foreign.poll() is None
        gate.wait(60)
        join(neighbour)


def test_a_rank_stopped_while_it_shares_a_tensor_leaves_no_file():
    def work(rank):
        pids[rank] = os.getpid()
        while rank == 0:
            torch.UntypedStorage._new_shared(min(1 << 28, shutil.disk_usage("/dev/shm").free // 2))
        # torch's block has a name only while it is being allocated, so suspend rank 0 until it is caught at that.
        wait_until(lambda: pids[0] and is_caught(psutil.Process(int(pids[0]))))
        os.kill(int(pids[0]), signal.SIGKILL)

    def is_caught(process):
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        return blocks() or process.resume()

    def blocks():
        return list(Path("/dev/shm").glob(f"torch_{int(pids[0])}_*"))

    pids = torch.zeros(2, dtype=torch.int64)
    assert failure_of(work, nprocs=2, expected=ProcessExitedException).signal_name == "SIGKILL"
    assert blocks() == []


def test_a_failure_while_starting_rank_3_stops_the_first_three(monkeypatch, tmp_path):
    start_rank, started = start.start_rank, []

    def run_out_of_processes(*args):
        if len(started) == 3:
            raise BlockingIOError(errno.EAGAIN, "no more processes")
        popen = start_rank(*args)
        started.append(psutil.Process(popen.pid))
        return popen

    monkeypatch.setattr(start, "start_rank", run_out_of_processes)
    failure_of(lambda rank: (tmp_path / "entered").touch(), nprocs=4, expected=BlockingIOError)
    assert len(started) == 3 and not any(map(system.is_alive, started))
    assert not (tmp_path / "entered").exists()


def test_a_failed_launch_holds_no_descriptor_until_a_collection():
    def fail():
        with contextlib.suppress(ProcessRaisedException):
            spawnsafe.run(lambda rank: 1 / 0)
        multiprocessing.active_children()  # lets go of those that have ended
        return psutil.Process().num_fds()

    gc.disable()
    try:
        assert fail() >= fail()
    finally:
        gc.enable()


def test_launches_from_several_threads():
    def work(rank, gate, launch):
        gate.wait(60)  # all three launches are running at once
        return 1 / (launch - 1)

    gate = barrier(6)
    with ThreadPoolExecutor(3) as pool:
        first, second, third = (pool.submit(spawnsafe.run, work, (gate, launch), 2) for launch in range(3))
    assert (first.result(), third.result()) == ([-1, -1], [1, 1])
    assert type(second.exception().__cause__) is ZeroDivisionError


def test_the_launch_survives_a_cleaner_of_temporary_files():
    def work(rank, fails):
        time.sleep(0.3)
        shutil.rmtree(ranks_side.current.status.folder)
        time.sleep(0.3)
        return 1 / (not fails)

    assert spawnsafe.run(work, (False,)) == [1]
    assert type(failure_of(work, True).__cause__) is ZeroDivisionError


def test_a_rank_can_listen_however_long_the_temporary_path(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    (address,) = spawnsafe.run(lambda rank: Listener(family="AF_UNIX").address)
    assert not os.path.exists(os.path.dirname(address))


# --- Signals, through a real process group ---

JOB = """
    import os, signal, sys, time, spawnsafe
    from pathlib import Path

    def work(rank):
        signal.signal(signal.SIGUSR1, lambda *_: Path(f"warned-{rank}").touch())
        try:
            Path(f"draft-{rank}").write_text(str(os.getpid()))
            os.rename(f"draft-{rank}", f"pid-{rank}")
            while True:  # a signal that another thread receives would not cut a long sleep short
                time.sleep(0.02)
        except KeyboardInterrupt:
            time.sleep(3.5 * rank)  # longer than a rank that does not react is given
            Path(f"saved-{rank}").touch()
            raise

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        spawnsafe.start_processes(work, nprocs=2, start_method=sys.argv[1], warm=False)
"""


@contextlib.contextmanager
def job(programs, method):
    """A group in this session, as a shell makes: the kernel would not suspend one in a session of its own."""
    become_leader = "import os, sys; os.setpgid(0, 0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    command = [sys.executable, "-c", become_leader, programs.write("main.py", JOB), method]
    with tempfile.TemporaryDirectory() as temporary:
        parent = psutil.Popen(command, cwd=programs.folder, env=programs.environment(TMPDIR=temporary))
        try:
            wait_until(lambda: len(list(programs.folder.glob("pid-*"))) == 2)
            yield parent, [psutil.Process(int(file.read_text())) for file in programs.folder.glob("pid-*")]
            wait_until(lambda: not programs.alive(), 30)
            assert os.listdir(temporary) == []
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent.kill()
            parent.wait()


def test_ctrl_z_a_schedulers_warning_and_ctrl_c_reach_the_ranks(programs):
    with job(programs, "spawn") as (parent, ranks):
        os.killpg(parent.pid, signal.SIGTSTP)
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in (parent, *ranks)))
        os.killpg(parent.pid, signal.SIGCONT)
        os.killpg(parent.pid, signal.SIGUSR1)
        wait_until(lambda: len(list(programs.folder.glob("warned-*"))) == 2)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.wait(60) == -signal.SIGINT
        assert len(list(programs.folder.glob("saved-*"))) == 2


def test_sigterm_lets_the_ranks_finish_before_the_parent_ends(programs):
    with job(programs, "spawn") as (parent, ranks):
        parent.terminate()
        assert parent.wait(60) == -signal.SIGTERM
        assert len(list(programs.folder.glob("saved-*"))) == 2 and not any(map(system.is_alive, ranks))


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_the_programs_sigterm_handler_is_kept(handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        spawnsafe.spawn(lambda rank, parent: handler and os.kill(parent, signal.SIGTERM), (os.getpid(),))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_native_sigterm_handler_is_kept(programs):
    outcome = programs.script("""
        import faulthandler, os, signal, spawnsafe

        faulthandler.register(signal.SIGTERM, all_threads=False)
        spawnsafe.spawn(lambda rank, parent: os.kill(parent, signal.SIGTERM), (os.getpid(),))
        signal.raise_signal(signal.SIGTERM)
    """)
    assert "most recent call first" in outcome.err


def test_sigterm_to_every_process_of_the_job_leaves_no_file(programs):
    with job(programs, "fork"):
        time.sleep(1)  # forked ranks are up before the watchdog is
        for process in programs.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


# --- Options ---


def test_timeout_groups_equal_stacks():
    def reads_a_shard():
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)  # blocks, holding the GIL
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)

    def work(rank, gate):
        if rank == 0:  # as a progress bar would
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        gate.wait()
        reads_a_shard() if rank == 2 else time.sleep(FOR_GOOD)

    gate = barrier(5)
    context = spawnsafe.spawn(work, (gate,), nprocs=4, join=False, timeout=2)
    gate.wait(60)
    time.sleep(0.5)
    with pytest.raises(TimeoutError) as caught:
        join(context)
    head, odd, rest = str(caught.value).split("\n\n")
    assert "did not finish in 2 s" in head
    assert odd.startswith("Rank 2:") and "in reads_a_shard" in odd
    assert rest.startswith("Ranks 0, 1, 3:") and "in work" in rest and "reads_a_shard" not in rest
    assert not any(process.is_alive() for process in context.processes)


def test_timeout_of_a_joined_launch():
    assert "did not finish" in str(failure_of(lambda rank: time.sleep(FOR_GOOD), expected=TimeoutError, timeout=0.5))


def test_grace_period(tmp_path):
    def save(*_):
        time.sleep(0.5)
        (tmp_path / "saved").touch()
        sys.exit()

    def work(rank, gate, handler):
        signal.signal(signal.SIGTERM, handler)
        gate.wait()
        time.sleep(FOR_GOOD) if rank else 1 / 0

    failure_of(work, barrier(2), save, nprocs=2)
    assert (tmp_path / "saved").exists()
    began = time.monotonic()
    failure_of(work, barrier(2), signal.SIG_IGN, nprocs=2, grace_period=1)
    assert 1 <= time.monotonic() - began < 25  # the default is 30


def test_a_suspended_rank_does_not_use_up_the_grace_period():
    def work(rank, pids):
        pids[rank] = os.getpid()
        if rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_until(lambda: pids[1] and psutil.Process(int(pids[1])).status() == psutil.STATUS_STOPPED)
        raise ValueError

    began = time.monotonic()
    failure_of(work, torch.zeros(2, dtype=torch.int64), nprocs=2, grace_period=100)
    assert time.monotonic() - began < 100


def test_log_dir_has_python_native_and_last_words(tmp_path, capfd):
    def work(rank, gate):
        print(f"python {rank}")
        ctypes.CDLL(None).dprintf(2, b"native %d\n", rank)
        subprocess.run(["echo", f"child {rank}"], check=True)
        print("x" * 200_000)  # more than a pipe holds
        gate.wait()
        crash("SIGSEGV") if rank else time.sleep(FOR_GOOD)

    failure_of(work, barrier(2), nprocs=2, expected=ProcessExitedException, log_dir=tmp_path / "new/logs")
    out, err = capfd.readouterr()
    for rank in (0, 1):
        log = (tmp_path / f"new/logs/rank{rank}.log").read_text()
        assert all(f"{source} {rank}" in log for source in ("python", "native", "child")) and log.count("x") == 200_000
        assert f"python {1 - rank}" not in log
        assert f"python {rank}" in out and f"native {rank}" in err


# --- join=False ---


def test_join_false_behaves_as_torchs_context():
    gates = [barrier(2), barrier(2)]
    context = spawnsafe.spawn(lambda rank: gates[rank].wait(), nprocs=2, join=False)
    assert isinstance(context, ProcessContext) and context.pids() == [process.pid for process in context.processes]
    assert context.join(0) is False and context.join(timeout=0.05) is False
    gates[1].wait(60)  # the ranks run although nobody is joining
    assert context.join() is False and list(context.sentinels.values()) == [0]
    gates[0].wait(60)
    assert context.join() is True and context.join() is True
    assert [process.exitcode for process in context.processes] == [0, 0]


def test_join_false_with_the_processes_handled_directly():
    gate = barrier(3)
    context = spawnsafe.spawn(lambda rank: (gate.wait(), time.sleep(FOR_GOOD)), nprocs=2, join=False, daemon=True)
    gate.wait(60)
    context.processes[1].terminate()
    context.processes[1].join()
    assert spawnsafe.run(lambda rank: rank) == [0] and context.processes[0].is_alive()
    with pytest.raises(ProcessExitedException, match="process 1 terminated with signal SIGTERM"):
        context.join()
    assert not context.processes[0].is_alive()


def test_join_with_a_grace_period_lets_the_others_finish(tmp_path):
    def work(rank):
        if rank:
            raise ValueError
        wait_until(lambda: ranks_side.current.status.ranks_with(Status.EXCEPTION_SENT))
        time.sleep(1.5)
        (tmp_path / "finished").touch()

    with pytest.raises(ProcessRaisedException):
        spawnsafe.spawn(work, nprocs=2, join=False).join(grace_period=60)
    assert (tmp_path / "finished").exists()


def test_join_false_reports_a_load_failure_from_join(tmp_path):
    context = spawnsafe.spawn(lambda rank, _: (tmp_path / "entered").touch(), (FailsToLoad(),), 2, join=False)
    with pytest.raises(ProcessRaisedException, match="not a number") as caught:
        join(context)
    assert "spawnsafe.check" in notes(caught.value) and not (tmp_path / "entered").exists()


def test_launches_that_are_never_joined(programs):
    with tempfile.TemporaryDirectory() as temporary:
        outcome = programs.script(
            """
            import time, spawnsafe

            if __name__ == "__main__":
                spawnsafe.spawn(lambda rank: time.sleep(600), join=False, daemon=True)
                spawnsafe.spawn(lambda rank: (time.sleep(1), print("finished")), join=False)
                spawnsafe.spawn(lambda rank: (time.sleep(1), 1 / 0), join=False)
            """,
            env={"TMPDIR": temporary},
        )
        assert os.listdir(temporary) == []
    assert outcome.out == "finished\n"
    assert outcome.err.count("never joined") == 1 and "ZeroDivisionError" in outcome.err


# --- run ---


def test_results_outlive_the_ranks():
    class Score:
        def __init__(self, value):
            self.value = value

    def work(rank):
        time.sleep(0.1 * (2 - rank))  # they end in reverse order
        weights = torch.full((4,), float(rank)).share_memory_()
        return weights, weights[2:], lambda x: x * weights, Score(rank), numpy.arange(3) + rank

    for rank, (weights, view, scale, score, array) in enumerate(spawnsafe.run(work, nprocs=3)):
        view += 1
        array += 1
        assert weights.tolist() == scale(1).tolist() == [rank, rank, rank + 1, rank + 1]
        assert type(score) is Score and score.value == rank and array[0] == rank + 1


@pytest.mark.skipif(psutil.virtual_memory().available < 5 << 30, reason="needs 5 GB of memory")
def test_a_result_of_a_gigabyte():
    (result,) = spawnsafe.run(lambda rank: torch.arange(1 << 27))
    assert result.nbytes == 1 << 30 and result.sum() == (1 << 26) * ((1 << 27) - 1)


def test_a_result_that_cannot_be_sent_is_named():
    error = failure_of(lambda rank: {"batches": (n for n in ())})
    assert "result['batches'] (generator)" in str(error)


def test_a_stalled_load_names_the_ranks_it_waits_for(tmp_path, monkeypatch, caplog):
    said = tmp_path / "said"

    def hold_up_rank_1():
        if ranks_side.current.index == 1:
            wait_until(said.exists)

    class Slow:
        def __reduce__(self):
            return hold_up_rank_1, ()

    def let_it_go(record):
        if record.getMessage() == "spawnsafe: still waiting for rank 1 to load":
            said.touch()
        return True

    monkeypatch.setattr(supervisor, "_TIME_BEFORE_STALL_WARNING", 0.2)
    monkeypatch.setattr(caplog.handler, "filters", [let_it_go])
    assert spawnsafe.run(lambda rank, slow: said.exists(), (Slow(),), nprocs=2) == [True, True]


def test_a_frozen_exception_is_reported():
    @dataclasses.dataclass(frozen=True)
    class BadBatch(Exception):
        index: int

    def work(rank):
        raise BadBatch(7)

    error = failure_of(work)
    assert "BadBatch: 7" in str(error) and error.__cause__.index == 7 and error.__cause__.__traceback__
