"""Where ranks and workers were: at Ctrl-C on a terminal, at SIGTERM, at a timeout and for `spawnsafe stacks`."""

import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from harness import REPOSITORY, wait_until
from torch.utils.data import DataLoader

import spawnsafe
from spawnsafe._report import stacks

pytestmark = pytest.mark.linux

JOB = """
    import ctypes, os, signal, sys, time, torch, spawnsafe
    from pathlib import Path

    def reads_a_dead_mount(password):
        Path("stuck-worker").touch()
        time.sleep(600)

    class Data:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return reads_a_dead_mount("hunter" + "2") if index == 2 else index

    def takes_batches(context):
        for _ in torch.utils.data.DataLoader(Data(), num_workers=3, multiprocessing_context=context):
            pass

    def holds_the_gil():
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex), Path("stuck-rank").touch(), libc.pthread_mutex_lock(mutex)

    def sums_gradients(rank):
        Path(f"stuck-{rank}").touch()
        torch.distributed.all_reduce(torch.ones(1))

    def work(rank):
        takes_batches("fork") if rank == 0 else holds_the_gil() if rank == 2 else sums_gradients(rank)

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if sys.argv[1] == "ranks":
            spawnsafe.start_processes(work, nprocs=4, start_method="fork", backend="gloo", grace_period=0.5)
        else:
            takes_batches(spawnsafe.get_context())
"""
STANDARD_LIBRARY = os.path.dirname(os.__file__)
TIME_TO_BLOCK = 0.5  # for a process to get from its sign to the call that blocks


def wait_until_stuck(programs, count):
    wait_until(lambda: len(list(programs.folder.glob("stuck-*"))) == count, 100)
    time.sleep(TIME_TO_BLOCK)


