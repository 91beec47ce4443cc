"""Launches in hard circumstances: a lost sibling or watchdog, a full disk, a sandbox, output that outlives them."""

import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from harness import REPOSITORY, wait_until
from torch.multiprocessing import ProcessExitedException

import spawnsafe
from spawnsafe._child import rank as ranks
from spawnsafe._platform import system

pytestmark = pytest.mark.linux


@pytest.mark.slow
def test_an_unjoined_rank_starts_although_its_sibling_was_ended_while_loading(tmp_path):
    def hold_up_rank_1():
        time.sleep(600 * ranks.current.index)

    class Slow:
        def __reduce__(self):
            return hold_up_rank_1, ()

    context = spawnsafe.spawn(lambda rank, _: (tmp_path / "entered").touch(), (Slow(),), 2, join=False, warm=True)
    context.processes[1].kill()
    wait_until((tmp_path / "entered").exists)
    with pytest.raises(ProcessExitedException, match="SIGKILL"):
        while not context.join():
            pass


SLEEPS = """
    import os, sys, time, spawnsafe

    def work(rank):
        os.mkdir(f"rank-{os.getpid()}")
        time.sleep(600)

    if __name__ == "__main__":
        assert sys.argv[1] in spawnsafe.__file__
        spawnsafe.spawn(work)
"""


@pytest.mark.parametrize("how", ["from a zip", "watchdog killed"])
def test_ranks_do_not_outlive_a_killed_parent(programs, temporary_folder, how):
    place = str(REPOSITORY)
    if how == "from a zip":
        place = shutil.make_archive(str(programs.folder / "library"), "zip", REPOSITORY, "spawnsafe")
    with programs.start(programs.write("main.py", SLEEPS), place, env={"PYTHONPATH": place}) as parent:
        wait_until(lambda: list(programs.folder.glob("rank-*")))
        (watchdog,) = (process for process in programs.alive() if "import watchdog" in " ".join(process.cmdline()))
        if how == "watchdog killed":
            watchdog.kill()
        parent.kill()
    wait_until(lambda: not programs.alive())
    assert bool(list(temporary_folder.glob("spawnsafe*"))) == (how == "watchdog killed")


def test_the_collector_runs_while_a_rank_imports_the_script(programs):
    programs.script("""
        import gc, torch, spawnsafe

        was_on = gc.isenabled()

        def work(rank):
            return was_on and gc.isenabled()

        if __name__ == "__main__":
            assert spawnsafe.run(work) == [True]
    """)


def test_a_full_temporary_folder_does_not_fail_the_launch(programs):
    import drills

    if not drills.can_mount():
        pytest.skip("a small file system needs user namespaces")
    if not hasattr(os, "memfd_create"):
        pytest.skip("this Python has no memfd, so the arguments go through the temporary folder")
    script = """
        import contextlib, tempfile, numpy, spawnsafe

        if __name__ == "__main__":
            with contextlib.suppress(OSError), open(f"{tempfile.gettempdir()}/ballast", "wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(4096))
            assert spawnsafe.run(lambda rank, array: array.sum(), (numpy.ones(1 << 18),)) == [1 << 18]
    """
    (full := programs.folder / "full").mkdir()
    mount = f'mount -t tmpfs -o size=64k tmpfs {full} && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, programs.write("main.py", script)]
    subprocess.run(command, env=programs.environment(TMPDIR=str(full)), check=True, timeout=100)


def test_a_detached_child_can_print_after_the_parent_has_gone(programs):
    programs.script("""
        import subprocess, spawnsafe

        def work(rank):
            later = "until test -e go; do sleep 0.1; done; seq 100000; touch finished"
            subprocess.Popen(["sh", "-ec", later], start_new_session=True)

        if __name__ == "__main__":
            spawnsafe.spawn(work, log_dir="logs")
    """)
    (programs.folder / "go").touch()
    wait_until((programs.folder / "finished").exists)
    wait_until(lambda: (programs.folder / "logs/rank0.log").read_text().endswith("100000\n"))


def test_a_process_whose_main_thread_has_ended_is_still_alive():
    program = "import ctypes, sys, threading as t; t.Thread(target=input).start(); ctypes.CDLL(None).pthread_exit(0)"
    with psutil.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as process:
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)
        assert system.is_alive(process)
        process.kill()
        wait_until(lambda: not system.is_alive(process))


def test_descendants_are_found_where_the_resource_limit_is_refused(programs):
    """gVisor answers this `setrlimit` with an error. The fixture fails the test if a descendant is left."""
    programs.write(
        "site/sitecustomize.py",
        """
        import sys

        def refuse(event, args):
            if event == "resource.setrlimit":
                raise ValueError("invalid resource specified")

        sys.addaudithook(refuse)
        """,
    )
    script = """
        import os, subprocess, time, pytest, spawnsafe

        def work(rank):
            subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)
            if not (child := os.fork()):
                os.fork() or time.sleep(600)
                os._exit(0)
            os.waitpid(child, 0)
            raise ValueError("two orphans")

        if __name__ == "__main__":
            with pytest.raises(Exception, match="two orphans"):
                spawnsafe.spawn(work)
    """
    programs.script(script, env={"PYTHONPATH": str(programs.folder / "site")})
    wait_until(lambda: not programs.alive(), 10)
