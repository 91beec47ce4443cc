"""What `inherit` does beyond the table of programs: tensors, providers, log files, plug-ins and the commands."""

import io
import logging
import multiprocessing
import os
import statistics
import threading
import warnings

import harness
import pytest
import torch

import spawnsafe
from spawnsafe._state import providers

SECRET = "hunter2"
RATE, CONFIG, PRIVATE, SHARED, EVENT, STREAM = 0.1, {"n": 0}, None, None, None, None
LEVELS = []


def inheriting(fn, *args, nprocs=1):
    return spawnsafe.run(fn, args, nprocs, inherit=True, fork="never", warm=not harness.cold)


@pytest.fixture(autouse=True)
def no_providers_of_other_tests(monkeypatch):
    providers.active()
    monkeypatch.setattr(providers, "_providers", dict(providers._providers))


def test_what_monkeypatch_has_set_reaches_the_ranks_until_it_is_undone(monkeypatch):
    def see(rank):
        return RATE, CONFIG["n"], harness.TAG, statistics.mode("1"), threading.Thread.getName(None)

    monkeypatch.setitem(globals(), "RATE", 0.5)
    monkeypatch.setitem(CONFIG, "n", 1)
    monkeypatch.setattr(threading.Thread, "getName", lambda self: "method")
    with monkeypatch.context() as inner:
        inner.setattr("statistics.mode", lambda value: "patched")
        inner.setattr(harness, "TAG", "other")
        assert inheriting(see) == [(0.5, 1, "other", "patched", "method")]
    assert inheriting(see) == [(0.5, 1, harness.TAG, "1", "method")]


def test_only_tensors_that_would_be_shared_anyway_are_shared(monkeypatch):
    def write(rank, argument, config):
        for tensor in (PRIVATE, SHARED, argument):
            tensor[rank] = 1
        EVENT.set()
        return PRIVATE.tolist(), config is CONFIG, argument is CONFIG["argument"]

    monkeypatch.setitem(globals(), "PRIVATE", torch.zeros(2))
    monkeypatch.setitem(globals(), "SHARED", torch.zeros(2).share_memory_())
    monkeypatch.setitem(globals(), "EVENT", multiprocessing.get_context("spawn").Event())
    monkeypatch.setitem(CONFIG, "argument", argument := torch.zeros(2))
    assert inheriting(write, argument, CONFIG, nprocs=2) == [([1, 0], True, True), ([0, 1], True, True)]
    assert PRIVATE.tolist() == [0, 0] and not PRIVATE.is_shared()
    assert SHARED.tolist() == argument.tolist() == [1, 1] and EVENT.is_set()


def test_a_global_that_cannot_travel_is_named_and_an_argument_is_still_refused(monkeypatch):
    monkeypatch.setitem(CONFIG, "n", 2)
    monkeypatch.setitem(CONFIG, "batches", (SECRET for _ in "a"))
    with pytest.warns(spawnsafe.SpawnSafeWarning) as caught:
        assert inheriting(lambda rank: (CONFIG["n"], repr(CONFIG["batches"])[:12])) == [(2, "<placeholder")]
    (warning,) = caught
    assert [(each.kind, each.path) for each in warning.message.report.warnings] == [
        ("not-inherited", "test_inherit.CONFIG['batches']")
    ]
    with pytest.raises(spawnsafe.PreflightError, match=r"args\[0\]\['batches'\]"):
        inheriting(print, CONFIG)


def test_no_rank_runs_without_the_state_that_was_registered(capfd):
    def fail(*_):
        raise KeyError(SECRET)

    spawnsafe.register_state("level", os.getpid, lambda pid: LEVELS.append(pid))
    assert inheriting(lambda rank: LEVELS) == [[os.getpid()]]
    spawnsafe.register_state("restored", lambda: 1, fail)
    with pytest.raises(spawnsafe.PreflightError):
        inheriting(print)
    assert "'restored' has raised KeyError" in (printed := capfd.readouterr().err) and SECRET not in printed
    spawnsafe.register_state("captured", fail, print)
    spawnsafe.register_state("sent", lambda: (n for n in ()), print)
    with pytest.raises(spawnsafe.PreflightError) as refused:
        inheriting(print)
    assert {each.path for each in refused.value.report.culprits} == {"captured", "sent"}
    assert SECRET not in str(refused.value)
    with pytest.raises(TypeError, match="a name and two functions"):
        spawnsafe.register_state("level", 1, print)


