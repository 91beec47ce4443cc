"""Each way of running a program, and what the ranks then know of its main module."""

import ast
import cProfile
import inspect
import json
import re
import sys
import textwrap

import pytest

from spawnsafe._project import main_guard

PROGRAM = """
import pickle, spawnsafe
with open("imports.log", "a") as log:
    log.write("x")
SCALE = 10

class Box:
    def size(self):
        return SCALE

def work(rank, box):
    assert type(box) is Box and type(pickle.loads(pickle.dumps(box))) is Box
    if rank:
        raise ValueError(box.size())  # this line is shown

def launch():
    try:
        spawnsafe.spawn(work, (Box(),), 2, fork="never", warm=True)
    except Exception as error:
        print(error)
"""
GUARDED = PROGRAM + "if __name__ == '__main__':\n    launch()\n"
# Only later releases of Python make the profiled script the real `__main__`.
PROFILER_SETS_MAIN = sys.version_info >= (3, 15) or "sys.modules['__main__']" in inspect.getsource(cProfile.main)
# The program, the arguments of python, standard input, and how often the top level may run.
WAYS = {
    "script": (GUARDED, ["main.py"], "", {3}),
    "no guard": (PROGRAM + "launch()\n", ["main.py"], "", {1}),
    "no guard, conditional": (PROGRAM + "if SCALE > 1:\n    launch()\n", ["main.py"], "", {1}),
    # The first rank whose import reaches the launch ends the attempt, perhaps before the other has got so far.
    "no guard, in doubt": (PROGRAM + "import os\nif os.getpid():\n    launch()\n", ["main.py"], "", {2, 3}),
    "-c": (GUARDED, ["-c", GUARDED], "", {1}),
    "stdin": (GUARDED, ["-"], GUARDED, {1}),
    "-m module": (GUARDED, ["-m", "main"], "", {3}),
    "-m package": (GUARDED, ["-m", "package"], "", {1}),
    "profiler": (GUARDED, ["-m", "cProfile", "-o", "profile", "main.py"], "", {3} if PROFILER_SETS_MAIN else {1}),
    "debugger": (GUARDED, ["-m", "pdb", "-c", "continue", "-c", "quit", "main.py"], "", {3}),
}


@pytest.mark.parametrize("way", WAYS)
def test_ways_to_run_a_program(programs, way):
    source, arguments, stdin, imports = WAYS[way]
    if way == "no guard, in doubt":  # the ranks reach the launch, and must not swallow the error
        source = source.replace(
            "except Exception as", "except __import__('torch').multiprocessing.ProcessRaisedException as"
        )
    programs.write("main.py", source)
    programs.write("package/__main__.py", source)
    output = programs.python(*arguments, stdin=stdin).succeeded().out
    assert "ValueError: 10" in output
    assert way == "stdin" or "# this line is shown" in output
    assert len((programs.folder / "imports.log").read_text()) in imports


@pytest.mark.parametrize(
    ("test", "truth"),
    [
        ("__name__ == '__main__'", False),
        ('"__main__" == __name__', False),
        ("__name__ in ('__main__',)", False),
        ("not __name__ != '__main__'", False),
        ("__name__.startswith('__main')", False),
        ("__name__ == '__main__' and ready()", False),
        ("__name__ != '__main__' or ready()", True),
        ("__name__ in ('__main__', '__mp_main__')", True),
        ("__name__ == '__main__' or ready()", None),
        ("IS_MAIN", None),
    ],
)
def test_spellings_of_the_guard(test, truth):
    assert main_guard.truth_on_import(ast.parse(test, mode="eval").body) is truth


