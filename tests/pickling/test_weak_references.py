import gc
import itertools
import logging
import weakref

import pytest
import torch
from harness import in_rank
from torch.utils.weak import WeakIdKeyDictionary

import spawnsafe


class Node:
    def ping(self):
        return "pong"


class Tagged(weakref.WeakValueDictionary):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag


IMPORTED = Node()
KINDS = {
    "ref": (weakref.ref, lambda ref: ref()),
    "method": (lambda node: weakref.WeakMethod(node.ping), lambda ref: ref() and ref().__self__),
    "proxy": (
        weakref.proxy,
        lambda proxy: None if "dead" in repr(proxy) or "NoneType" in repr(proxy) else proxy.ping.__self__,
    ),
    "set": (lambda node: weakref.WeakSet([node]), lambda members: next(iter(members), None)),
    "keys": (lambda node: weakref.WeakKeyDictionary({node: 1}), lambda keys: next(iter(keys), None)),
    "values": (lambda node: weakref.WeakValueDictionary(key=node), lambda values: values.get("key")),
    "ids": (lambda node: WeakIdKeyDictionary({node: 1}), lambda ids: next((key for key in ids if key in ids), None)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_linked_in_any_order_and_still_weak(kind):
    make, follow = KINDS[kind]
    before, after, holder = Node(), Node(), Node()
    holder.own = make(holder)
    graph = [before, make(before), make(after), after, holder]

    def probe(graph):
        before, to_before, to_after, after, holder = graph
        linked = follow(to_before) is before, follow(to_after) is after, follow(holder.own) is holder
        del before, after
        graph.clear()
        gc.collect()
        return linked, follow(to_before), follow(to_after)

    assert in_rank(probe, graph) == ((True, True, True), None, None)


def test_reference_met_before_the_holder_that_it_points_to():
    for order in itertools.permutations(range(2)):
        holder = Node()
        holder.own = weakref.ref(holder)
        graph = {index: [holder, holder.own][index] for index in order}
        assert in_rank(lambda graph: graph[0].own is graph[1] and graph[1]() is graph[0], graph)


def test_dead_stays_dead():
    dead = [weakref.ref(Node()), weakref.WeakMethod(Node().ping), weakref.proxy(Node())]

    def probe(ref, method, proxy):
        with pytest.raises(ReferenceError):
            proxy.ping()
        return ref(), method(), type(method)

    assert in_rank(probe, *dead) == (None, None, weakref.WeakMethod)


def test_importable_targets():
    targets = [Node, torch.nn.functional.relu, torch.optim, logging.getLogger("weak"), IMPORTED]
    expected = lambda: [Node, torch.nn.functional.relu, torch.optim, logging.getLogger("weak"), IMPORTED]
    probe = lambda refs: [ref() is target for ref, target in zip(refs, expected(), strict=True)]
    assert in_rank(probe, [weakref.ref(target) for target in targets]) == [True] * 5


def test_callback_and_subclass_attributes_travel():
    owned, heard, tagged = [Node()], [], Tagged("tag")
    tagged["key"] = owned[0]

    def probe(owned, heard, ref, tagged):
        assert tagged["key"] is owned.pop()
        return heard, tagged.tag, len(tagged)

    assert in_rank(probe, owned, heard, weakref.ref(owned[0], lambda _: heard.append(1)), tagged) == ([1], "tag", 0)


@pytest.mark.parametrize("kind", ["ref", "method", "keys", "values"])
def test_target_that_stays_behind_is_a_culprit(kind):
    stays = Node()
    (culprit,) = spawnsafe.check(print, [{"watch": KINDS[kind][0](stays)}], load=False).culprits
    assert (culprit.kind, culprit.path) == ("weak-target", "args[0]['watch']")


def test_target_reached_only_weakly_twice_still_stays_behind():
    stays = Node()
    report = spawnsafe.check(print, [weakref.ref(stays), weakref.WeakMethod(stays.ping)], load=False)
    assert sum(culprit.count for culprit in report.culprits) == 2


def look_at(rank, proxy, members, owner):
    return proxy.ping(), [member.owner() is owner for member in members]


@pytest.mark.parametrize(("inherit", "members"), [(False, []), (True, [True])])
def test_targets_that_stay_behind_fare_as_under_spawn_or_under_fork(inherit, members):
    stays, member, owner = Node(), Node(), Node()
    member.owner = weakref.ref(owner)
    args = weakref.proxy(stays), weakref.WeakSet([member]), owner
    assert spawnsafe.run(look_at, args, inherit=inherit, warm=True, fork="never") == [("pong", members)]
