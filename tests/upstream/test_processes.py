"""What `mp_internals` and `python_internals` take processes, pools and their messages to be made of."""

import concurrent.futures
import ctypes
import functools
import importlib
import multiprocessing
import multiprocessing.pool
import os
import pickle
from multiprocessing import resource_sharer, sharedctypes, util

import pytest

from spawnsafe._upstream import mp_internals, python_internals

SPAWN = multiprocessing.get_context("spawn")


def test_a_process_that_has_not_started():
    first, second = (SPAWN.Process(target=print, args=(1, 2)) for _ in range(2))
    assert mp_internals.pickling_process_types()["spawn"] is SPAWN.Process
    assert "fork" not in mp_internals.pickling_process_types()
    different = {name for name, value in vars(first).items() if value != vars(second)[name]}
    assert different == mp_internals.process_identity(first).keys()
    mp_internals.replace_arguments(first, {1: "two"})
    assert mp_internals.process_call(first) == (print, (1, "two")) and mp_internals.executor_queue(first) is None


def test_a_running_process_lets_go_of_its_call(monkeypatch):
    monkeypatch.setattr(multiprocessing.process, "_current_process", process := SPAWN.Process(target=print, args=(1,)))
    mp_internals.drop_current_call()
    assert mp_internals.process_call(process) == (None, ())


def test_a_child_counts_until_it_is_joined(programs):
    programs.script("""
        import multiprocessing
        from spawnsafe._upstream import mp_internals, python_internals

        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=int)
            assert mp_internals.stock_popen("spawn")(process).wait() == 0
            process.start()
            assert python_internals.has_spawned_children()
            process.join()
            assert not python_internals.has_spawned_children()
    """)


def test_the_ends_of_a_queue():
    queue = SPAWN.SimpleQueue()
    reader, writer = mp_internals.queue_ends(queue)
    queue.put(1), writer.send(2)
    assert (reader.recv(), queue.get()) == (1, 2) and mp_internals.queue_writer(queue) is writer


def test_shared_ctypes():
    assert mp_internals.is_shared_ctype(sharedctypes.RawValue("i")) and not mp_internals.is_shared_ctype(ctypes.c_int())


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_executors_worker_is_known_by_its_queue():
    queues, context = [], type(fork := multiprocessing.get_context("fork"))()
    context.Process = lambda **call: queues.append(mp_internals.executor_queue(made := fork.Process(**call))) or made
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        pool.submit(int).result()
    assert [type(queue) for queue in queues] == [mp_internals.executor_queue_type()]


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_messages_of_pools_and_queues(monkeypatch):
    """The patched `dumps` stands where spawnsafe's does, so it belongs to a module of that package."""
    seen, fork = [], multiprocessing.get_context("fork")
    stock = multiprocessing.reduction.ForkingPickler.dumps
    source = "lambda message: seen.append((message, python_internals.channel_being_written())) or stock(message)"
    dumps = eval(source, {"__name__": "spawnsafe.", "seen": seen, "stock": stock, "python_internals": python_internals})
    monkeypatch.setattr(multiprocessing.reduction.ForkingPickler, "dumps", dumps)
    (queue := fork.SimpleQueue()).put(0)
    assert seen.pop() == (0, python_internals.Channel(mp_internals.queue_writer(queue), is_queue=True))
    with fork.Pool(1) as pool:
        pool.apply(abs, (1,)), pool.map(abs, [2])
    with concurrent.futures.ProcessPoolExecutor(1, fork) as pool:
        pool.submit(abs, 1).result(), list(pool.map(abs, [2]))
    tasks = [python_internals.task_parts(message) for message, channel in seen if message and channel.is_task]
    call = {"fn": abs, "args": (1,), "kwargs": {}}
    assert tasks == [call, {"fn": abs, "items": (2,)}, call, {"fn": abs, "items": ((2,),)}]


