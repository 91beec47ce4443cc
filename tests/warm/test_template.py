"""A loader's workers are forked from a template, and can't be told from workers that loaded everything themselves."""

import os
import pickle
import textwrap

import pytest
from harness import fail_on_leaks
from torch.utils.data import DataLoader

import spawnsafe

pytestmark = pytest.mark.linux

HEAD = """
import atexit, gc, io, multiprocessing, os, pathlib, random, signal, sqlite3, sys, threading, time
import numpy, psutil, torch, spawnsafe
from torch.utils.data import DataLoader

def note(event):
    with io.FileIO("events", "a") as file:  # a repeated import's writes through `open` are discarded
        file.write(f"{event} {os.getpid()}\\n".encode())

def pids(event):
    return [int(line.split()[1]) for line in open("events") if line.split()[0] == event]

class Items:
    def __init__(self, read, **fields):
        vars(self).update(fields, read=read)

    def __setstate__(self, state):
        note("load")
        vars(self).update(state)
        state.get("on_load", id)(self)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.read(self)

def loader_of(read, **fields):
    context = spawnsafe.get_context()
    return DataLoader(Items(read, **fields), None, num_workers=2, collate_fn=same, multiprocessing_context=context)

def same(item):
    return item

note("import")
"""


def run(programs, source, **options):
    return programs.script(HEAD + textwrap.dedent(source), **options)


def test_a_template_lasts_until_something_changes(programs):
    source = """
        SETTINGS = {"scale": 1}
        atexit.register(note, "exit")

        def read(data):
            data.rows[1] += 1
            script = getattr(sys, "MODULES".lower())[__name__]
            values = data.names[0], data.rows[0], data.rows[1], data.weights[0].item(), data.shared.item()
            return *values, SETTINGS["scale"], getattr(script, "EPOCH".lower()), os.environ.get("PHASE")

        def check(loads):
            global epoch
            epoch += 1
            os.environ["PHASE"] = str(epoch)
            values = data.names[0], data.rows[0], 1, data.weights[0].item(), data.shared.item()
            assert list(loader) == [(*values, SETTINGS["scale"], epoch, str(epoch))] * 2
            assert len(pids("load")) == loads, pids("load")

        if __name__ == "__main__":
            fields = {"names": ["a"], "rows": numpy.zeros(1 << 16), "weights": torch.zeros(1 << 19)}
            loader = loader_of(read, **fields, shared=torch.zeros(1).share_memory_())
            data, epoch = loader.dataset, 0

            check(1), check(1)
            data.shared += 1
            check(1)
            data.names[0] = "b"
            check(2)
            data.rows[0] = 5
            check(3)
            SETTINGS["scale"] = 2
            check(4)
            data.shared = torch.ones(1).share_memory_()
            check(5), check(5)
            data.weights[0] = 3
            check(6)
            assert len(pids("import")) == 2 and not pids("exit")
            assert list(map(psutil.pid_exists, pids("load"))) == [False] * 5 + [True]
            del loader
            assert not psutil.pid_exists(pids("load")[-1])
    """
    run(programs, source)
    events = [line.split() for line in (programs.folder / "events").read_text().splitlines()]
    parent, _ = (pid for event, pid in events if event == "import")
    assert [pid for event, pid in events if event == "exit"] == [parent]


def test_a_load_that_reads_natively_or_lists_a_folder_serves_one_epoch(programs):
    source = """
        class Mapped(Items):
            def __setstate__(self, state):
                vars(self).update(state)
                self.load()

            def load(self):
                self.value = torch.from_file(os.path.join(self.root, "byte"), size=1, dtype=torch.uint8).item()

        class Listing(Items):
            def __setstate__(self, state):
                vars(self).update(state, value=len(os.listdir("shards")))

        class Indirect(Items):
            def __setstate__(self, state):
                vars(self).update(state)
                self.reader(self)

        if __name__ == "__main__":
            os.mkdir("shards")
            fields = {"root": ".", "reader": Mapped.load}
            datasets = [cls(lambda data: data.value, **fields) for cls in (Mapped, Listing, Indirect)]
            context = spawnsafe.get_context()
            loaders = [DataLoader(each, None, num_workers=2, multiprocessing_context=context) for each in datasets]
            for value in (1, 2):
                pathlib.Path("byte").write_bytes(bytes([value]))
                pathlib.Path("shards", str(value)).touch()
                assert list(map(list, loaders)) == [[value] * 2] * 3
    """
    run(programs, source)


def test_all_ranks_and_their_workers_have_one_hash_seed(programs):
    source = """
        def hashes(rank=0):
            return {hash("text"), *loader_of(lambda data: hash("text"))}

        if __name__ == "__main__":
            loader = loader_of(lambda data: hash("text"))
            first = set(loader)
            os.environ["OMP_NUM_THREADS"] = "3"  # which takes another warm server
            assert len(first.union(loader, *spawnsafe.run(hashes, nprocs=2))) == 1
            assert list(loader_of(lambda data: "PYTHONHASHSEED" in os.environ)) == [False] * 2
    """
    run(programs, source)


