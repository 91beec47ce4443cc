import collections
import concurrent.futures
import contextvars
import ctypes
import logging
import multiprocessing
import os
import queue
import socket
import sqlite3
import sys
import tempfile
import threading
import types

import pytest
from harness import in_rank, with_torchs_start

import spawnsafe
from spawnsafe import SpawnSafeWarning


class Scratch(threading.local):
    def __init__(self, size, *, fill):
        self.buffer = [fill] * size


def test_idle_primitives_become_the_ranks_own():
    lock, event, waiting, simple = threading.Lock(), threading.Event(), queue.PriorityQueue(), queue.SimpleQueue()
    event.set()
    for item in (3, None, 1, 2):
        waiting.put(item or 0)
        simple.put(item)
    simple.get()
    kit = lock, threading.Condition(lock), threading.RLock(), event, threading.Semaphore(2), waiting, simple

    def probe(lock, condition, rlock, event, semaphore, waiting, simple):
        with condition, rlock, rlock, semaphore, semaphore:
            state = lock.locked(), condition.wait(0.01), semaphore.acquire(blocking=False)
        return state, event.is_set(), waiting.get(), waiting.qsize(), [simple.get() for _ in range(simple.qsize())]

    assert in_rank(probe, *kit) == ((True, False, False), True, 0, 3, [None, 1, 2])
    assert simple.qsize() == 3


def test_context_variable_keeps_its_default_and_its_value():
    unset, changed = contextvars.ContextVar("unset", default=1), contextvars.ContextVar("changed")
    token = changed.set(2)
    assert in_rank(lambda same: (unset.get(), changed.get(), same is changed), changed) == (1, 2, True)
    changed.reset(token)


def test_private_ctypes_value_beside_a_shared_one():
    shared, private = multiprocessing.get_context("spawn").RawValue("i"), ctypes.c_int(7)
    in_rank(lambda: setattr(shared, "value", private.value))
    assert shared.value == 7


def test_thread_local_keeps_this_threads_values_where_it_can():
    plain, scratch = threading.local(), Scratch(2, fill=7)
    plain.step, plain.link, scratch.buffer = 5, sqlite3.connect(":memory:"), "changed"

    def probe(plain, scratch):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return vars(plain), scratch.buffer, pool.submit(lambda: (vars(plain), scratch.buffer)).result()

    with pytest.warns(SpawnSafeWarning, match=r"args\[0\]\.link"):
        assert with_torchs_start(probe, plain, scratch) == ({"step": 5}, "changed", ({}, [7, 7]))
    # With the parent's state, code may count on the value, so it must not just be missing.
    with pytest.warns(SpawnSafeWarning, match="link"), pytest.raises(Exception, match="could not be sent to it"):
        in_rank(lambda plain: getattr(plain, "link", None) and 1, plain)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_views_stay_views(kind):
    mapping = kind(a=1)
    mapping["own"] = mapping.keys()

    def probe(keys, values, items, proxy, mapping):
        assert mapping.pop("own") is keys
        mapping["b"] = 2
        return list(keys), list(values), list(items), dict(proxy)

    views = mapping["own"], mapping.values(), mapping.items(), types.MappingProxyType(mapping)
    assert in_rank(probe, *views, mapping) == (["a", "b"], [1, 2], [("a", 1), ("b", 2)], {"a": 1, "b": 2})


def test_files_for_reading_continue_at_their_offset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_bytes("é1\r\né2\r\né3\r\n".encode("latin-1"))
    with (
        open("rows.txt", encoding="latin-1") as read,
        open("rows.txt", encoding="latin-1", newline="") as iterated,
        open("rows.txt", "rb") as binary,
        open("rows.txt", "rb", buffering=0) as raw,
    ):
        read.readline(), next(iterated), binary.read(5), raw.read(9)
        monkeypatch.chdir(os.sep)
        rest = lambda *files: [file.read() for file in files]
        expected = ["é2\né3\n", "é2\r\né3\r\n", b"2\r\n\xe93\r\n", b"3\r\n"]
        assert in_rank(rest, read, iterated, binary, raw) == expected
        assert rest(read, iterated, binary, raw) == expected


def test_appending_closed_files_and_handlers(tmp_path):
    path = tmp_path / "log.txt"
    with open(path, "w") as closed:
        closed.write("parent\n")
    handler = logging.FileHandler(path)

    def write(rank, file, handler, closed):
        assert closed.closed and closed.name == str(path)
        print("file", file=file, flush=True)
        handler.emit(logging.makeLogRecord({"msg": "handler"}))

    with open(path, "a") as file:
        spawnsafe.spawn(write, (file, handler, closed), 2, warm=True, fork="never")
    handler.close()
    assert sorted(path.read_text().split()) == ["file", "file", "handler", "handler", "parent"]


def test_standard_streams_become_the_ranks_own():
    def probe(out, err, binary, stdin):
        return out is sys.stdout, err is sys.stderr, binary is sys.stdout.buffer, stdin.read()

    assert in_rank(probe, sys.stdout, sys.stderr, sys.__stdout__.buffer, sys.__stdin__) == (True, True, True, "")


def test_process_primitives_work_inside_a_closure():
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    here, there = socket.socketpair()
    outbox, total, barrier, array = context.Queue(), context.Value("i"), context.Barrier(2), context.Array("d", 2)
    with context.Manager() as manager, here, there:
        board = manager.dict()

        def work(rank):
            barrier.wait(60)
            with total.get_lock():
                total.value += 1
                far.send(rank)
            there.send(b"x")
            outbox.put(rank)
            board[rank] = array[rank] = rank + 1

        spawnsafe.spawn(work, nprocs=2, warm=True, fork="never")
        assert dict(board) == {0: 1, 1: 2} and here.recv(2) == b"xx"
    assert {near.recv(), near.recv()} == {outbox.get(), outbox.get()} == {0, 1}
    assert (total.value, array[:]) == (2, [1, 2])


def test_a_pipe_that_the_caller_drops_is_closed():
    reader, writer = multiprocessing.Pipe(duplex=False)
    context = spawnsafe.spawn(lambda rank, writer: writer.send(rank), (writer,), join=False, warm=True)
    del writer
    assert reader.recv() == 0 and reader.poll(60)
    with pytest.raises(EOFError):
        reader.recv()
    while not context.join():
        pass


def test_a_rank_leaves_the_parents_temporary_file(tmp_path):
    with tempfile.NamedTemporaryFile("a+", dir=tmp_path) as log:
        in_rank(lambda log: (log.write("from the rank"), log.close()), log)
        log.seek(0)
        assert log.read() == "from the rank" and os.path.exists(log.name)
    assert not os.path.exists(log.name)


def test_the_environment_is_the_ranks_own():
    assert in_rank(lambda environment: environment is os.environ, os.environ)
