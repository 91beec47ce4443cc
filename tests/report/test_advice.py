"""Advice works as typed: each fix is applied to the source as it is printed, and then the launch runs."""

import asyncio
import functools
import importlib.util
import logging.handlers
import multiprocessing
import os
import re
import sys
import textwrap
import threading
import types

import pytest
import torch
from harness import in_rank, with_torchs_start

import spawnsafe

pytestmark = pytest.mark.slow

SOURCE = """
import concurrent.futures, ctypes, gzip, io, mmap, multiprocessing, os, pathlib, sqlite3, subprocess, sys
import threading, traceback, weakref
import numpy, spawnsafe, torch

class Endless:
    def __reduce__(self): return id, (Endless(),)
class Nonsense:
    def __reduce__(self): return 1, 2
class Refuses:
    def __reduce__(self): raise NotImplementedError
class FailsToLoad:
    def __reduce__(self): return int, ("x",)
class Target: pass

def held():
    lock = threading.Lock()
    lock.acquire()
    return lock
def pipe():
    reading, writing = os.pipe()
    os.close(writing)
    return open(reading, "rb")
def gone():
    pathlib.Path("gz").write_bytes(gzip.compress(b"x"))
    reader = gzip.open("gz")
    os.remove("gz")
    return reader
def with_function():
    sqlite3.connect("db").execute("create table if not exists labels (name)")
    link = sqlite3.connect("file:db?mode=ro", uri=True)
    link.create_function("f", 1, len)
    return link
def tagged(tag):
    tensor = torch.ones(1)
    tensor.tag = tag
    return tensor
def filled():
    pathlib.Path(name := os.urandom(4).hex()).write_bytes(b"data")
    return name
def finished():
    child = subprocess.Popen([sys.executable, "-S", "-c", ""])
    child.wait()
    return child
def resolved():
    future = concurrent.futures.Future()
    threading.Timer(0.01, future.set_result, [1]).start()
    future.result()
    return future

KEPT = [Target()]
def kept(): return sys.modules[__name__].KEPT[0]

class Job:
    def __init__(self):
        self.part = {made}
"""
SPAWN_LOCK = 'torch.multiprocessing.get_context("spawn").Lock()'
# For each kind: what makes a culprit, and what following each sentence that has no code would put in its place.
CASES = {
    "generator": ("(n for n in range(3))", {}),
    "held-lock": ("held()", {SPAWN_LOCK: SPAWN_LOCK, "while nothing holds it": "threading.Lock()"}),
    "thread": ("threading.Thread()", {}),
    "process": ("finished()", {}),
    "pending-future": ("concurrent.futures.Future()", {"calling its result()": "resolved()"}),
    "written-file": (
        "open('log', 'w')",
        {
            'mode "a"': "open('log', 'a')",
            "a file for each": "spawnsafe.per_process(lambda: open(str(os.getpid()), 'w'))",
        },
    ),
    "written-handle": ("gzip.open('gz', 'w')", {"read-only": "(gzip.open('gz', 'w').close(), gzip.open('gz'))[1]"}),
    "open-file": ("pipe()", {}),
    "file-gone": ("gone()", {}),
    "hidden-state": ("with_function()", {}),
    "connection": ("sqlite3.connect('db')", {}),
    "pointer": ("ctypes.pointer(ctypes.c_int())", {"the data that it points to": "ctypes.c_int()"}),
    "frame": ("sys._getframe()", {"format_stack": "traceback.format_stack(sys._getframe())"}),
    "weak-target": ("weakref.ref(kept())", {"that object too": "weakref.ref(kept()), kept()"}),
    "fork-context": ("multiprocessing.get_context('fork').Queue()", {SPAWN_LOCK: SPAWN_LOCK.replace("Lock", "Queue")}),
    "endless-reduce": ("Endless()", {}),
    "bad-reduce": ("Nonsense()", {}),
    "native-class": ("type('Bound', (), {'nodes': vars(torch._C.Graph)['nodes']})", {}),
    "unpicklable": ("Refuses()", {}),
    "library-object": ("gzip.open(io.BytesIO())", {}),
    "load-failed": ("FailsToLoad()", {}),
}
NEEDS_POSIX = ("file-gone", "fork-context")
COME_WITH_STATE = ("weak-target", "fork-context")


@pytest.fixture
def job_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(source):
        path = tmp_path / f"job{os.urandom(4).hex()}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, path.stem, module)
        return module.Job()

    return load


def refused(*args, launch=in_rank):
    with pytest.raises(spawnsafe.PreflightError) as caught:
        launch(print, *args)
    return caught.value.report


