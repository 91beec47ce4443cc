"""What `semaphore_internals` takes multiprocessing's locks and queues to be made of."""

import multiprocessing
import pickle

import pytest
from harness import wait_until

from spawnsafe._upstream import mp_internals, semaphore_internals

pytestmark = pytest.mark.linux


@pytest.fixture
def fork():
    return multiprocessing.get_context("fork")


def test_reading_a_semaphore(fork):
    lock, counter = fork.Lock(), fork.BoundedSemaphore(3)
    assert semaphore_internals.is_nameless(lock)
    assert not semaphore_internals.is_nameless(multiprocessing.get_context("spawn").Lock())
    with lock, counter:
        assert semaphore_internals.is_locked(lock) and semaphore_internals.settings(counter)[1:] == (2, 3)
        copy = semaphore_internals.unconnected(type(counter), *semaphore_internals.settings(counter))
    assert not semaphore_internals.is_locked(lock) and (copy.get_value(), counter.get_value()) == (2, 3)
    assert semaphore_internals.address(copy) != semaphore_internals.address(counter)


def test_who_else_uses_a_lock(fork):
    lock = fork.Lock()
    assert not semaphore_internals.has_other_users(lock, 0)
    value = fork.Value("i", lock=lock)
    assert semaphore_internals.wrappers_by_lock()[id(lock)] == [value]
    assert semaphore_internals.has_other_users(lock, 0) and not semaphore_internals.has_other_users(lock, 1)


def test_a_lock_with_a_name_can_be_opened_again(fork):
    value = fork.Value("i", lock=(lock := fork.Lock()))
    semaphore_internals.give_name(lock, [value])
    with mp_internals.spawning(object()):
        opened = pickle.loads(pickle.dumps(lock))
    value.acquire()
    assert not opened.acquire(False)
    value.release()
    assert opened.acquire(False)


def test_a_feeder_takes_the_new_lock(fork):
    queue = fork.Queue()
    assert not semaphore_internals.has_feeder(queue)
    queue.put(1)
    assert queue.get() == 1 and semaphore_internals.has_feeder(queue)
    _, for_writing = semaphore_internals.queue_locks(queue)
    wait_until(lambda: not semaphore_internals.is_locked(for_writing))
    semaphore_internals.give_name(for_writing, [])
    semaphore_internals.lock_feeder_again(queue)
    with for_writing:
        queue.put(2)
        assert not queue._reader.poll(0.1)
    assert queue.get() == 2
    queue.close(), queue.join_thread()