def test_what_is_defined_under_the_guard_is_sent(programs):
    outcome = programs.script("""
        import argparse, functools, os, sqlite3, warnings, spawnsafe

        FLAGS = None
        UNTOUCHED = None
        IMPORTED_BY = os.getpid()

        def configure():
            global FLAGS, UNTOUCHED, settings
            FLAGS, settings = "late", {"rate": 2}

        def logged(function):
            @functools.wraps(function)
            def wrapper():
                return function()
            return wrapper

        class Base:
            def size(self):
                return options.batch

        STEPS = {"scaled": logged(lambda: settings["rate"] * factor)}

        def shadowed():
            return "top"

        def work(rank, thing, guarded):
            assert IMPORTED_BY == os.getppid() and type(thing) is Doubled and isinstance(thing, Base)
            if rank:
                database.close()
            return thing.size(), STEPS["scaled"](), FLAGS, UNTOUCHED, guarded(), xml.dom.minidom.__name__, thing

        if __name__ == "__main__":
            import xml.dom.minidom

            options, factor = argparse.Namespace(batch=8), 3
            database, unread = sqlite3.connect(":memory:"), (x for x in ())
            configure()

            class Doubled(Base):
                def size(self):
                    return 2 * super().size()

            def shadowed():
                return "guarded"

            with warnings.catch_warnings(record=True) as caught:
                (result,) = spawnsafe.run(work, (Doubled(), shadowed), fork="never", warm=True)
            assert result[:-1] == (16, 6, "late", None, "guarded", "xml.dom.minidom") and type(result[-1]) is Doubled
            (warning,) = caught
            assert warning.filename == __file__
            print(warning.message)
    """)
    assert "__main__.database" in outcome.out and "FLAGS" not in outcome.out
    assert "UNTOUCHED" not in outcome.out and "unread" not in outcome.out


def test_what_works_under_torch_means_the_same(programs):
    programs.script("""\
        import dataclasses, spawnsafe
        @dataclasses.dataclass(frozen=True)
        class Config: ...
        class Net: ...
        def work(rank, config, net):
            return max(rank, 1), config == Config(), isinstance(net, Net), hasattr(net, "describe")
        if __name__ == "__main__":
            max, Net.describe = 5, lambda self: 1
            assert spawnsafe.run(work, (Config(), Net()), warm=True) == [(1, True, True, False)]
    """)


def test_what_an_import_binds_indirectly_and_cannot_travel_is_kept(programs):
    programs.write("settings.py", "FEED = (x for x in [1])")
    script = """
        import sqlite3, spawnsafe
        from settings import *

        def connect():
            global database
            database = sqlite3.connect(":memory:")

        connect()

        def work(rank):
            return next(FEED), database.total_changes, late

        if __name__ == "__main__":
            late = 2
            assert spawnsafe.run(work, warm=True) == [(1, 0, 2)]
    """
    programs.script(script)


def test_a_handle_that_is_made_on_first_use_is_made_again_and_one_from_main_is_not(programs):
    programs.script("""
        import sqlite3, pytest, spawnsafe

        LAZY, CHOSEN = None, sqlite3.connect(":memory:")

        def lazy():
            global LAZY
            LAZY = LAZY or sqlite3.connect(":memory:")
            return LAZY

        if __name__ == "__main__":
            lazy()
            CHOSEN = sqlite3.connect("labels.db")
            assert spawnsafe.run(lambda rank: lazy().total_changes, warm=True) == [0]
            with pytest.raises(Exception, match=r"(?s)could not be sent to it.*__main__.CHOSEN"):
                spawnsafe.run(lambda rank: CHOSEN.total_changes, warm=True)
    """)


def test_guards_that_only_running_can_tell(programs):
    programs.write("runner.py", "def main(function):\n    if function.__module__ == '__main__':\n        function()\n")
    programs.script("""
        import os, runner, spawnsafe

        IMPORTED_BY = os.getpid()

        def work(rank):
            assert IMPORTED_BY == os.getpid()

        def guard_inside():
            if __name__ != "__main__":
                return
            spawnsafe.spawn(work, warm=True)

        guard_inside()

        @runner.main
        def decorated():
            spawnsafe.spawn(work, warm=True)

        IS_MAIN = __name__ == "__main__"
        if IS_MAIN:
            late = 5
            spawnsafe.spawn(work, warm=True)
            assert spawnsafe.run(lambda rank: (late, IMPORTED_BY), warm=True) == [(5, os.getpid())]
    """)