def test_a_queue_looks_up_its_ends_again():
    queue = SPAWN.Queue()
    mp_internals.queue_ends(queue)[0].recv_bytes = lambda: pickle.dumps("replaced")
    python_internals.rebind_queue_ends(queue)
    queue._sem.acquire()  # as `put` would have
    assert queue.get() == "replaced"


def test_a_child_that_is_bootstrapping_may_start_none():
    with mp_internals.bootstrapping(), pytest.raises(RuntimeError, match="bootstrapping phase"):
        SPAWN.Process().start()
    assert not mp_internals.is_bootstrapping()


@pytest.mark.linux
def test_a_forked_child_takes_a_tracker_and_drops_exit_handlers(programs):
    outcome = programs.script("""
        import atexit, logging, os
        from multiprocessing import resource_tracker
        from spawnsafe._upstream import mp_internals

        class Buffered(logging.Handler):
            def flush(self):
                print("flushed")

        handler = Buffered()
        atexit.register(print, "inherited")
        mp_internals.forget_exit_handlers()
        read, write = os.pipe()
        mp_internals.use_tracker(write)
        resource_tracker.register("/name", "semaphore")
        assert b"REGISTER" in os.read(read, 1000)
    """)
    assert outcome.out == "flushed\n"


@pytest.mark.linux
def test_worker_loops_pass_on_an_error_that_is_no_exception(programs):
    programs.script("""
        import multiprocessing.pool, pytest, torch
        from spawnsafe._upstream import mp_internals

        class Stop(BaseException): ...

        def fail(*_):
            mp_internals.let_worker_loops_catch(Stop)
            raise Stop

        with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(Stop):
            pool.apply(fail)
        with pytest.raises(Stop):
            list(torch.utils.data.DataLoader([0], collate_fn=fail, num_workers=1, multiprocessing_context="fork"))
    """)


def test_a_message_put_without_the_thread_counts_as_one():
    queue = SPAWN.Queue(1)
    write = functools.partial(mp_internals.queue_writer(queue).send, "direct")
    assert [python_internals.put_directly(queue, lambda: True, write) for _ in range(2)] == [True, False]
    assert queue.full() and queue.get() == "direct"
    queue.put("by the thread")
    assert queue.get() == "by the thread" and not python_internals.put_directly(queue, lambda: True, write)
    queue.close(), queue.join_thread()


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pools_worker_is_known_by_its_target():
    known, context = [], type(fork := multiprocessing.get_context("fork"))()
    context.Process = lambda **call: known.append(mp_internals.is_pool_worker(made := fork.Process(**call))) or made
    with context.Pool(1) as pool, concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        executor.submit(int).result()
        (worker,) = pool._pool
        assert mp_internals.popen_of(worker).pid == worker.pid
    assert known == [True, True] and not mp_internals.is_pool_worker(fork.Process(target=print))


@pytest.mark.linux
def test_the_sharer_serves_one_address_repeatedly():
    address, end = mp_internals.serve_repeatedly(lambda connection, pid: connection.send(pid))
    for _ in range(2):
        with mp_internals.connect_to_parent(address) as connection:
            assert connection.recv() == os.getpid()
    end()
    resource_sharer.stop()


def test_after_fork_hooks():
    first, second = functools.partial(int), functools.partial(int)
    util.register_after_fork(first, id)
    util.register_after_fork(second, repr)
    assert mp_internals.after_fork_hooks()[-2:] == [(first, id), (second, repr)]


def test_the_result_of_a_failed_task():
    process = importlib.import_module("concurrent.futures.process")
    *task, (has_succeeded, error) = pickle.loads(pickle.dumps(mp_internals.failed_task((1, 2, (True, 3)), KeyError())))
    assert (task, has_succeeded, type(error)) == ([1, 2], False, KeyError)
    item = pickle.loads(pickle.dumps(mp_internals.failed_task(process._ResultItem(1, result=3), KeyError())))
    assert (item.work_id, item.result, type(item.exception)) == (1, None, KeyError)
