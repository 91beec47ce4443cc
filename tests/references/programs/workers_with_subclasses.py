import collections
import functools
import math
import random
import struct
import tempfile

import numpy
import tools
from torch.utils.data import DataLoader, Dataset


class Scan(numpy.ndarray):
    def __array_finalize__(self, source):
        self.spacing = getattr(source, "spacing", 1.0)


class Vocabulary(collections.defaultdict):
    def __init__(self, unknown=0):
        super().__init__()
        self.unknown, self.default_factory = unknown, self.__len__


class Counts(collections.Counter):
    least = 1


class Recent(collections.OrderedDict):
    def __init__(self, size=2):
        self.size = size

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        if len(self) > self.size:
            self.popitem(last=False)


class Settings(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, list(value))
        vars(self)[key] = self[key]


class Doubling(list):
    __slots__ = ("note",)

    def extend(self, items):
        super().extend(item * 2 for item in items)


class History(collections.deque):
    def __init__(self, size=3):
        super().__init__(maxlen=size)


class Words(set):
    def __init__(self, language="en"):
        super().__init__([language] if isinstance(language, str) else ())


class Primes(frozenset):
    def __new__(cls, limit):
        return super().__new__(cls, [number for number in (2, 3, 5) if number < limit])


class Noise(random.Random):
    level = 0.5


class Tag(str):
    def __new__(cls, text):
        return super().__new__(cls, "#" + text)


class Size(collections.namedtuple("Size", "width height")):
    def __new__(cls, width, height=1):
        return super().__new__(cls, width * 2, height)


class Shape:
    def __new__(cls, kind):
        return super().__new__(Circle if kind == "circle" else cls)


class Circle(Shape):
    pass


class Missing:
    only = None

    def __new__(cls):
        cls.only = cls.only or super().__new__(cls)
        return cls.only


class Probes(Dataset):
    def __init__(self):
        self.scan, self.masked = numpy.ones(2).view(Scan), numpy.ma.array([1, 2], mask=[0, 1], hard_mask=True)
        self.scan.spacing, self.constant = 2.5, numpy.ma.masked
        self.blanks = numpy.array([["a", numpy.nan], [float("nan"), 1]], object).T
        self.labels, self.classes = [numpy.nan, math.nan, float("nan")], {numpy.nan: "blank", math.nan: "other"}
        self.vocabulary, self.ids, self.counts = Vocabulary(3), collections.defaultdict(), Counts("aab")
        self.ids.default_factory, self.counts.least = self.ids.__len__, 2
        self.vocabulary["a"], self.ids["a"]
        self.recent, self.settings, self.doubling, self.history = Recent(5), Settings(), Doubling(), History(4)
        self.recent.update(dict.fromkeys(range(6), self.counts))
        self.recent.move_to_end(1)
        self.settings["sizes"], self.doubling.note = [1], self.doubling
        self.doubling.extend([1, 2])
        self.history.extend(range(5))
        self.noise, self.entropy = Noise(1), random.SystemRandom()
        self.noise.level = self.noise.gauss(0, 1)
        self.values = Words("de"), Primes(4), Tag("a"), Size(2)
        self.shapes, self.missing, self.layout = [Shape("circle"), Shape("square")], Missing(), struct.Struct("<qi")
        self.increment = numpy.vectorize(lambda x: x + 1, otypes=[int])
        self.increment([1])
        self.scale, self.scaled = 1, functools.lru_cache(4)(self._scaled)
        self.scaled(2), self.scaled(number=3)
        self.scale = 10
        self.temporary = tempfile.NamedTemporaryFile()
        self.temporary.write(b"text")
        self.temporary.flush()

    def _scaled(self, number):
        return number * self.scale

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with open(self.temporary.name) as file:
            text = file.read()
        seen = [
            (self.scan.spacing, self.scan[1:].spacing, self.masked.hardmask, self.masked.tolist()),
            ([item is numpy.nan for item in self.blanks.flat], self.constant is numpy.ma.masked),
            ([self.classes.get(label) for label in self.labels], self.classes[numpy.nan], self.classes[math.nan]),
            (self.vocabulary.unknown, self.vocabulary["b"], self.ids["b"], self.counts, self.counts.least),
            (list(self.recent), self.recent[1] is self.counts, self.settings.sizes is self.settings["sizes"]),
            (self.doubling, self.doubling.note is self.doubling, self.history, self.values),
            (self.noise.level, self.noise.gauss(0, 1), self.noise.random(), self.entropy.random() < 1),
            ([type(shape).__name__ for shape in self.shapes], self.missing is Missing(), self.layout.size),
            (self.increment([2]), self.scaled(2), self.scaled(number=3), self.scaled(4), text),
        ]
        return "\n".join(map(repr, seen))


if __name__ == "__main__":
    loader = DataLoader(Probes(), batch_size=None, num_workers=1, multiprocessing_context=tools.context())
    print(*loader, *loader, sep="\n")
