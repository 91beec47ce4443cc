"""What multiprocessing's fork context makes works in a child with the parent's state, or is refused."""

import multiprocessing
import os
import threading

import pytest
from harness import wait_until

import spawnsafe
from spawnsafe._upstream import semaphore_internals

pytestmark = pytest.mark.linux

EVERY_PRIMITIVE = """
    import gc, multiprocessing, sys, threading
    import spawnsafe
    fork = multiprocessing.get_context("fork")
    LARGE = 40_000

    def work(made):
        for _ in range(500):
            with made["value"].get_lock(), made["lock"], made["rlock"], made["rlock"]:
                made["value"].value += 1
        made["array"][1] = 7
        made["heard"].put([made["semaphore"].acquire(False) for _ in range(3)])
        made["simple"].put(made["tasks"].get())
        made["tasks"].task_done()
        made["barrier"].wait(60)
        for _ in range(20):
            made["both"].put(b"c" * LARGE)
        assert made["event"].wait(60) and made["set"].is_set()
        with made["condition"]:
            made["condition"].notify_all()

    if __name__ == "__main__":
        context = spawnsafe.get_context() if sys.argv[1] == "ours" else fork
        made = dict(
            value=fork.Value("i", 5), array=fork.Array("i", 2), lock=fork.Lock(), rlock=fork.RLock(),
            semaphore=fork.BoundedSemaphore(3), condition=fork.Condition(), barrier=fork.Barrier(2),
            event=fork.Event(), set=fork.Event(), simple=fork.SimpleQueue(), tasks=fork.JoinableQueue(),
            heard=fork.Queue(), both=fork.Queue(),
        )
        made["semaphore"].acquire(), made["set"].set(), made["tasks"].put("task"), made["both"].put(b"p")
        listener = threading.Thread(target=lambda: print(made["heard"].get()))
        listener.start()
        child = context.Process(target=work, args=(made,))
        child.start()
        for _ in range(500):
            made["value"].acquire()
            made["value"].value += 1
            made["value"].release()
        made["tasks"].join(), listener.join(), made["barrier"].wait(60)
        for _ in range(20):
            made["both"].put(b"p" * LARGE)
        print(sorted((len(item), set(item)) == (LARGE, {item[0]}) for item in (made["both"].get() for _ in range(41))))
        with made["condition"]:
            made["event"].set()
            print(made["condition"].wait(60))
        child.join()
        print(child.exitcode, made["value"].value, made["array"][:], made["simple"].get())

        child = context.Process(target=bool, args=(fork.Lock(),))  # the parent keeps no reference
        child.start(), gc.collect(), child.join()
        print(child.exitcode)
        with open("names", "w") as file:
            print(*(made[key]._semlock.name for key in ("lock", "rlock", "semaphore")), file=file)
"""


def test_every_primitive_acts_as_under_fork(programs):
    stock, ours = (programs.script(EVERY_PRIMITIVE, way) for way in ("stock", "ours"))
    assert ours.out == stock.out and "0 1005 [0, 7] task" in ours.out and ours.err == ""
    names = (programs.folder / "names").read_text().split()
    assert [(name[:3], os.path.exists(f"/dev/shm/sem.{name[1:]}")) for name in names] == [("/mp", False)] * 3


@pytest.fixture
def fork(monkeypatch):
    monkeypatch.setattr("spawnsafe._pickling.reducers.semaphores._PATIENCE", 0.05)
    return multiprocessing.get_context("fork")


def culprits(*args, inherit=True, load=False):
    return [each.kind for each in spawnsafe.check(print, args, inherit=inherit, load=load).culprits]


@pytest.mark.slow
def test_check_changes_nothing(fork):
    value = fork.Value("i", 0)
    assert culprits(value, load=True) == []
    assert semaphore_internals.is_nameless(value.get_lock())


def test_torchs_start_refuses(fork):
    assert culprits(fork.Lock(), inherit=False) == ["fork-context"]


def test_one_in_use_is_refused(fork):
    lock, event, semaphore = fork.RLock(), fork.Event(), fork.Semaphore(0)
    with lock:
        assert culprits(lock) == ["fork-context"]
    kept = lock.release
    assert culprits(lock) == ["fork-context"]
    del kept
    threads = [threading.Thread(target=wait, daemon=True) for wait in (event.wait, semaphore.__enter__)]
    for thread in threads:
        thread.start()
    wait_until(lambda: culprits(event, semaphore) == ["fork-context"] * 2)
    event.set(), semaphore.release()
    for thread in threads:
        thread.join()
    assert culprits(lock, event, semaphore) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_that_a_forked_child_shares_is_refused(fork):
    shared, done = fork.Lock(), fork.Event()
    child = fork.Process(target=done.wait, args=(60,))
    child.start()
    found = culprits(shared), culprits(fork.Lock())
    done.set(), child.join()
    assert found == (["fork-context"], []) and culprits(shared) == []