def test_module_that_the_script_loads_by_path_is_the_ranks_own(programs):
    programs.write(
        "plugins/plugin.py",
        """
        import sqlite3
        DATABASE = sqlite3.connect(":memory:")
        class Plain: ...
        class Connected:
            def ask(self):
                return DATABASE.execute("select 7").fetchone()[0]
        """,
    )
    programs.script("""
        import importlib.util, sys, spawnsafe

        spec = importlib.util.spec_from_file_location("plugin", "plugins/plugin.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)

        def work(rank, thing):
            return type(thing) is getattr(plugin, type(thing).__name__) and getattr(thing, "ask", int)()

        if __name__ == "__main__":
            things = plugin.Plain(), plugin.Connected()
            results = [spawnsafe.run(work, (thing,), fork="never", warm=True) for thing in things]
            assert results == [[0], [7]] and results[0][0] is not False
    """)


def test_import_error_in_a_rank_arrives_with_its_traceback(programs):
    programs.script("""
        import spawnsafe
        if __name__ != "__main__":
            import a_module_that_is_missing

        if __name__ == "__main__":
            import pytest, torch
            with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="import a_module_that_is_missing"):
                spawnsafe.spawn(print, (bytes(10**7),), 2, warm=True)
    """)


def test_jupyter_kernel(programs):
    pytest.importorskip("nbclient")
    cells = [
        "import torch, spawnsafe\nGAIN = 4",
        "class Net(torch.nn.Module):\n    def forward(self, x):\n        return x * GAIN  # shown",
        textwrap.dedent("""
            def work(rank, net):
                torch.save(net, "net.pt")
                loader = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda items: net(items[0]))
                return list(loader), net
            """),
        "((values, net),) = spawnsafe.run(work, (Net(),), warm=True)\nassert values == [4] and type(net) is Net",
        textwrap.dedent("""
            GAIN = None
            try:
                spawnsafe.spawn(lambda rank: Net()(1), warm=True)
            except torch.multiprocessing.ProcessRaisedException as error:
                message = str(error)
            assert "return x * GAIN  # shown" in message, message
            """),
        "def fails(rank):\n    a = 1\n    b = 0\n    return a / b",
    ]
    programs.write("kernels/own/kernel.json", _kernel_spec())
    program = f"""
        import nbformat, nbclient
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in {cells!r}])
        failing = nbformat.v4.new_code_cell("spawnsafe.run(fails, warm=True)")
        failing.metadata.tags = ["raises-exception"]
        notebook.cells.append(failing)
        nbclient.NotebookClient(notebook, kernel_name="own", timeout=140).execute()
        print(*failing.outputs[-1].traceback)
    """
    shown = programs.script(program, env={"JUPYTER_PATH": str(programs.folder)}).out
    assert len(re.findall(r"line 4, in fails\s+return a / b", shown)) == 1 and "inherit=True" not in shown, shown


def _kernel_spec():
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    return json.dumps({"argv": command, "display_name": "own", "language": "python"})


def test_a_script_that_scales_the_collectors_threshold(programs):
    programs.script("""
        import gc, spawnsafe

        young, middle, old = gc.get_threshold()
        gc.set_threshold(young * 3, middle * 2, old)

        if __name__ == "__main__":
            assert spawnsafe.run(lambda rank: gc.get_threshold()) == [(young * 3, middle * 2, old)]
    """)


