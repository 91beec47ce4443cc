"""Hooks for a fork, registered by the import and by `set_up`. `seen` tells what they have done in this process."""

import multiprocessing.util
import os
import random
import threading

import numpy

CALLS, SETTINGS, HANDLES = [], {"stage": "imported"}, {}
LOCK, NOISE = threading.Lock(), random.Random(0)


class Reader:
    def __init__(self):
        self.pid, self.opened, self.handles = os.getpid(), 0, {}
        multiprocessing.util.register_after_fork(self, Reader.reopen)
        os.register_at_fork(after_in_child=self.handles.clear)

    def reopen(self):
        self.pid, self.name = os.getpid(), multiprocessing.current_process().name
        self.opened += 1


def note():
    CALLS.append(("top", SETTINGS["stage"], LOCK.locked()))


READER = Reader()
os.register_at_fork(after_in_child=note)
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
os.register_at_fork(after_in_child=HANDLES.clear)
os.register_at_fork(after_in_child=numpy.random.seed)


def set_up():
    SETTINGS["stage"], HANDLES["file"] = "set up", 3
    numpy.random.seed(0)
    os.register_at_fork(after_in_child=lambda: CALLS.append(("main", os.getpid())))
    os.register_at_fork(after_in_child=NOISE.seed)
    reader = Reader()
    reader.handles["file"] = 4
    return reader


def seen(reader):
    calls = [(*call[:-1], call[-1] == os.getpid()) if call[0] == "main" else call for call in CALLS]
    name = multiprocessing.current_process().name
    readers = [(each.opened, each.pid == os.getpid(), each.name == name, each.handles) for each in (READER, reader)]
    repeats = NOISE.random() == random.Random(0).random(), numpy.random.rand() == numpy.random.RandomState(0).rand()
    return repr((calls, readers, HANDLES, LOCK.locked(), repeats))
