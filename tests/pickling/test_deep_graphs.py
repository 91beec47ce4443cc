import collections
import sys

import pytest
from harness import in_rank

import spawnsafe

pytestmark = pytest.mark.slow

DEPTH = 30_000


class Link:
    def __init__(self, following):
        self.following = following


class Slotted:
    __slots__ = ("following",)

    def __init__(self, following):
        self.following = following


class Reduced(Link):
    def __reduce__(self):
        return Reduced, (self.following,)


class Counted(Link):
    """Loads correctly only if the object below it is complete first, as it is under plain pickle."""

    def __setstate__(self, state):
        self.following = state["following"]
        self.below = self.following.below + 1 if self.following else 1


def closure(following):
    return lambda: following


CHAINS = {
    "instances": (Link, lambda link: link.following),
    "slots": (Slotted, lambda link: link.following),
    "reduce": (Reduced, lambda link: link.following),
    "lists": (lambda inner: [inner], lambda outer: outer[0]),
    "tuples": (lambda inner: (inner,), lambda outer: outer[0]),
    "dicts": (lambda inner: {"next": inner}, lambda outer: outer["next"]),
    "ordered": (lambda inner: collections.OrderedDict(next=inner), lambda outer: outer["next"]),
    "closures": (closure, lambda outer: outer()),
}


def chain(wrap, depth=DEPTH):
    node = None
    for _ in range(depth):
        node = wrap(node)
    return node


@pytest.mark.parametrize(
    ("kind", "depth"),
    [
        *((kind, 8_000 if kind == "closures" else DEPTH) for kind in CHAINS),
        pytest.param("instances", 1_000_000, marks=pytest.mark.large),
    ],
)
def test_chains(kind, depth):
    wrap, unwrap = CHAINS[kind]
    limit = sys.getrecursionlimit()

    def length(node):
        count = 0
        while node is not None:
            node, count = unwrap(node), count + 1
        return count, sys.getrecursionlimit()

    assert in_rank(length, chain(wrap, depth)) == (depth, 1000)
    assert sys.getrecursionlimit() == limit


def test_ring_with_parent_pointers_and_a_deep_result():
    nodes = [Link(None) for _ in range(DEPTH)]
    for index, node in enumerate(nodes):
        node.following, node.children, node.parent = None, [nodes[(index + 1) % DEPTH]], nodes[index - 1]
    first = node = in_rank(lambda node: node, nodes[0])
    for _ in range(DEPTH):
        assert node.children[0].parent is node
        node = node.children[0]
    assert node is first


def test_objects_load_in_pickles_order():
    assert in_rank(lambda link: link.below, chain(Counted)) == DEPTH


def test_a_raised_recursion_limit_does_not_crash(programs):
    programs.script("""
        import sys, spawnsafe
        sys.setrecursionlimit(10**7)
        node = None
        for _ in range(100_000):
            node = {"next": [node]}
        assert spawnsafe.check(print, (node,), load=False) and sys.getrecursionlimit() == 10**7
        spawnsafe.save(node, "deep.pt")
    """)


class Hydra:
    def __reduce__(self):
        return Hydra, (Hydra(), Hydra())


class Ouroboros:
    def __reduce__(self):
        return Ouroboros, (self,)


class Unfolding:
    def __getstate__(self):
        return {"more": [Unfolding()]}


class Recursing:
    def __reduce__(self):
        return self.__reduce__()


@pytest.mark.parametrize("cls", [Hydra, Ouroboros, Unfolding, Recursing])
def test_reduction_without_end_names_its_class(cls):
    (culprit,) = spawnsafe.check(print, ({"bad": cls()},), load=False).culprits
    assert (culprit.kind, culprit.path) == ("endless-reduce", "args[0]['bad']")
    assert cls.__name__ in culprit.type
