import abc
import collections.abc
import dataclasses
import functools
import importlib
import io
import json
import numbers
import os
import pathlib
import sys
import types

import shapes
import tools
from torch.utils.data import DataLoader

__my_registry__ = {}
Point = dataclasses.make_dataclass("Point", ["x"], namespace={"unit": "px"})


class Source(abc.ABC):  # noqa: B024
    __known_kinds__ = []

    @functools.singledispatchmethod
    def read(self, value):
        return "anything"

    @read.register
    def _(self, value: str):
        return "text"


class Rows:
    pass


class Borg:
    shared = {}

    def __init__(self):
        self.__dict__ = self.shared


class Tee(io.TextIOBase):
    def __init__(self, stream, path):
        self.stream, self.path = stream, path

    def write(self, text):
        with open(self.path, "a") as file:
            file.write(text)
        return self.stream.write(text)

    def flush(self):
        self.stream.flush()

    def close(self):
        self.stream.close()


if "--flip" in sys.argv:

    def augment(value=1):
        return "flip", value

    class Sampler(Rows):
        size = 1

        def __len__(self):
            return 0

        def pick(self):
            return "flipped"

else:

    def augment(value=2):
        return "crop", value

    def only_without_flip():
        return "there"

    class Sampler(Rows):
        size = 2

        def pick(self):
            return "plain", super().__eq__(self)


class Weighted(Sampler):
    pass


sys.stdout = Tee(sys.stdout, "out.log")


def abstract_classes(held):
    pairs = [(dict, Source), (Rows, collections.abc.Sequence), (pathlib.PurePath, numbers.Number)]
    return [issubclass(*pair) for pair in pairs], isinstance(held.local, collections.abc.Mapping)


def overloads(held):
    return [Source().read(value) for value in (1, "a", None)]


def aliases(held):
    old, parser, stub = map(importlib.import_module, ["old_" + "shapes", "fast_json", "made_up"])
    return old is shapes, old.scaled(1), parser is json, stub.LIMIT


def definitions(held):
    return augment(), held.augment(), Weighted().pick(), held.sampler.size, bool(held.sampler), shapes.corners()


def single_definition(held):
    return only_without_flip()


def dunder_names(held):
    return __my_registry__, Source.__known_kinds__


def borgs(held):
    held.borg.count += 1
    return Borg().count, BORG.count, vars(held.borg) is Borg.shared


def made_classes(held):
    pairs = type(held.pair) is shapes.Pair, type(held.span) is shapes.Span, shapes.Span.unit
    return shapes.is_box(held.box), type(held.point) is Point, Point.unit, pairs


def tees(held):
    print("out of a worker", flush=True)
    print("error of a worker", file=sys.stderr, flush=True)


def probe(held, batch):
    return f"{batch[0].__name__}: {batch[0](held)}"


def main():
    global BORG

    class Local:
        pass

    sys.stderr = Tee(sys.stderr, "err.log")
    Source.register(dict)
    collections.abc.Sequence.register(Rows)
    collections.abc.Mapping.register(Local)
    numbers.Number.register(pathlib.PurePath)
    Source.read.register(int, lambda self, value: "number")
    sys.modules[f"old_{shapes.__name__}"], shapes.SCALE = shapes, 3
    sys.modules["fast_json"], sys.modules["made_up"] = json, types.ModuleType("made_up")
    sys.modules["made_up"].LIMIT = 7
    sys.argv.append("--flip")
    os.environ["SHAPE"] = "round"
    __my_registry__["a"] = 1
    Source.__known_kinds__.append("b")
    BORG = Borg()
    BORG.count = 1
    Point.unit = shapes.Box.unit = shapes.Span.unit = "cm"
    held = types.SimpleNamespace(local=Local(), augment=augment, sampler=Sampler(), borg=Borg(), point=Point(1))
    held.box, held.pair, held.span = shapes.Box(1), shapes.Pair(1, 2), shapes.Span(1, 2)
    probes = [abstract_classes, overloads, aliases, definitions, single_definition, dunder_names, borgs, made_classes]
    options = {"collate_fn": functools.partial(probe, held), "multiprocessing_context": tools.context()}
    print(*DataLoader([*probes, tees], num_workers=1, **options), sep="\n")
    print([pathlib.Path(name).read_text().count("of a worker") for name in ("out.log", "err.log")])


if __name__ == "__main__":
    main()
