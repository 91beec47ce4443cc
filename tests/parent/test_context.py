"""`get_context()`: loaders, pools and processes behave as under multiprocessing's own contexts."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import xxhash
from harness import fail_on_leaks, in_rank, own_ranks, warm_processes
from items import Items
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import spawnsafe

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SETTINGS = {"scale": 1}


def loader(dataset, workers=2, **options):
    options.setdefault("multiprocessing_context", spawnsafe.get_context())
    return DataLoader(dataset, None, num_workers=workers, **options)


def test_one_pack_for_each_epoch_and_writes_stay_in_their_worker():
    class Counted(Dataset):
        packs, rows = [], None

        def __getstate__(self):
            self.packs.append(self.rows[0])
            return vars(self)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.rows[0] += 100
            return self.rows[0].item(), multiprocessing.current_process().name

    data = Counted()
    data.rows = np.zeros(1 << 16, int)
    for data.rows[0] in (1, 2):
        values, names = zip(*loader(data, 3), strict=True)
        assert values == (data.rows[0] + 100,) * 3 and len(set(names)) == 3
    assert data.packs == [1, 2]


@pytest.mark.linux
def test_workers_map_the_same_file():
    rows = np.ones(1 << 20)

    def mapped_file(index):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= rows.ctypes.data < end:
                return int(line.split()[4])

    first, second = loader(Items(mapped_file))
    assert first == second != 0


@pytest.mark.linux
@pytest.mark.slow
def test_seeds_and_worker_info_are_stocks():
    class Stream(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            yield info.id, info.num_workers, info.seed, info.dataset is self, self.prepared_by, os.getppid()
            yield random.random(), np.random.rand(), torch.rand(1).item()

    def two_epochs(context, persistent):
        torch.manual_seed(1)
        prepare = lambda worker: setattr(get_worker_info().dataset, "prepared_by", worker)
        stream = loader(
            Stream(), worker_init_fn=prepare, persistent_workers=persistent, multiprocessing_context=context
        )
        return [*stream, *stream, torch.rand(1).item()]

    def compare():
        for persistent in (False, True):
            assert two_epochs(spawnsafe.get_context(), persistent) == two_epochs("fork", persistent)

    in_rank(compare)


def test_loaders_side_by_side_and_in_threads():
    numbers = lambda offset: loader(Items(lambda index: index + offset))
    assert list(zip(numbers(0), numbers(10), strict=True)) == [(0, 10), (1, 11)]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda offset: list(numbers(offset)), (0, 10))) == [[0, 1], [10, 11]]


def test_inherit_is_on_unless_switched_off(monkeypatch):
    monkeypatch.setitem(SETTINGS, "scale", 5)
    scale = Items(lambda index: SETTINGS["scale"], 1)
    assert list(loader(scale, 1)) == [5]
    assert list(loader(scale, 1, multiprocessing_context=spawnsafe.get_context(inherit=False))) == [1]


def test_packages_to_inherit_may_come_from_an_iterator(monkeypatch):
    monkeypatch.setattr(xxhash, "VERSION", "changed")
    version = Items(lambda index: xxhash.VERSION, 1)
    context = spawnsafe.get_context(inherit=iter(["xxhash"]))
    assert list(loader(version, 1, multiprocessing_context=context)) == ["changed"]


@pytest.mark.parametrize("options", [{"warm": "hot"}, {"inherit": "no_such_package"}, {"inherit": 2.5}])
def test_a_bad_option_is_named_at_once(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        spawnsafe.get_context(**options)


@pytest.mark.filterwarnings("ignore::UserWarning")  # newer releases of torch add a warning
def test_a_refusal_names_the_loaders_argument():
    data = Items(abs)
    data.labels = (label for label in "ab")
    with pytest.raises(spawnsafe.PreflightError) as caught:
        iter(loader(data, multiprocessing_context=spawnsafe.get_context(inherit=False)))
    assert [culprit.path for culprit in caught.value.report.culprits] == ["dataset.labels"]


@pytest.mark.linux
@pytest.mark.slow
def test_torch_notices_a_killed_worker_at_once():
    def wait_for_the_signal():
        batches = iter(loader(Items(lambda index: os.getpid(), 100)))
        with pytest.raises(RuntimeError, match="is killed by signal: Killed"):
            os.kill(next(batches), signal.SIGKILL)
            time.sleep(60)  # as a training step would be, this is interrupted

    in_rank(wait_for_the_signal)


@pytest.mark.linux
@pytest.mark.slow
def test_nothing_stays_after_an_epoch_however_it_ends():
    rows = np.ones(1 << 16)
    data = loader(Items(lambda index: torch.tensor(rows[index] / (1 // (4 - index) + 1)), 8))

    def after_epochs():
        next(iter(data))
        with pytest.raises(ZeroDivisionError) as caught:
            list(data)
        traceback.clear_frames(caught.tb)  # they hold the iterator
        fail_on_leaks(own_ranks)
        while any(thread.name == "QueueFeederThread" for thread in threading.enumerate()):
            time.sleep(0.01)
        processes = [psutil.Process(), *map(psutil.Process, warm_processes())]
        return [process.num_fds() for process in processes], len(psutil.Process().children())

    def compare():
        assert after_epochs() == after_epochs()

    in_rank(compare)


def test_a_worker_that_ends_finalizes_its_own_objects(tmp_path):
    class Logging(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            import atexit

            atexit.register((tmp_path / "exited").touch)
            self.log, SETTINGS["log"] = open(tmp_path / "log", "w"), open(tmp_path / "global log", "w")
            return SETTINGS["log"].write("buffered")

        def __del__(self):
            if hasattr(self, "log"):
                self.log.write("deleted")

    # As under fork, what a template has loaded is not the worker's to finalize.
    for inherit, log in [(True, ""), (False, "deleted")] if sys.platform == "linux" else [(True, "deleted")]:
        assert list(loader(Logging(), 1, multiprocessing_context=spawnsafe.get_context(inherit=inherit))) == [8]
        written = {path.name: path.read_text() for path in tmp_path.iterdir()}
        assert written == {"exited": "", "log": log, "global log": "buffered"}


def test_pools_take_lambdas_and_name_what_they_cannot():
    class Point:
        x = 2

    context, job = spawnsafe.get_context(), {"lock": threading.Lock()}
    with context.Pool(1, lambda: SETTINGS.update(scale=3), maxtasksperchild=1) as pool:
        assert pool.map(lambda x: x * SETTINGS["scale"], [1, 2], 1) == [3, 6]
        assert type(pool.apply(lambda point: point, (Point(),))) is Point
        with pytest.raises(TypeError, match=r"args\[0\]\['lock'\]"):
            pool.apply(len, (job,))
    with ProcessPoolExecutor(1, context) as pool:
        assert pool.submit(lambda point: lambda: point.x, Point()).result()() == 2
        with pytest.raises(TypeError, match=r"args\[0\]\['lock'\]"):
            pool.submit(len, job).result()
        with pytest.raises(BrokenProcessPool):
            pool.submit(os._exit, 1).result()


def test_a_process_and_its_queues():
    context = spawnsafe.get_context()
    tasks, results = context.JoinableQueue(), context.SimpleQueue()
    tasks.put(lambda: "done")

    class Worker(context.Process):
        def run(self):
            results.put(tasks.get()())
            tasks.task_done()
            sys.exit(3)

    worker, sleeper = Worker(), context.Process(target=time.sleep, args=(60,))
    worker.start(), sleeper.start()
    tasks.join(), sleeper.terminate(), worker.join(), sleeper.join()
    assert (results.get(), worker.exitcode, sleeper.exitcode) == ("done", 3, -signal.SIGTERM)


def test_other_contexts_stay_as_they_are(programs):
    programs.script("""
        import multiprocessing, pickle, pytest, spawnsafe, sys

        def shift(value):
            return value + offset

        if __name__ == "__main__":
            offset = 10
            with spawnsafe.get_context(warm=False, inherit=False).Pool(1) as pool:
                assert pool.map(shift, [1]) == [11]
            with spawnsafe.get_context().Pool(1) as pool:
                assert pool.apply(lambda: "torch" in sys.modules) is False
            multiprocessing.set_start_method("spawn")
            with pytest.raises(pickle.PicklingError):
                multiprocessing.SimpleQueue().put(lambda: 1)
            with pytest.raises(pickle.PicklingError):
                multiprocessing.Process(target=lambda: 1).start()
    """)


@pytest.mark.linux
@pytest.mark.parametrize("ending", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_nothing_outlives_a_parent_that_is_interrupted_or_killed(programs, ending):
    source = """
        import os, time, torch, spawnsafe
        from concurrent.futures import ProcessPoolExecutor

        class Stuck(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                time.sleep(600 * (index > 1))
                return torch.ones(1)

        context = spawnsafe.get_context()
        pool = ProcessPoolExecutor(1, context)
        pool.submit(int).result()
        batches = iter(torch.utils.data.DataLoader(Stuck(), num_workers=2, multiprocessing_context=context))
        next(batches), next(batches), print("running", flush=True), next(batches)
    """
    with programs.start(programs.write("main.py", source), stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"running\n"
        mapped = {int(line.split()[4]) for line in Path(f"/proc/{parent.pid}/maps").read_text().splitlines()}
        named = [Path(entry) for entry in os.scandir("/dev/shm") if entry.inode() in mapped]
        (os.killpg if ending == signal.SIGINT else os.kill)(parent.pid, ending)
        assert parent.wait(60) == -ending
    fail_on_leaks(programs.alive)
    assert named and not any(path.exists() for path in named)


def test_tasks_do_not_bring_a_global_that_the_worker_has_inherited(programs):
    programs.script("""
        import spawnsafe
        from concurrent.futures import ProcessPoolExecutor

        class Table:
            asked = 0

            def __getstate__(self):
                Table.asked += 1
                return {"rows": 5}

        def count(extra):
            return table.rows + extra

        def late(_):
            return later

        if __name__ == "__main__":
            table = Table()
            with spawnsafe.get_context().Pool(1) as pool:
                asked = Table.asked
                assert pool.map(count, [0, 1], 1) == pool.map(lambda n: table.rows + n, [0, 1], 1) == [5, 6]
                assert Table.asked == asked
            with ProcessPoolExecutor(2, spawnsafe.get_context()) as pool:
                pool.submit(int).result()
                later = ["defined after the first worker has started"]
                assert list(pool.map(late, range(50))) == [later] * 50
    """)


def test_a_launch_inside_a_child_does_not_inherit_unasked(programs):
    programs.write("settings.py", "RATE = 1")
    programs.script("""
        import settings, spawnsafe

        def rate(rank):
            return settings.RATE

        def launch():
            assert settings.RATE == 2 and spawnsafe.run(rate) == [1]

        if __name__ == "__main__":
            settings.RATE = 2
            child = spawnsafe.get_context().Process(target=launch)
            child.start(), child.join()
            assert child.exitcode == 0
    """)


def test_a_script_is_not_run_again_for_a_test_that_is_no_guard(programs):
    outcome = programs.script("""
        import os, sys, spawnsafe

        os.environ["DEVICES"] = "0"
        print("started", flush=True)
        if len(sys.argv) == 1:
            try:
                with spawnsafe.get_context().Pool(2) as pool:
                    print(pool.map(lambda n: n + 1, [1, 2]))
            except Exception:
                print("failed")
    """)
    assert outcome.out == "started\n[2, 3]\n"


def test_a_script_whose_second_run_raises_goes_by_value(programs):
    source = """
        import multiprocessing, os

        os.mkdir("outputs")
        if os.listdir():
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                assert pool.map(lambda n: n + 1, [1, 2]) == [2, 3]
    """
    assert not programs.script(source, env={"SPAWNSAFE": "1"}).err


@pytest.mark.skipif(sys.version_info < (3, 11), reason="max_tasks_per_child is new in Python 3.11")
def test_an_executor_replaces_its_workers():
    with ProcessPoolExecutor(1, spawnsafe.get_context(), max_tasks_per_child=2) as executor:
        assert len({executor.submit(os.getpid).result(60) for _ in range(3)}) == 2


def test_small_views_bring_only_so_much_of_their_arrays():
    def sizes(views, results):
        results.put([view.nbytes if view.base is None else view.base.nbytes for view in views])

    context, images = spawnsafe.get_context(), [np.zeros(1 << 23, "u1") for _ in range(4)]
    process = context.Process(target=sizes, args=([image[:64] for image in images], results := context.Queue()))
    process.start()
    assert results.get(timeout=60) == [1 << 23, 1 << 23, 64, 64]
    process.join()
