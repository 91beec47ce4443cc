"""A pickle that an object's own hook makes gets the conversions too."""

import io
import multiprocessing
import pickle
import sys
import threading
import types
from multiprocessing.reduction import ForkingPickler

import pytest
from harness import in_rank

import spawnsafe


def through(dump):
    def dumps(obj):
        dump(obj, stream := io.BytesIO())
        return stream.getvalue()

    return dumps


WAYS = [
    lambda obj: pickle.dumps(obj, protocol=2),
    lambda obj: bytes(ForkingPickler.dumps(obj)),
    through(lambda obj, file: pickle.dump(obj, file)),
    through(lambda obj, file: ForkingPickler(file).dump(obj)),
]


class Sealed:
    def __init__(self, contents, way=0):
        self.contents, self.way = contents, way

    def __getstate__(self):
        return WAYS[self.way](self.contents)

    def __setstate__(self, data):
        self.contents, self.data = pickle.loads(data), data


class Probing(Sealed):
    def __getstate__(self):
        try:
            return pickle.dumps(self.contents)
        except TypeError:
            return pickle.dumps("dropped")


@pytest.fixture
def scale(monkeypatch):
    monkeypatch.setitem(sys.modules, "__settings__", module := types.ModuleType("__settings__"))
    exec("gain = 3\ndef scale(value):\n    return gain * value", vars(module))
    return module.scale


def test_a_name_that_the_child_lacks_goes_by_value(scale):
    before = pickle.dumps, pickle.dump, dict(vars(ForkingPickler))
    sealed = [Sealed(scale, way) for way in range(len(WAYS))]
    assert in_rank(lambda sealed: [each.contents(2) for each in sealed], sealed) == [6] * len(WAYS)
    assert (pickle.dumps, pickle.dump, dict(vars(ForkingPickler))) == before


def look(rank, twice, shared, plain):
    shared.contents[0].put(shared.contents[1]())
    return twice.contents.contents(), plain.data


def test_the_parents_state_brings_every_conversion():
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    args = Sealed(Sealed(lambda: 1)), Sealed((queue, lambda: 2), way=1), Sealed({"key": Sealed})
    assert spawnsafe.run(look, args, inherit=True, warm=True) == [(1, pickle.dumps({"key": Sealed}, 2))]
    assert queue.get() == 2


def contents(rank, sealed):
    return sealed.contents


def test_under_torchs_start_a_hook_sees_pickles_own_error():
    assert spawnsafe.run(contents, (Probing(threading.Lock()),), inherit=False, warm=True) == ["dropped"]


def test_a_launch_with_no_option_sends_what_a_hooks_pickle_needs(programs):
    programs.script("""
        import pickle, spawnsafe

        class Sealed:
            def __init__(self, contents):
                self.contents = contents

            def __reduce__(self):
                return pickle.loads, (pickle.dumps(self.contents),)

        def read():
            return rate

        def call(rank, function):
            return function()

        if __name__ == "__main__":
            rate = 3
            for function in (read, lambda: read()):
                assert spawnsafe.run(call, (Sealed(function),), fork="never", warm=True) == [3]
    """)


@pytest.mark.filterwarnings("ignore:Local function")
def test_a_data_pipe_shares_what_it_would_under_fork():
    from torch.utils.data import DataLoader
    from torch.utils.data.datapipes.iter import IterableWrapper

    total, context = multiprocessing.get_context("spawn").Value("i"), spawnsafe.get_context()

    def add(number):
        total.value += number
        return number

    pipe = IterableWrapper([1, 2]).map(add)
    assert list(DataLoader(pipe, batch_size=None, num_workers=1, multiprocessing_context=context)) == [1, 2]
    assert total.value == 3