def applied(source, line):
    """Put a printed line where its remark says: a method into the class, an assignment in place of the old one."""
    assert line.endswith("  # in class Job")
    if line.startswith("def "):
        return source + textwrap.indent(line, "    ")
    return re.sub(r"self\.part = .*", lambda _: line, source)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::spawnsafe.SpawnSafeWarning")
@pytest.mark.parametrize("kind", CASES)
def test_printed_fix_makes_the_launch_run(job_from, kind):
    if kind in NEEDS_POSIX and sys.platform == "win32":
        pytest.skip("Windows has no fork, and does not delete an open file")
    made, by_sentence = CASES[kind]
    source = SOURCE.format(made=made)
    launch = with_torchs_start if kind in COME_WITH_STATE else in_rank
    (culprit,) = refused(job_from(source), launch=launch).culprits
    assert (culprit.kind, culprit.path) == (kind, "args[0].part")
    fixed = [applied(source, line) for line in culprit.fix.splitlines() if "  # " in line]
    for words, replacement in by_sentence.items():
        assert words in culprit.fix
        fixed.append(SOURCE.format(made=replacement))
    assert fixed
    for each in fixed:
        assert in_rank(lambda job: type(job).__name__, job_from(each)) == "Job"


# For each kind of warning: what causes it, words of its fix, and what following those puts in its place.
WARNED = {
    "left-out": ("tagged(n for n in ())", "make it there", "tagged(None)"),
}


@pytest.mark.parametrize("kind", WARNED)
def test_fix_for_a_warning_ends_it(job_from, monkeypatch, kind):
    monkeypatch.setenv("SPAWNSAFE_INHERIT", "0")
    made, words, replacement = WARNED[kind]

    def warnings_of(made):
        job = job_from(SOURCE.format(made=made))
        return spawnsafe.check(print, (job,), load=False).warnings

    (warning,) = (each for each in warnings_of(made) if each.kind in WARNED)
    assert (warning.kind, warning.path.removesuffix(".tag")) == (kind, "args[0].part") and words in warning.fix
    assert not [each for each in warnings_of(replacement) if each.kind in WARNED]


@pytest.mark.linux
def test_fixes_for_what_rules_out_fork_let_the_launch_fork(programs):
    programs.script(
        """
        import socket, sqlite3, threading, types, warnings
        import spawnsafe

        def work(rank, job, feed):
            return next(feed)

        if __name__ == "__main__":
            ends, feed = socket.socketpair(), (n for n in [7])
            job = types.SimpleNamespace(log=open("log", "w"), link=ends[0], lock=threading.Lock())
            job.thread, job.labels = threading.Thread(), sqlite3.connect("labels.db")
            job.lock.acquire()
            fixes = {
                "inherited-file": ("close it", job.log.close),
                "inherited-connection": ("close it", lambda: [end.close() for end in ends]),
                "inherited-lock": ("while nothing holds it", job.lock.release),
                "inherited-task": ("keep it out of the arguments", lambda: delattr(job, "thread")),
                "opaque-object": ("closing it", job.labels.close),
            }
            for blocker in spawnsafe.check(work, (job, feed), load=False).fork_blockers:
                words, follow = fixes.pop(blocker.kind)
                assert words in blocker.fix, blocker
                follow()
            assert not fixes, fixes
            assert spawnsafe.run(work, (job, feed)) == [7]
        """
    )


def test_fix_for_a_live_object_makes_the_save_work(job_from, tmp_path):
    source = SOURCE.format(made="open(os.devnull)")
    with pytest.raises(spawnsafe.PreflightError) as caught:
        spawnsafe.save(job_from(source), tmp_path / "job.pt")
    (culprit,) = caught.value.report.culprits
    own, left_out = (line for line in culprit.fix.splitlines() if "  # " in line)
    for line, expected in ((own, os.devnull), (left_out, None)):
        spawnsafe.save(job_from(applied(source, line)), tmp_path / "job.pt")
        part = torch.load(tmp_path / "job.pt", weights_only=False).part
        assert (culprit.kind, getattr(part, "name", None)) == ("live-only", expected)


def test_source_that_may_hold_a_secret_is_not_quoted(job_from):
    report = refused(job_from(SOURCE.format(made="sqlite3.connect('file:db?key=hunter2', uri=True)")))
    assert "hunter2" not in str(report) and "spawnsafe.per_process" in str(report)


INHERITED = """
import os, sqlite3

class Base:
    def __init__(self, root="."):
        self.typed: object = sqlite3.connect(":memory:")
        self.__private = sqlite3.connect("db")
        self.first = self.second = sqlite3.connect(os.path.join(root, "labels.db"))

    def count(self):
        return [link.execute("select 1").fetchone()[0] for link in (self.typed, self.__private, self.second)]

class Job(Base):
    pass
"""


