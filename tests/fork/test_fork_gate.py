"""Fork happens only with evidence, and a refusal names each reason."""

import contextlib
import ctypes
import importlib.util
import io
import json
import multiprocessing
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import types
import weakref

import fork_states
import numpy
import pytest
import torch
from harness import REPOSITORY
from openmp import CAN_PAUSE, needs_pause

import spawnsafe
from spawnsafe._fork import process
from spawnsafe._platform import linux

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fork is a fallback only on Linux")
# Two threads, so that there is an OpenMP pool even on one core.
WITH_A_POOL = {"OMP_NUM_THREADS": "2"}
HAS_DRIVER = os.path.exists("/dev/nvidiactl")

# The kinds of blocker for each state that is refused, and words that the refusal must have. The other states fork.
REFUSED = {
    "launch_from_another_thread": ("running-thread", "'MainThread'"),
    "after_jit_fork": ("native-thread", "native thread '"),
    "idle_executor": ("running-thread", "'idle_0'"),
    "gloo_initialised": ("process-group", "destroy_process_group"),
    "tpu_initialised": ("accelerator", "torch.tpu"),
    "thread_holds_a_lock": ("inherited-lock running-thread", "'holder'"),
    "thread_is_printing": ("running-thread", "'printer'"),
    "persistent_workers": ("child-process", "process 'ForkProcess-1'"),
    "another_openmp": ("openmp", "libomp.so"),
}
NEEDS = {"lightning_imported": "lightning", "progress_bar": "tqdm"}


@pytest.mark.skipif(CAN_PAUSE, reason="for the OpenMP runtime that older torch wheels bring")
def test_an_old_openmp_runtime_is_refused_but_draws_no_idle_warning(programs):
    programs.script(
        """
        import warnings, torch, spawnsafe

        report = spawnsafe.check(print, ((n for n in ()),))
        assert [blocker.kind for blocker in report.fork_blockers] == ["openmp"]
        warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
        spawnsafe.start_processes(print, start_method="fork")
        torch.ones(4_000_000).mul_(2)
        try:
            spawnsafe.start_processes(print, start_method="fork")
        except spawnsafe.SpawnSafeWarning as warning:
            assert "OpenMP" in str(warning)
        else:
            raise AssertionError("no warning of the pool")
        """,
        env=WITH_A_POOL,
    )


