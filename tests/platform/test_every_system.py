"""What the platform layer must do on each system. These tests run on Linux, on macOS and on Windows."""

import ast
import faulthandler
import multiprocessing
import os
import socket
import ssl
import subprocess
import sys
import time

import numpy
import psutil
import pytest
import torch
from harness import REPOSITORY, wait_until
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import spawnsafe
from spawnsafe._platform import system

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.fixture(autouse=True)
def leaves_no_file(monkeypatch, temporary_folder):
    monkeypatch.setenv("SPAWNSAFE_WARM", "1")
    yield
    left = list(temporary_folder.glob("spawnsafe*"))
    # The project's sources are kept in one open file for later launches. On Windows it has a name until it is closed.
    assert not left or (sys.platform == "win32" and len(left) == 1 and left[0].is_file())


def public_names(file):
    names = set()
    for node in ast.parse((REPOSITORY / "spawnsafe/_platform" / file).read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            names.update(getattr(member, "name", "_") for member in node.body)
        if isinstance(node, ast.Assign | ast.AnnAssign):
            names.update(n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return {name for name in names if not name.startswith("_")}


def test_both_implementations_have_the_same_names():
    assert "LaunchTag" in public_names("posix.py") == public_names("windows.py")


def test_tensors_are_shared_arrays_are_private_and_primitives_reach_each_rank():
    context = multiprocessing.get_context("spawn")
    seen, array, outbox, lock = torch.zeros(2), numpy.ones(1 << 18), context.Queue(), context.Lock()
    receiving, sending = context.Pipe(duplex=False)

    def work(rank):
        seen[rank] = array[0] = rank + 1
        with lock:
            sending.send(rank)
        outbox.put(rank)
        return array.sum(), torch.full((2,), rank)

    results = spawnsafe.run(work, nprocs=2)
    assert [(total, tensor.tolist()) for total, tensor in results] == [(1 << 18, [0, 0]), ((1 << 18) + 1, [1, 1])]
    assert seen.tolist() == [1, 2] and array[0] == 1
    assert {outbox.get(timeout=60), outbox.get(timeout=60)} == {receiving.recv(), receiving.recv()} == {0, 1}


def test_a_tls_socket_is_refused_by_its_path():
    uplink = ssl.create_default_context().wrap_socket(socket.socket(), server_hostname="localhost")
    with uplink, pytest.raises(spawnsafe.PreflightError, match=r"args\[0\]\['uplink'\] \(.*SSLSocket"):
        spawnsafe.spawn(print, ({"uplink": uplink},), fork="never")


def test_a_failure_ends_the_other_ranks_and_an_orphaned_descendant():
    pids = torch.zeros(2, dtype=torch.int64)

    def work(rank):
        if rank == 0:
            start_and_leave = f"import subprocess as s; print(s.Popen({SLEEP!r}, stdout=s.DEVNULL).pid)"
            pids[0] = int(subprocess.check_output([sys.executable, "-c", start_and_leave]))
            pids[1] = os.getpid()
            time.sleep(600)
        wait_until(lambda: pids[1])
        raise KeyError(torch.ones(3))

    with pytest.raises(ProcessRaisedException, match="Process 1 terminated") as caught:
        spawnsafe.spawn(work, nprocs=2)
    assert caught.value.__cause__.args[0].tolist() == [1, 1, 1]
    assert not any(map(system.is_alive, pids.tolist()))


def test_what_a_successful_rank_started_is_left_running():
    (pid,) = spawnsafe.run(lambda rank: subprocess.Popen(SLEEP).pid)
    server = psutil.Process(pid)
    time.sleep(0.2)
    assert system.is_alive(server)
    server.kill()


def test_a_crash_shows_the_stack():
    def decode_image(rank):
        faulthandler._sigsegv()

    with pytest.raises(ProcessExitedException) as caught:
        spawnsafe.spawn(decode_image)
    assert "in decode_image" in "".join(caught.value.__notes__)


def test_timeout_shows_the_stack():
    def waits_for_data(rank):
        time.sleep(600)

    # The limit has to be longer than a rank takes to start. Only a cold start takes the same time twice: on Windows,
    # a warm one depends on whether a spare interpreter is ready.
    began = time.monotonic()
    spawnsafe.spawn(lambda rank: None, warm=False)
    with pytest.raises(TimeoutError, match="in waits_for_data"):
        spawnsafe.spawn(waits_for_data, warm=False, timeout=1 + 2 * (time.monotonic() - began))


def test_an_interrupt_of_the_parent_alone_reaches_the_rank(tmp_path):
    def work(rank):
        try:
            (tmp_path / "running").touch()
            while True:
                time.sleep(0.02)
        except KeyboardInterrupt:
            time.sleep(1.5)  # longer than a rank that does not react is given
            (tmp_path / "saved").touch()

    launch = spawnsafe.spawn(work, join=False)._launch
    wait_until((tmp_path / "running").exists)
    launch.abort(interrupted=True)
    assert (tmp_path / "saved").exists()


def test_a_killed_parent_takes_its_ranks_and_their_descendants_along(programs, temporary_folder):
    script = f"""
        import os, pathlib, subprocess, time, spawnsafe

        def work(rank):
            descendant = subprocess.Popen({SLEEP!r})
            pathlib.Path("draft").write_text(f"{{os.getppid()}} {{os.getpid()}} {{descendant.pid}}")
            os.rename("draft", "pids")
            time.sleep(600)

        if __name__ == "__main__":
            spawnsafe.spawn(work, warm=False)
    """
    with programs.start(programs.write("main.py", script)):
        wait_until((programs.folder / "pids").exists, 150)
        parent, *others = (psutil.Process(int(pid)) for pid in (programs.folder / "pids").read_text().split())
        parent.kill()
    wait_until(lambda: not any(map(system.is_alive, others)))
    wait_until(lambda: not list(temporary_folder.glob("spawnsafe*")))


def test_spaces_and_other_letters_in_paths_with_a_console_that_is_not_utf_8(programs):
    (temporary := programs.folder / "临时 fichiers").mkdir()
    script = """
        import spawnsafe

        with open("résultat.txt", "w", encoding="utf-8") as result:
            name = "数据"
            result.write(spawnsafe.run(lambda rank: name, log_dir="les journaux é")[0])
    """
    path = programs.write("mes données/训练 script.py", script)
    variables = {"TMPDIR": str(temporary), "PYTHONIOENCODING": "cp437", "PYTHONUTF8": "0", "SPAWNSAFE_WARM": "0"}
    programs.python("-m", "spawnsafe", "run", path, env=variables).succeeded()
    assert (programs.folder / "résultat.txt").read_text("utf-8") == "数据"
    assert (programs.folder / "les journaux é/rank0.log").exists() and not list(temporary.glob("spawnsafe*"))

    path.write_text("import spawnsafe; spawnsafe.spawn(print, [{'数据': lambda: 0}])", encoding="utf-8")
    assert "\\u6570\\u636e" in programs.python("-m", "spawnsafe", "check", path, env=variables).succeeded().out


def test_a_warm_launch_prints_no_warning(programs):
    """A start that falls back to cold warns, and so does torch 2.9 when its TF32 settings are first read."""
    script = """
        import hmac, spawnsafe, torch

        if __name__ == "__main__":
            print(spawnsafe.run(lambda rank: torch.get_default_dtype(), warm=True, inherit=True))
    """
    outcome = programs.script(script).succeeded()
    assert "torch.float32" in outcome.out and "Warning" not in outcome.err