def test_fixes_for_a_base_class_in_a_file_that_does_not_import_spawnsafe(job_from):
    lines = [line.strip() for line in str(refused(job_from(INHERITED))).splitlines() if "# " in line]
    importing, typed, private, wrapping, leaving_out = lines
    assert "labels.db" not in wrapping and typed.endswith("# in class Base")
    source = INHERITED.splitlines()
    source[0], source[5], source[6] = importing, " " * 8 + typed, " " * 8 + private
    number, before, after = re.fullmatch(
        r"# At job\w+\.py:(\d+), put `(.*?)` before .* and `(.*)` after it.", wrapping
    ).groups()
    targets, _, value = source[int(number) - 1].rpartition(" = ")
    source[int(number) - 1] = f"{targets} = {before}{value}{after}"
    assert in_rank(lambda job: job.count(), job_from("\n".join(source))) == [1, 1, 1]
    assert in_rank(lambda job: job.second, job_from(applied(INHERITED, leaving_out))) is None


def test_no_lambda_is_suggested_that_would_read_a_later_value(job_from):
    made = "None\n        name = 'a'\n        self.link = sqlite3.connect(name)\n        name = 'b'"
    report = refused(job_from(SOURCE.format(made=made)))
    assert "lambda" not in str(report) and "spawnsafe.per_process" in str(report)


@pytest.mark.parametrize("set_up", ["row_factory = sqlite3.Row", "execute('pragma cache_size = 1')"])
def test_no_line_is_suggested_that_would_lose_the_objects_set_up(job_from, set_up):
    report = refused(job_from(SOURCE.format(made=f"sqlite3.connect('db')\n        self.part.{set_up}")))
    assert "lambda" not in str(report) and "creates it and sets it up" in str(report)


def test_each_attribute_gets_its_own_line(job_from):
    text = str(refused(job_from(SOURCE.format(made="Refuses()\n        self.other = Refuses()"))))
    for name in ("part", "other"):
        assert f"self.{name} = spawnsafe.per_process(lambda: Refuses())" in text
    assert text.count("def __getstate__") == 1


def test_library_object_is_one_culprit_and_its_class_is_not_edited():
    class Mine(logging.handlers.MemoryHandler):
        pass

    loop, mine, feed = asyncio.new_event_loop(), Mine(1), (n for n in ())
    mine.buffer.append(n for n in ())
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset([feed], [0]))
    report = spawnsafe.check(print, (types.SimpleNamespace(loop=loop), mine, loader), load=False)
    loop.close()
    assert [culprit.path for culprit in report.culprits] == ["args[0].loop", "args[1]", "args[2].dataset.dataset[0]"]
    assert "# in class" not in str(report)


def test_getstate_is_not_suggested_where_it_would_replace_one():
    class Careful:
        def __getstate__(self):
            return {"thread": threading.Thread()}

    assert "__getstate__" not in str(spawnsafe.check(print, (Careful(),), load=False))


def test_process_arguments_go_by_their_parameters_names():
    def feed():
        return types.SimpleNamespace(feed=(n for n in ()))

    def work(first, *rest, last):
        pass

    context = multiprocessing.get_context("spawn")
    spawnsafe.install()
    try:
        with pytest.raises(spawnsafe.PreflightError) as plain:
            context.Process(target=work, args=(feed(), 0, feed()), kwargs={"last": feed()}).start()
        collate = functools.partial(print, (n for n in ()))
        with pytest.raises(spawnsafe.PreflightError) as loader:
            iter(
                torch.utils.data.DataLoader(
                    [feed()], collate_fn=collate, num_workers=1, multiprocessing_context=context
                )
            )
    finally:
        spawnsafe.uninstall()
    assert [culprit.path for culprit in plain.value.report.culprits] == ["first.feed", "rest[1].feed", "last.feed"]
    assert [culprit.path for culprit in loader.value.report.culprits] == ["dataset[0].feed", "collate_fn.args[0]"]


@pytest.mark.parametrize("made", ["(n for n in range(3))", "map(int, (n for n in range(3)))"])
def test_no_fix_starts_an_iterator_over(job_from, made):
    job = job_from(SOURCE.format(made=made))
    next(job.part)
    (culprit,) = refused(job).culprits
    assert "per_process" not in culprit.fix and "range(3)" not in culprit.fix and "iter(list(it))" in culprit.fix
    job.part = iter(list(job.part))
    assert in_rank(lambda job: list(job.part), job) == [1, 2]