@needs_pause
@pytest.mark.parametrize("state", fork_states.STATES)
def test_parent_state_runs_correctly_or_refuses(programs, state):
    if state in NEEDS and importlib.util.find_spec(NEEDS[state]) is None:
        pytest.skip(f"needs {NEEDS[state]}")
    if state == "after_compile" and not shutil.which("g++"):
        pytest.skip("needs a compiler")
    if state in ("small_work", "big_backward", "after_compile") and HAS_DRIVER:
        pytest.skip("this starts the CUDA driver, which test_cuda.py covers")
    env = {**WITH_A_POOL, "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # with more, the compiler leaves a pool of threads
    outcome = programs.python(REPOSITORY / "scripts/fork_states.py", state, env=env).succeeded()
    (way,) = json.loads(outcome.out.splitlines()[-1])  # torch 2.9's gloo prints too
    refusal = ("native-thread", "set_num_threads") if "torch has made a pool" in outcome.err else REFUSED.get(state)
    if refusal is None:
        assert way == "fork" and outcome.err.count("has computed") == 2, outcome.err
    else:
        kinds, words = refusal
        assert way == kinds and words in outcome.err and "has computed" not in outcome.err, outcome.err


@needs_pause
def test_check_does_not_take_another_thread_for_one_of_an_ended_blas_pool(programs):
    programs.script(
        """
        import ctypes, os, numpy, torch, spawnsafe

        if os.fork() == 0:
            os._exit(0)
        os.wait()
        libc = ctypes.CDLL(None)
        assert libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None) == 0
        (blocker,) = spawnsafe.check(print, ((n for n in ()),), load=False).fork_blockers
        assert (blocker.kind, blocker.count) == ("native-thread", 1)
        """,
        env=WITH_A_POOL,
    )


@needs_pause
def test_check_never_forks(programs):
    programs.script(
        """
        import ctypes, numpy, torch, spawnsafe

        forks = []
        note_fork = ctypes.CFUNCTYPE(None)(lambda: forks.append(1))
        assert ctypes.CDLL(None)["__register_atfork"](note_fork, None, None, None) == 0
        numpy.ones((500, 500)) @ numpy.ones((500, 500))
        assert spawnsafe.check(print, ((n for n in ()),), load=False).way == "fork"
        torch.set_num_threads(4)
        spawnsafe.check(print, ((n for n in ()),), load=False)
        assert not forks
        spawnsafe.start_processes(print, start_method="fork")
        assert forks
        """,
        env=WITH_A_POOL,
    )


@needs_pause
def test_a_jupyter_kernel_can_fork(programs):
    pytest.importorskip("ipykernel")
    outcome = programs.script(
        """
        import sys
        from jupyter_client.manager import start_new_kernel

        CELLS = [
            "import sys; sys.path.append(%r); import fork_states, socket, spawnsafe, sqlite3" % sys.argv[1],
            "print(fork_states.outcomes('big_operation', int(%r)))" % sys.argv[2],
            # This native object could hide a descriptor, but all that are open are the kernel's own.
            "db = sqlite3.connect(':memory:'); print('opaque:', fork_states.launch(bool, db))",
            "spawnsafe.spawn(lambda rank, db: print('for the log'), (db,), log_dir='logs')",
            "server = socket.create_server('server', family=socket.AF_UNIX)",
            "client = socket.socket(socket.AF_UNIX); client.connect('server')",
            "print('connected:', fork_states.launch(bool, db))",
        ]
        manager, client = start_new_kernel()
        try:
            for cell in CELLS:
                assert client.execute_interactive(cell, timeout=120)["content"]["status"] == "ok", cell
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        """,
        REPOSITORY / "scripts",
        repeat := int(os.environ.get("KERNEL_FORKS", "1")),
        env=WITH_A_POOL,
    )
    assert f"{{'fork': {repeat}}}" in outcome.out, outcome.err
    assert "rank 0 has computed" in outcome.err and "rank 1 has computed" in outcome.err  # it reached the cell
    assert "opaque: fork" in outcome.out and "connected: opaque-object" in outcome.out
    assert (programs.folder / "logs/rank0.log").read_text() == "for the log\n"


# The tests below ask about arguments. Whatever else this process has done adds blockers of other kinds.


def holding(value):
    yield value


def argument_blockers(*arguments):
    report = spawnsafe.check(lambda rank, *_: None, (holding(0), *arguments), load=False)
    found = [blocker for blocker in report.fork_blockers if blocker.kind.startswith(("inherited-", "opaque-"))]
    assert report.way == ("refused" if report.fork_blockers else "fork")
    assert report.culprits[0].kind == "generator"
    return found


def held_lock(stack, folder):
    stack.enter_context(lock := threading.Lock())
    return lock


def held_rlock(stack, folder):
    stack.enter_context(lock := threading.RLock())
    return lock


def live_process(stack, folder):
    return stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))