def test_workers_share_no_position_and_no_unseeded_stream(programs):
    programs.write("lines", "first\nsecond\nthird\n")
    source = """
        def make_generators(data):
            data.fresh = numpy.random.default_rng(), random.Random()

        def draw(data):
            return [each.random() for each in data.fresh], [each.random() for each in data.sent]

        def read_table(data):
            data.table = pathlib.Path("table").read_text()

        def open_files(data):
            data.file, data.log = open("lines", "rb", buffering=0), open("own log", "a")
            data.log.write("loaded ")

        if __name__ == "__main__":
            sent = numpy.random.default_rng(), numpy.random.RandomState(), random.Random()
            loader = loader_of(draw, on_load=make_generators, sent=sent)
            fresh, continued = zip(*loader, *loader)
            assert len({number for numbers in fresh for number in numbers}) == 8 and len(pids("load")) == 1
            assert list(continued) == [[each.random() for each in sent]] * 4

            loader = loader_of(lambda data: (data.file.read(5), data.log.write("read ")), on_load=open_files)
            assert [*loader, *loader] == [(b"first", 5)] * 4 and len(pids("load")) == 2
            assert pathlib.Path("own log").read_text() == "loaded " + "read " * 4

            loader = loader_of(lambda data: data.table, on_load=read_table)
            for text in ("old", "newer"):
                pathlib.Path("table").write_text(text)
                assert list(loader) == [text] * 2
            assert len(pids("import")) == 2
    """
    run(programs, source)


def test_what_cannot_cross_a_fork_is_made_in_each_worker(programs):
    source = """
        def start_thread(data=None):
            threading.Thread(target=threading.Event().wait, name="worker's", daemon=True).start()

        if os.environ.get("THREAD_ON_IMPORT"):
            start_thread()

        def look(data):
            names = [thread.name for thread in threading.enumerate()]
            return os.getpid() in pids("load"), os.getpid() in pids("import"), "worker's" in names

        if __name__ == "__main__":
            loader = loader_of(look, on_load=start_thread)
            assert [*loader, *loader] == [(True, False, True)] * 4
            assert len(pids("load")) == 1 + 4 and not psutil.pid_exists(pids("load")[0])

            sqlite3.connect("labels.db").execute("create table labels (name)")
            count = lambda data: (*data.db.execute("select count(*) from labels"), os.getpid() in pids("load"))
            assert list(loader_of(count, db=sqlite3.connect("file:labels.db?mode=ro", uri=True))) == [((0,), True)] * 2

            reader, writer = multiprocessing.Pipe(duplex=False)
            loader = loader_of(lambda data: os.write(data.pipe.fileno(), b"x"), pipe=writer)
            assert list(loader) == [1, 1]
            writer.close()
            assert open(reader.fileno(), closefd=False).read() == "xx"  # nobody has kept the other end

            os.environ["THREAD_ON_IMPORT"] = "1"
            loader = loader_of(look)
            assert [*loader, *loader] == [(True, True, True)] * 4
    """
    run(programs, source)


def test_servers_that_are_killed_or_suspended_are_replaced(programs):
    source = """
        def servers():
            command = lambda child: child.as_dict(["cmdline"])["cmdline"] or []  # a zombie has none
            return [child for child in psutil.Process().children() if "spawnsafe-warm" in command(child)]

        def kill_new_server():
            while first.is_running() or not (new := servers()):
                time.sleep(0.05)
            new.pop().kill()

        def die_once(data):
            if len(pids("load")) == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            loader = loader_of(lambda data: os.getpid() in pids("load"), on_load=die_once)
            (first,) = servers()  # `get_context` has started it
            first.kill()
            threading.Thread(target=kill_new_server).start()
            assert list(loader) == [True, True] and list(loader) == [False, False]

            psutil.Process(pids("load")[-1]).suspend()
            assert list(loader) == [False, False] and len(pids("import")) == 2

            batches = iter(loader)
            for pid in (pids("load")[-1], pids("import")[-1]):
                os.kill(pid, signal.SIGKILL)
            assert list(batches) == list(loader) == [False, False] and len(servers()) == 3

            pool, batches = spawnsafe.get_context().Pool(1), iter(loader)
            pool.apply(abs, [1])
            if (holder := os.fork()) == 0:  # it holds a copy of every pipe
                os.setsid()
                time.sleep(100)
            pathlib.Path("holder").write_text(str(holder))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    outcome = programs.python(programs.write("main.py", HEAD + textwrap.dedent(source)))
    assert outcome.code == -9 and "Traceback" not in outcome.err and "cold" not in outcome.err, outcome.err
    holder = int((programs.folder / "holder").read_text())
    try:
        is_left = lambda each: each.pid != holder and "resource_tracker" not in " ".join(each.cmdline())
        fail_on_leaks(lambda: list(filter(is_left, programs.alive())))
    finally:
        os.kill(holder, 9)


@pytest.mark.parametrize("options", [{}, {"warm": False}, {"inherit": False}])
def test_a_context_can_be_pickled(options):
    loader = DataLoader(range(2), None, num_workers=1, multiprocessing_context=spawnsafe.get_context(**options))
    copy = pickle.loads(pickle.dumps(loader)).multiprocessing_context
    assert copy.Process._spawnsafe_options == loader.multiprocessing_context.Process._spawnsafe_options
