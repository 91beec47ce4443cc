"""A child never goes on with what could not be sent: not if it swallows the error, nor with its import's own."""

import contextlib
import gc
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import spawnsafe

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::spawnsafe.SpawnSafeWarning")]
LABELS = None


@pytest.fixture(autouse=True)
def labels(monkeypatch):
    monkeypatch.setitem(globals(), "LABELS", (label for label in range(9)))


def skipping_errors(*_):
    try:
        return next(LABELS)
    except:  # noqa: E722
        return 0


def on_a_thread(*_):
    thread = threading.Thread(target=lambda: next(LABELS))
    thread.start()
    thread.join()
    return 0


@pytest.mark.parametrize("read", [skipping_errors, on_a_thread])
def test_a_loader(read):
    loader = DataLoader(range(2), num_workers=1, collate_fn=read, multiprocessing_context=spawnsafe.get_context())
    with pytest.raises(spawnsafe.PreflightError, match="LABELS"):
        next(iter(loader))
    gc.collect()  # the error's traceback holds the iterator


def test_pools_fail_that_task_and_go_on():
    with spawnsafe.get_context().Pool(1) as pool, ProcessPoolExecutor(1, spawnsafe.get_context()) as executor:
        for run in (pool.map, executor.map):
            with pytest.raises(spawnsafe.PreflightError, match="LABELS"):
                list(run(skipping_errors, [1]))
            assert list(run(abs, [-1])) == [1]


def keep_queue(queue):
    globals()["PROGRESS"] = queue


def reporting_progress(index):
    with contextlib.suppress(BaseException):
        globals()["PROGRESS"].put(("progress", index, (skipping_errors(), 1)))


def test_a_tasks_own_message_is_not_taken_for_its_result():
    progress = (context := spawnsafe.get_context()).SimpleQueue()
    with context.Pool(1, keep_queue, (progress,)) as pool, pytest.raises(spawnsafe.PreflightError, match="LABELS"):
        pool.map(reporting_progress, [1])
    assert progress.empty()


def test_a_process():
    process = spawnsafe.get_context().Process(target=skipping_errors)
    process.start()
    process.join()
    assert process.exitcode == 1


def test_a_rank():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="LABELS"):
        spawnsafe.run(skipping_errors, inherit=True, warm=True)


def test_a_handle_that_differs_from_the_imports_is_not_taken_for_it(programs):
    programs.script("""
        import hashlib, os, sqlite3, spawnsafe

        FILLED, UNTOUCHED = sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
        SAME_FILE, OTHER_FILE = sqlite3.connect("labels.db"), sqlite3.connect(os.environ.get("SPLIT", "train.db"))
        SALTED, SALTED_BY_A_HELPER, SALTED_ON_IMPORT, ONLY_READ = (hashlib.md5() for _ in range(4))

        def set_up():
            SALTED_ON_IMPORT.update(b"salt")

        def salt():
            other = type("Other", (), {"ONLY_READ": set()})
            other.ONLY_READ.add(1)
            SALTED_BY_A_HELPER.update(b"salt")

        def never_called():
            ONLY_READ.update(b"salt")

        set_up()

        def are_placeholders(rank):
            stale = FILLED, OTHER_FILE, SALTED, SALTED_BY_A_HELPER
            right = UNTOUCHED, SAME_FILE, SALTED_ON_IMPORT, ONLY_READ
            return [{repr(each).startswith("<placeholder") for each in group} for group in (stale, right)]

        if __name__ == "__main__":
            for connection in (FILLED, SAME_FILE):
                connection.execute("create table labels as select 1")
            os.environ["SPLIT"] = "test.db"
            SALTED.update(ONLY_READ.digest())
            salt()
            assert spawnsafe.run(are_placeholders, inherit=True) == [[{True}, {False}]]
    """)


def test_a_class_that_the_import_makes_differently_ends_the_start(programs):
    script = """
        import os, spawnsafe

        class Labels(dict if os.environ.get("NAMED") else list):
            pass

        if __name__ == "__main__":
            os.environ["NAMED"] = "1"
            spawnsafe.spawn(lambda rank: print("entered", Labels()), fork="never")
    """
    outcome = programs.python(programs.write("main.py", script))
    assert outcome.code and not outcome.out and "does not define __main__.Labels as the parent's did" in outcome.err


@pytest.mark.linux
def test_a_hook_for_a_fork_that_cannot_be_sent(programs):
    programs.script("""
        import os, pytest, spawnsafe

        class Client:
            def __init__(self):
                self.replies = (n for n in ())
                os.register_at_fork(after_in_child=self.connect)

            def connect(self):
                pass

        def register(seeds):
            os.register_at_fork(after_in_child=lambda: next(seeds))

        if __name__ == "__main__":
            Client()
            with pytest.warns(spawnsafe.SpawnSafeWarning, match="Client.connect"):
                assert spawnsafe.run(lambda rank: 1, fork="never") == [1]
            register(n for n in ())
            with pytest.raises(spawnsafe.PreflightError, match="register.<locals>.<lambda>"):
                spawnsafe.run(lambda rank: 1, fork="never")
    """)
