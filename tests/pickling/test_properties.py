"""Random graphs of containers, instances, closures and tensors, with cycles, must arrive as they left."""

import collections
import io
import pickle
import types
import weakref

import pytest
import torch
from harness import in_rank
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports

SEEDED = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
MUTABLE = ["list", "dict", "deque", "ordered", "instance", "slots", "local", "wrapper", "closure", "tensor"]
# These are made from a node that exists already.
DERIVED = ["tuple", "weak", "view", "method", "slice"]


class Instance:
    def method(self): ...


class Slots:
    __slots__ = ("__weakref__", "links")


class Wrapper:
    def __getattr__(self, name):
        return getattr(self.links, name)


atoms = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | st.binary(max_size=4)
)
nodes = st.tuples(
    st.sampled_from(MUTABLE + DERIVED), st.integers(0, 99), st.lists(st.integers(0, 99), max_size=3), atoms
)
recipes = st.tuples(st.lists(nodes, min_size=1, max_size=14), st.randoms(use_true_random=False))


def build(recipe):
    descriptions, random = recipe

    class Local(Instance): ...

    made, fill = [], []
    for kind, source, _, _ in descriptions:
        node, links = derive(kind, made[source % len(made)]) if made and kind in DERIVED else create(kind, Local)
        made.append(node)
        fill.append(links)
    for links, (_, _, targets, atom) in zip(fill, descriptions, strict=True):
        links += [atom, *(made[target % len(made)] for target in targets)]
    random.shuffle(made)
    return made


def create(kind, local_class):
    links = []
    if kind in ("instance", "slots", "local", "wrapper", "tensor"):
        node = {"instance": Instance, "slots": Slots, "local": local_class, "wrapper": Wrapper}.get(kind, numbers)()
        node.links = links
        return node, links
    containers = {
        "dict": {"links": links},
        "deque": collections.deque([links]),
        "ordered": collections.OrderedDict(links=links),
        "closure": lambda: links,
    }
    return containers.get(kind, links), links


def numbers():
    return torch.arange(4.0)


def derive(kind, source):
    if kind == "weak" and type(source) in (Instance, Slots, types.FunctionType, torch.Tensor):
        return weakref.ref(source), []
    if kind == "view" and type(source) is dict:
        return source.values(), []
    if kind == "method" and issubclass(type(source), Instance):
        return source.method, []
    if kind == "slice" and type(source) is torch.Tensor:
        return source[1:], []
    return (source, 0), []


def shape(root):
    """A description that is equal for two graphs only if their structure, identity and sharing are."""
    numbered, storages, lines, pending = {id(root): 0}, {}, [], [root]
    for node in pending:
        extra = None
        if type(node) is torch.Tensor:
            storage = storages.setdefault(node.untyped_storage().data_ptr(), len(storages))
            extra = storage, node.storage_offset(), node.tolist()
        names = []
        for child in children(node):
            if child is None or type(child) in (bool, int, float, str, bytes):
                names.append(repr(child))
                continue
            if id(child) not in numbered:
                numbered[id(child)] = len(pending)
                pending.append(child)
            names.append(numbered[id(child)])
        lines.append((type(node).__name__, extra, names))
    return lines


def children(node):
    cls = type(node)
    if cls is types.FunctionType:
        return [cell.cell_contents for cell in node.__closure__]
    if cls is types.MethodType:
        return [node.__self__]
    if cls is weakref.ref:
        return [node()]
    if cls is Slots:
        return [node.links]
    if cls in (list, tuple, collections.deque, type({}.values())):
        return list(node)
    if issubclass(cls, type):
        return []
    return list(node.values()) if issubclass(cls, dict) else [cls, *vars(node).values()]


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate], **SEEDED)  # shrinking would take a launch for each step
@given(st.lists(recipes, min_size=8, max_size=8))
def test_graphs_reach_a_rank_and_come_back(batch):
    graphs = [build(recipe) for recipe in batch]
    there, back = in_rank(lambda graphs: (shape(graphs), graphs), graphs)
    assert there == shape(graphs) == shape(back)


@settings(max_examples=200, phases=[Phase.generate], **SEEDED)
@given(recipes, st.booleans())
def test_both_picklers_write_the_same_graph(recipe, trace):
    graph, storages = build(recipe), []

    def keep(obj):
        if type(obj) is torch.TypedStorage:
            storages.append(obj)
            return len(storages) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index):
            return storages[index]

    payload = Packer(graph, Destination.FILE, ReceiverImports(None), persistent_id=keep).pack(trace)
    assert (payload.tracer is not None) == trace and not payload.culprits
    assert shape(Unpickler(io.BytesIO(payload.stream.getvalue())).load()) == shape(graph)