def test_guarded_globals_that_no_rank_reads_are_left_alone(programs):
    outcome = programs.script("""
        import contextlib, multiprocessing, os, numpy as np, torch, spawnsafe

        def generator():
            global _generator
            with contextlib.suppress(NameError):
                return _generator
            _generator = np.random.default_rng()
            return _generator

        def token():
            global _token
            if "_token" not in globals():
                _token = os.getpid()
            return _token

        class Job:
            def __init__(self):
                self.sizes = len(counts), feed.fileno()

            def __call__(self, rank, source, draws):
                with contextlib.suppress(EOFError):
                    source.recv()
                assert token() == os.getpid()
                draws[rank] = generator().random()

            def finish(self):
                feed.close()
                return counts.sum() + scores.sum()

            def __del__(self):
                counts.sum()

        if __name__ == "__main__":
            array = np.zeros(2, np.float32)
            scores, counts, draws = torch.from_numpy(array), torch.zeros(2), torch.zeros(2)
            source, feed = multiprocessing.Pipe(duplex=False)
            generator(), token()
            job = Job()
            context = spawnsafe.spawn(job, (source, draws), 2, join=False, warm=True, timeout=100)
            job.finish()
            while not context.join():
                pass
            array += 1
            assert scores.tolist() == [1, 1] and draws[0] != draws[1]
            assert not scores.is_shared() and not counts.is_shared()
    """)
    assert "Warning" not in outcome.err


def test_a_script_that_freezes_the_collector_and_is_edited(programs):
    programs.script("""
        import gc, pathlib, spawnsafe
        COUNT = 0

        def bump():
            global COUNT
            COUNT += 1

        def chosen():
            return "on import"

        gc.freeze()

        if __name__ == "__main__":
            def chosen():
                return "guarded"

            path = pathlib.Path(__file__)
            path.write_text("# a note\\n" * 4 + path.read_text())
            assert spawnsafe.check(print, load=False).main == "imported"
            results = spawnsafe.run(lambda rank, sent: (bump(), COUNT, sent()), (chosen,), warm=True)
            assert results == [(None, 1, "guarded")]
    """)


def test_a_method_that_is_called_by_a_computed_name_finds_guarded_settings(programs):
    programs.script(
        """
        import argparse, multiprocessing

        def notify(callback, event):
            getattr(callback, f"on_{event}")()

        class Callback:
            def on_start(self):
                raise SystemExit(options.code)

        if __name__ == "__main__":
            options = argparse.Namespace(code=7)
            process = multiprocessing.get_context("spawn").Process(target=notify, args=(Callback(), "start"))
            process.start()
            process.join()
            assert process.exitcode == 7
        """,
        env={"SPAWNSAFE": "1"},
    )


def test_both_ends_of_a_pipe_can_be_guarded_globals(programs):
    programs.script("""
        import multiprocessing, spawnsafe

        def work(rank, queue):
            return source.recv() if rank else feed.send("sent")

        if __name__ == "__main__":
            source, feed = multiprocessing.Pipe(duplex=False)
            queue = multiprocessing.get_context("spawn").SimpleQueue()
            assert spawnsafe.run(work, (queue,), 2, timeout=100) == [None, "sent"]
    """)


def test_garbage_is_collected_in_a_module_that_the_load_imports(programs):
    programs.write(
        "churn.py",
        """
        import weakref

        class Node:
            pass

        alive = weakref.WeakSet()
        for _ in range(50_000):
            node = Node()
            node.cycle = node
            alive.add(node)
        LEFT = len(alive)

        def work(rank):
            return LEFT
        """,
    )
    programs.script("""
        import spawnsafe

        if __name__ == "__main__":
            import churn
            assert spawnsafe.run(churn.work)[0] < 25_000
    """)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs `lazy import`")
@pytest.mark.parametrize("guard", ["__name__ == '__main__'", "True"])
def test_lazy_imports_that_the_parent_has_not_used_reach_the_ranks(programs, guard):
    script = f"""
        import sys, spawnsafe
        lazy import not_installed, wave

        def work(rank):
            return mean([1, 2]), colorsys.ONE_SIXTH * 6, wsgiref.headers.__name__, wsgiref.util.__name__

        if {guard}:
            lazy import colorsys, wsgiref.headers, wsgiref.util
            lazy from statistics import mean
            print(spawnsafe.run(work, fork="never", warm=False), "wave" in sys.modules)
    """
    assert programs.script(script).succeeded().out.strip() == "[(1.5, 1.0, 'wsgiref.headers', 'wsgiref.util')] False"
