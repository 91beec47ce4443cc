"""Launches and workers on Linux, in interpreters that call themselves macOS and lack what macOS lacks."""

import pytest
from harness import wait_until

pytestmark = pytest.mark.linux

AS_MACOS = """
    import ctypes, os, resource, signal, sys, sysconfig, traceback
    import psutil  # these have a back end for each system, and here they need Linux's
    import urllib.request, uuid
    sysconfig.get_config_vars()
    sys.platform = "darwin"

    for module, names in {
        os: "memfd_create pidfd_open eventfd sched_getaffinity sched_setaffinity O_PATH",
        resource: "prlimit",
        signal: "pidfd_send_signal SIGRTMIN",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)

    def is_ours():
        callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None))
        others = (name for name in callers if name not in sys.stdlib_module_names and name != __name__)
        return next(others, None) == "spawnsafe"

    def is_hidden(path):
        return str(path).startswith(("/proc", "/sys/", "/dev/shm")) and is_ours()

    def refuse(event, args):
        if event in ("open", "os.listdir", "os.scandir") and is_hidden(args[0]):
            raise FileNotFoundError(args[0])
        if event == "os.fork" or (event == "ctypes.dlsym" and args[1] in ("prctl", "fork")):
            raise AssertionError(f"{event} {args}")

    sys.addaudithook(refuse)
    os.path.isdir = lambda path, isdir=os.path.isdir: not is_hidden(path) and isdir(path)
"""


@pytest.fixture
def macos(programs):
    programs.write("site/sitecustomize.py", AS_MACOS)
    return {"PYTHONPATH": str(programs.folder / "site")}


def test_launches_and_workers(programs, macos):
    script = """
        import os, subprocess, numpy, pytest, torch, spawnsafe
        from spawnsafe._platform import system

        def work(rank, seen, array):
            seen.add_(array.sum())
            subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)  # an orphan, to be found and stopped
            raise ZeroDivisionError

        if __name__ == "__main__":
            assert torch.multiprocessing.get_all_sharing_strategies() == {"file_system"}
            assert system.SHARED_MEMORY_FOLDER is None and not hasattr(os, "memfd_create")
            seen = torch.zeros(1)
            with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="ZeroDivisionError"):
                spawnsafe.spawn(work, (seen, numpy.ones(1 << 17)), warm=True, inherit=True)
            assert seen.item() == 1 << 17

            with pytest.raises(spawnsafe.PreflightError, match="generator"):
                spawnsafe.spawn(print, ((n for n in ()),))

            options = {"multiprocessing_context": spawnsafe.get_context(), "collate_fn": lambda b: torch.tensor(b) * 2}
            loader = torch.utils.data.DataLoader([1, 2], num_workers=1, **options)
            assert [[batch.item() for batch in loader] for _ in range(2)] == [[2, 4]] * 2
    """
    programs.script(script, env=macos)


def test_the_watchdog_alone_stops_the_ranks_of_a_killed_parent(programs, macos):
    script = "import os, time, spawnsafe; spawnsafe.spawn(lambda rank: (os.mkdir('running'), time.sleep(600)))"
    with programs.start(programs.write("main.py", script), env=macos) as parent:
        wait_until(lambda: (programs.folder / "running").exists() or parent.poll() is not None)
        assert parent.poll() is None
        parent.kill()
    wait_until(lambda: not programs.alive())