def test_the_state_enters_no_checkpoint_and_no_result(monkeypatch):
    def save(rank):
        spawnsafe.save({"schedule": lambda step: step}, file := io.BytesIO())
        return file.getvalue(), CONFIG["token"] == SECRET

    monkeypatch.setitem(CONFIG, "token", SECRET)
    ((saved, arrived),) = inheriting(save)
    assert arrived and SECRET.encode() not in saved


def test_a_stream_handler_on_a_file_appends_to_it(tmp_path):
    log = logging.getLogger("streamed")
    with open(tmp_path / "log", "w") as file, warnings.catch_warnings():
        warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
        log.addHandler(handler := logging.StreamHandler(file))
        try:
            log.warning("before")
            inheriting(lambda rank: log.warning("rank"))
            log.warning("after")
        finally:
            log.removeHandler(handler)
    assert (tmp_path / "log").read_text().split() == ["before", "rank", "after"]


def test_what_the_import_makes_is_not_made_twice(programs):
    programs.write(
        "lib/site-packages/chatty.py",
        """
        import logging, sys
        log = logging.getLogger("chatty")
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel("ERROR")
        log.propagate = False
        """,
    )
    outcome = programs.script(
        """
        import logging, spawnsafe

        logging.basicConfig(filename="top.log", filemode="w", level="INFO", format="%(message)s")

        def work(rank):
            import chatty
            logging.info("rank")
            chatty.log.info("library")

        if __name__ == "__main__":
            import chatty
            chatty.log.setLevel("INFO")
            logging.root.addHandler(logging.FileHandler("main.log", "w"))
            logging.info("before")
            spawnsafe.spawn(work, inherit=True)
            logging.info("after")
        """,
        env={"PYTHONPATH": on_path(programs)},
    )
    for name in ("top.log", "main.log"):
        assert (programs.folder / name).read_text().split() == ["before", "rank", "after"]
    assert outcome.out.split() == ["library"]


def on_path(programs):
    return os.pathsep.join(filter(None, [str(programs.folder / "lib/site-packages"), os.environ.get("PYTHONPATH")]))


def test_an_installed_package_is_inherited_through_its_plug_in_or_by_name(programs):
    site = "lib/site-packages"
    for name in ("gauge", "dial", "broken", "untouched"):
        programs.write(f"{site}/{name}.py", "LEVEL = 0")
    programs.write(f"{site}/gauge_support-1.0.dist-info/METADATA", "Name: gauge-support\nVersion: 1.0\n")
    programs.write(
        f"{site}/gauge_support-1.0.dist-info/entry_points.txt",
        "[spawnsafe.plugins]\ngauge = gauge_support:setup\nbroken = gauge_support:missing\nunused = unused:setup\n",
    )
    programs.write(
        f"{site}/gauge_support.py",
        """
        import gauge, spawnsafe

        def setup():
            spawnsafe.register_state("gauge level", lambda: gauge.LEVEL, lambda level: setattr(gauge, "LEVEL", level))
        """,
    )
    programs.write(
        "main.py",
        """
        import multiprocessing, broken, dial, gauge, untouched

        def show():
            print(gauge.LEVEL, dial.LEVEL, untouched.LEVEL)

        if __name__ == "__main__":
            for module in (gauge, dial, untouched):  # what the script assigns by name is always sent
                vars(module)["LEVEL"] = 5
            process = multiprocessing.get_context("spawn").Process(target=show)
            process.start()
            process.join()
        """,
    )
    env = {"PYTHONPATH": on_path(programs)}
    outcome = programs.python("-m", "spawnsafe", "run", "--inherit=dial", "main.py", env=env).succeeded()
    assert outcome.out == "5 5 0\n"
    assert "gauge_support:missing" in outcome.err and "unused" not in outcome.err
    assert programs.python("-m", "spawnsafe", "run", "--inherit", "main.py", env=env).out == "5 0 0\n"
    assert programs.python("-m", "spawnsafe", "run", "main.py", env=env).out == "0 0 0\n"