def ask_for_stacks(pid):
    command = [sys.executable, "-m", "spawnsafe", "stacks", str(pid)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def leading_lines(text):
    """Return each heading with the function in its first line, or "idle" for a worker that waits for an index."""
    found = re.findall(r'^((?:Rank|Worker).*:)\n  File "(.*)", line \d+ in (.*)', text.replace("\r", ""), re.MULTILINE)
    return [(heading, "idle" if file.startswith(STANDARD_LIBRARY) else name) for heading, file, name in found]


def press_ctrl_c(job):
    job.sendintr()


def terminate_all(job):
    os.killpg(job.pid, signal.SIGTERM)


def terminate_parent(job):
    job.kill(signal.SIGTERM)


@pytest.mark.parametrize("end", [press_ctrl_c, terminate_all])
def test_ranks_and_their_workers(programs, on_terminal, end):
    job = on_terminal(JOB, "ranks")
    wait_until_stuck(programs, 4)
    live = ask_for_stacks(job.pid)
    assert leading_lines(live.stdout) == [
        ("Rank 0's worker 2:", "reads_a_dead_mount"),
        ("Rank 2:", "holds_the_gil"),
        ("Rank 0:", "takes_batches"),
        ("Ranks 1, 3:", "sums_gradients"),
        ("Rank 0's workers 0, 1:", "idle"),
    ]
    time.sleep(2)  # so that what follows can't come from that answer
    end(job)
    said = job.read()
    job.wait()
    assert job.signalstatus == (signal.SIGINT if end is press_ctrl_c else signal.SIGTERM)
    assert leading_lines(said) == leading_lines(live.stdout)
    assert (
        "in all_reduce" in said and "hunter2" not in said and said.count('File "' + str(REPOSITORY / "spawnsafe")) <= 2
    )


@pytest.mark.parametrize("end", [press_ctrl_c, terminate_all, terminate_parent])
def test_a_loaders_workers(programs, on_terminal, end):
    job = on_terminal(JOB, "loader")
    wait_until_stuck(programs, 1)
    expected = [("Worker 2:", "reads_a_dead_mount"), ("Workers 0, 1:", "idle")]
    wait_until(lambda: leading_lines(ask_for_stacks(job.pid).stdout) == expected)
    time.sleep(2)
    end(job)
    said = job.read()
    job.wait()
    assert job.signalstatus == (signal.SIGINT if end is press_ctrl_c else signal.SIGTERM)
    assert leading_lines(said) == expected, said


def test_a_caught_ctrl_c_and_the_end_of_persistent_workers_are_quiet(on_terminal):
    source = """
        import os, signal, time, torch, spawnsafe

        def stuck(*_):
            print("stuck", flush=True)
            time.sleep(600)

        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            options = {"num_workers": 1, "multiprocessing_context": spawnsafe.get_context()}
            try:
                spawnsafe.start_processes(stuck, start_method="fork")
            except KeyboardInterrupt:
                print("caught")
            try:
                list(torch.utils.data.DataLoader([1], collate_fn=stuck, **options))
            except KeyboardInterrupt:
                print("caught")
            kept = torch.utils.data.DataLoader([1], persistent_workers=True, **options)
            list(kept)
    """
    job = on_terminal(source)
    for _ in range(2):
        job.expect("stuck\r\n")
        time.sleep(TIME_TO_BLOCK)
        job.sendintr()
        job.expect("caught\r\n")
        assert job.before == ""
    assert (job.read(), job.wait()) == ("", 0)


@pytest.mark.slow
def test_a_loaders_timeout_in_the_parent_and_in_a_rank():
    def times_out(*rank):
        def décodes(batch):
            while batch == [1] and wanted.is_set():
                time.sleep(0.01)
            return batch

        context = spawnsafe.get_context()
        wanted = context.Event()
        options = {"collate_fn": décodes, "persistent_workers": True, "multiprocessing_context": context}
        loader = DataLoader([0, 1], num_workers=2, **options)
        list(loader)
        wanted.set()
        batches = iter(loader)
        batches._timeout = 0.5  # given to the loader, it would have to allow for the workers' start
        try:
            list(batches)
        except RuntimeError as error:
            return str(error)
        finally:
            wanted.clear()

    said = times_out()
    assert said.startswith("DataLoader timed out after 0.5 seconds\n")
    assert leading_lines(said) == [("Worker 1:", "décodes"), ("Worker 0:", "idle")]
    (said,) = spawnsafe.run(times_out, warm=True)
    assert leading_lines(said) == [("Rank 0's worker 1:", "décodes"), ("Rank 0's worker 0:", "idle")]


@pytest.mark.slow
def test_a_request_cuts_no_call_short_and_ctrl_c_still_does():
    def work(rank, pipe):
        pipe.send(None)
        pipe.send(ctypes.CDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(8), 8))
        try:
            threading.Event().wait()
        except KeyboardInterrupt:
            pipe.send("interrupted")

    here, there = multiprocessing.Pipe()
    launch = spawnsafe.spawn(work, (there,), join=False, warm=True)
    here.recv()
    assert leading_lines(ask_for_stacks(launch.pids()[0]).stdout) == [("Rank 0:", "work")]
    os.write(here.fileno(), b"abc")
    assert here.recv() == 3
    time.sleep(TIME_TO_BLOCK)
    os.kill(launch.pids()[0], signal.SIGINT)
    assert here.poll(30) and here.recv() == "interrupted" and launch.join()


@pytest.mark.quick
def test_another_process_gets_an_error_and_no_signal(programs):
    source = "from signal import *; pthread_sigmask(SIG_BLOCK, valid_signals()); input('\\n'); print(sigpending())"
    with programs.start("-uc", source, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        other.stdout.readline()
        answer = ask_for_stacks(other.pid)
        assert other.communicate("\n")[0] == "set()\n"
    assert answer.returncode == 1 and "is not a spawnsafe job" in answer.stderr
    assert not psutil.pid_exists(other.pid) and "there is no process" in ask_for_stacks(other.pid).stderr


def test_only_the_last_dump_counts(tmp_path):
    def earlier(file):
        faulthandler.dump_traceback(file)

    with open(tmp_path / "dumps", "wb") as file:
        earlier(file)
        faulthandler.dump_traceback(file)
    text = stacks.grouped([("process 7", stacks.last_dump((tmp_path / "dumps").read_bytes()))])
    assert text.startswith("Process 7:") and "in test_only_the_last" in text and "in earlier" not in text
