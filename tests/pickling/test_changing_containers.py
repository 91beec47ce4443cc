"""A container that another thread changes while it is packed arrives as it was at one moment."""

import collections
import threading
import time

import pytest
from harness import in_rank

import spawnsafe

SIZE = 300
SLIDING = {}


class Step:
    def __init__(self, number):
        self.number = number


class SlowStep(Step):
    def __getstate__(self):
        time.sleep(0)  # lets the other thread in
        return vars(self)


class Rows(list): ...


def numbers(container):
    return sorted(step.number for step in (container.values() if isinstance(container, dict) else container))


def is_whole(found):
    return len(found) in (SIZE, SIZE + 1) and found == list(range(found[0], found[0] + len(found)))


@pytest.fixture
def sliding():
    """Gives containers of consecutive steps. A thread keeps adding the next step to each, and dropping the oldest."""
    steps = collections.deque(map(SlowStep, range(SIZE)))
    mappings = [kind((step.number, step) for step in steps) for kind in (dict, collections.OrderedDict)]
    mappings.append(collections.defaultdict(list, mappings[0]))
    sequences, members, stop = [list(steps), Rows(steps), collections.deque(steps)], set(steps), threading.Event()

    def slide():
        while not stop.wait(0.0002):
            steps.append(new := SlowStep(steps[-1].number + 1))
            old = steps.popleft()
            for mapping in mappings:
                mapping[new.number] = new
                del mapping[old.number]
            for sequence in sequences:
                sequence.append(new), sequence.remove(old)
            members.add(new), members.remove(old)

    (thread := threading.Thread(target=slide)).start()
    yield [*mappings, *sequences, members]
    stop.set(), thread.join()


def test_arguments(sliding):
    cycle = [sliding]
    cycle.append(cycle)

    def look(containers, cycle):
        return [numbers(each) for each in containers], cycle[0] is containers and cycle[1] is cycle

    found, is_same = in_rank(look, sliding, cycle)
    assert is_same and list(map(is_whole, found)) == [True] * len(sliding)


def test_arguments_of_the_tracing_pickler(sliding):
    deep = []
    for _ in range(20_000):
        deep = [deep]
    assert all(map(is_whole, in_rank(lambda _, containers: list(map(numbers, containers)), deep, sliding)))


def test_globals(sliding, monkeypatch):
    monkeypatch.setitem(SLIDING, "all", sliding)
    (found,) = spawnsafe.run(lambda rank: list(map(numbers, SLIDING["all"])), inherit=True, warm=True, fork="never")
    assert list(map(is_whole, found)) == [True] * len(sliding)