def test_workers_continue_the_random_streams_that_forked_ones_do(programs):
    programs.script(
        """
        import multiprocessing, random, numpy

        GENERATOR, NAME = numpy.random.default_rng(), None

        def draw(queue):
            queue.put((NAME, random.random(), numpy.random.rand(), GENERATOR.random()))

        if __name__ == "__main__":
            NAME = "set"
            random.seed(0), numpy.random.seed(0)
            context = multiprocessing.get_context("spawn")
            queue = context.SimpleQueue()
            for _ in range(2):
                context.Process(target=draw, args=(queue,)).start()
            names, renewed, *streams = zip(queue.get(), queue.get())
            assert names == ("set", "set") and renewed[0] != renewed[1]
            assert streams == [(numpy.random.rand(),) * 2, (GENERATOR.random(),) * 2]
        """,
        env={"SPAWNSAFE": "1", "SPAWNSAFE_INHERIT": "1"},
    )


def test_a_queue_survives_a_load_that_starts_again(programs):
    programs.write("flags.py", "QUEUE = None")
    programs.write("early.py", "import flags\nassert flags.READY['yes']\nVALUES = []")
    programs.write("ready.py", "import flags\nflags.READY = {}")
    programs.script(
        """
        import multiprocessing, flags, ready

        def work(queue):
            import early
            queue.put(early.VALUES)

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            flags.QUEUE, flags.READY["yes"] = context.SimpleQueue(), context.Event()
            import early
            early.VALUES.append(1)
            child = context.Process(target=work, args=(flags.QUEUE,))
            child.start(), child.join()
            assert child.exitcode == 0 and flags.QUEUE.get() == [1]
        """,
        env={"SPAWNSAFE": "1", "SPAWNSAFE_INHERIT": "1"},
    )


def test_a_module_of_the_project_may_have_a_supported_librarys_name(programs):
    programs.write("gin.py", "RATE = 1")
    programs.script(
        """
        import multiprocessing, gin

        if __name__ == "__main__":
            gin.RATE = 2
            child = multiprocessing.get_context("spawn").Process(target=lambda: exit(gin.RATE))
            child.start(), child.join()
            assert child.exitcode == 2
        """,
        env={"SPAWNSAFE": "1", "SPAWNSAFE_INHERIT": "1", "PYTHONWARNINGS": "error"},
    )


def test_check_leaves_a_log_file_as_it_is(tmp_path):
    fcntl, logger = pytest.importorskip("fcntl"), logging.getLogger("checked")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "job.log", "w"))
    try:
        assert spawnsafe.check(print, inherit=True, load=False)
        assert not fcntl.fcntl(handler.stream, fcntl.F_GETFL) & os.O_APPEND
    finally:
        logger.removeHandler(handler)
        handler.close()


def test_only_globals_that_code_loads_travel_and_an_edited_file_is_refused(programs):
    programs.script(
        """
        import pathlib, numpy, pytest, spawnsafe

        class Job:
            model = None

            def __call__(self, rank):
                return self.model

        if __name__ == "__main__":
            model, other = numpy.zeros(1 << 20), numpy.zeros(1 << 20)
            assert spawnsafe.check(Job(), inherit=True, load=False).copied_bytes < 1 << 20

            pathlib.Path("augment.py").write_text("def shift(rank):\\n    return 1")
            import augment

            pathlib.Path("augment.py").write_text("def shift(rank):\\n    return 1000")
            with pytest.raises(spawnsafe.PreflightError, match="augment.py"):
                spawnsafe.run(augment.shift, inherit=True, fork="never")
        """,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("class Crop(dict): pass", "class Crop(list): pass"),
        ("@functools.cache\n    def Crop(): return 1", "@functools.cache\n    def Crop(): return 2"),
    ],
    ids=["class", "decorated function"],
)
def test_another_definition_that_cannot_be_filled_is_an_error(programs, first, second):
    source = f"""
import functools, sys, spawnsafe
from torch.utils.data import DataLoader

if "--other" in sys.argv:
    {first}
else:
    {second}

if __name__ == "__main__":
    sys.argv.append("--other")
    context = spawnsafe.get_context()
    print(list(DataLoader([0], num_workers=1, collate_fn=lambda _: Crop(), multiprocessing_context=context)))
"""
    programs.write("main.py", source)
    outcome = programs.python("main.py")
    assert outcome.code and not outcome.out
    assert "does not define __main__.Crop as the parent's did" in outcome.err