HAZARDS = {
    "written file": (lambda stack, folder: stack.enter_context(open(folder / "f", "w")), "inherited-file"),
    "read file": (lambda stack, folder: stack.enter_context(open(__file__)), "inherited-file"),
    "socket": (lambda stack, folder: stack.enter_context(socket.socket()), "inherited-connection"),
    "lock": (held_lock, "inherited-lock"),
    "rlock": (held_rlock, "inherited-lock"),
    "thread": (lambda stack, folder: threading.Thread(), "inherited-task"),
    "process": (live_process, "inherited-task"),
    "directory": (lambda stack, folder: stack.enter_context(os.scandir(folder)), "opaque-object"),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard_in_a_paused_frame(name, tmp_path):
    make, kind = HAZARDS[name]
    with contextlib.ExitStack() as stack:
        (blocker,) = argument_blockers(holding(make(stack, tmp_path)))
    assert blocker.kind == kind
    assert blocker.path.startswith("args[1]") and "<local value>" in blocker.path
    assert blocker.fix


class DropsItsHandle:
    def __init__(self, handle):
        self.handle = handle

    def __getstate__(self):
        return {}


class Slotted:
    __slots__ = ("handle",)

    def __init__(self, handle):
        self.handle = handle


HIDING_PLACES = {
    "getstate": DropsItsHandle,
    "slot": Slotted,
    "closure": lambda handle: lambda: handle,
    "default": lambda handle: lambda given=handle: None,
    "bound method": lambda handle: handle.write,
    "key": lambda handle: {handle: 1},
    "object array": lambda handle: numpy.array([None, DropsItsHandle(handle)]),
    "weak reference": weakref.ref,
    "class attribute": lambda handle: type("Local", (), {"handle": handle})(),
    "named global": lambda handle: types.FunctionType((lambda: HANDLE).__code__, {"HANDLE": handle}),  # noqa: F821
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_file_is_found_wherever_it_is(place, tmp_path):
    with open(tmp_path / "f", "w") as file:
        assert [blocker.kind for blocker in argument_blockers(HIDING_PLACES[place](file))] == ["inherited-file"]


@needs_pause
def test_an_opaque_object_is_refused_with_the_descriptor_it_may_hold(programs):
    outcome = programs.script("""
        import sqlite3, spawnsafe

        def way(database):
            return spawnsafe.check(lambda rank, database: None, (database,), load=False)

        assert way(sqlite3.connect(":memory:")).way == "fork"
        print(way(sqlite3.connect("rows.db")))
    """)
    assert "args[0] (sqlite3.Connection)" in outcome.out
    assert "descriptor " in outcome.out and "rows.db" in outcome.out


def test_harmless_arguments(tmp_path):
    class Picture:  # as PIL's images, it has the array interface and no dtype
        __array_interface__ = {}

    with open(tmp_path / "f", "w") as closed:
        pass
    context = multiprocessing.get_context("spawn")
    harmless = [closed, io.StringIO(), sys.stdout, threading.Lock(), threading.Event(), torch.nn.Linear(2, 2)]
    harmless += [context.Queue(), context.Lock(), context.Value("i"), context.Pipe(), sqlite3, Picture()]
    assert argument_blockers(holding([*harmless, ctypes.pointer(ctypes.c_int())])) == []


def test_asking_does_not_spill_a_file_that_is_in_memory():
    with tempfile.SpooledTemporaryFile(1000) as spooled:
        assert argument_blockers(holding(spooled)) == []
        assert spooled.name is None
        spooled.rollover()
        assert [blocker.kind for blocker in argument_blockers(holding(spooled))] == ["inherited-file"]


def test_a_refusal_gives_the_culprits_and_every_reason(tmp_path):
    entered = tmp_path / "entered"
    with (
        fork_states.running(lambda: threading.Event().wait(0.01), "uploader"),
        socket.socket() as link,
        pytest.raises(spawnsafe.PreflightError) as caught,
    ):
        spawnsafe.spawn(lambda rank, _: entered.touch(), ({"batches": holding(link)},))
    for part in ("args[0]['batches'] (generator)", "thread 'uploader'", "<local value> (socket.socket)", "Fix:"):
        assert part in str(caught.value)
    assert not entered.exists()


def test_fork_never(monkeypatch):
    with pytest.raises(spawnsafe.PreflightError, match='fork="never"') as caught:
        spawnsafe.spawn(lambda rank, _: None, (holding(0),), fork="never")
    assert [blocker.kind for blocker in caught.value.report.fork_blockers] == ["fork-off"]
    monkeypatch.setenv("SPAWNSAFE_FORK", "never")
    report = spawnsafe.check(lambda rank, _: None, (holding(0),))
    assert (report.way, report.fork_blockers[0].kind) == ("refused", "fork-off")


def test_too_little_memory_for_the_ranks():
    assert process.memory_blockers(1) == []
    (blocker,) = process.memory_blockers(10_000_000)
    assert blocker.kind == "memory" and "is free" in blocker.reason


@pytest.mark.parametrize(
    ("membership", "job", "limit", "usage"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nshmem 100\nfile 5000"),
        ("5:cpu:/\n4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100"),
        ("0::/", "", "memory.max", "anon 400\nshmem 0"),
    ],
    ids=["scheduler", "cgroup v1", "container"],
)
def test_the_memory_limit_of_a_control_group_counts(tmp_path, membership, job, limit, usage):
    (tmp_path / "membership").write_text(membership)
    assert linux.cgroup_free_memory(tmp_path / "membership", tmp_path) == sys.maxsize
    for group, value in ((tmp_path / job / "step", "max"), (tmp_path / job, "1000")):
        group.mkdir(parents=True, exist_ok=True)
        (group / limit).write_text(value)
        (group / "memory.stat").write_text(usage)
    assert linux.cgroup_free_memory(tmp_path / "membership", tmp_path) == 600


def test_a_culprit_that_also_rules_out_fork_has_one_path(tmp_path):
    with open(tmp_path / "log", "w") as log:
        report = spawnsafe.check(lambda rank: log, load=False)
    (culprit,) = report.culprits
    assert [blocker.path for blocker in report.fork_blockers if blocker.kind == "inherited-file"] == [culprit.path]
