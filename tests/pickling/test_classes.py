"""Classes that a rank can't import."""

import abc
import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import logging
import multiprocessing
import typing

import pytest
import torch
from harness import in_rank

import spawnsafe


class Registered:
    names = {}

    def __init_subclass__(cls, key):
        Registered.names[key] = cls


OPTIONAL = {}


class Optional:
    def __init_subclass__(cls, key=None):
        OPTIONAL[key or cls.__name__] = cls


class Named:
    def __init_subclass__(cls):
        cls.shout = cls.name.upper()


PLUGINS = []


class Plugin:
    steps = ()

    def __init_subclass__(cls):
        assert "run" in vars(cls)
        PLUGINS.append(cls.run)
        cls.steps.append("checked")
        cls.run = lambda self, run=cls.run: run(self) + 1


def test_class_keeps_one_identity_there_and_back():
    class Ticket:
        def kind(self):
            return "ticket"

    method = Ticket.kind
    made, cls = in_rank(lambda ticket, cls: (type(ticket)(), cls), Ticket(), Ticket)
    assert type(made) is cls is Ticket
    assert Ticket.kind is method


def test_class_made_in_the_rank_comes_back():
    def make():
        class Made:
            value = 7

        return Made(), Made()

    first, second = in_rank(make)
    assert type(first) is type(second) and first.value == 7


def test_descriptors_super_and_nested_classes():
    class Base(abc.ABC):
        @abc.abstractmethod
        def size(self): ...

        @classmethod
        def make(cls):
            return cls()

    class Thing(Base):
        class Inner:
            depth = 2

        def size(self):
            return super().size() or 3

        @property
        def double(self):
            return 2 * self.size()

        @functools.cached_property
        def once(self):
            return object()

        @staticmethod
        def unit():
            return 1

    Base.register(int)

    def probe(cls):
        with pytest.raises(TypeError):
            Base()
        thing = cls.make()
        return (
            thing.double,
            thing.once is thing.once,
            cls.unit(),
            cls.Inner.depth,
            cls.__qualname__,
            isinstance(1, Base),
        )

    assert in_rank(probe, Thing) == (6, True, 1, 2, Thing.__qualname__, True)


def test_slots_stay_slots():
    class Point:
        __slots__ = ("__hidden", "x")

        def __init__(self):
            self.x, self.__hidden = 1, 2

        def total(self):
            return self.x + self.__hidden

    assert in_rank(lambda point: (point.total(), hasattr(point, "__dict__")), Point()) == (3, False)


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}, {"order": True, "kw_only": True}])
def test_dataclasses(options):
    @dataclasses.dataclass(**options)
    class Config:
        rate: float
        layers: list = dataclasses.field(default_factory=lambda: [1], metadata={"unit": "count"})
        shared: typing.ClassVar[int] = 3

    def probe(config):
        rate, layers = dataclasses.fields(config)
        again = dataclasses.replace(config, rate=2.0)
        return dataclasses.asdict(again), rate.default is dataclasses.MISSING, layers.metadata["unit"], repr(config)

    assert in_rank(probe, Config(rate=1.0)) == probe(Config(rate=1.0))


def test_enums():
    class Planet(enum.Enum):
        EARTH = (5.9, 6.3)
        HOME = (5.9, 6.3)

        def __init__(self, mass, radius):
            self.mass = mass

        @property
        def heavy(self):
            return self.mass > 5

    class Right(enum.IntFlag):
        READ = 1
        WRITE = 2

    class Split(str, enum.Enum):
        TRAIN = "train"

    def probe(planet, rights, split):
        assert planet is Planet.HOME and rights == Right.READ | Right.WRITE and split is Split("train")
        return planet, planet.heavy, list(Planet.__members__), rights, split.upper()

    assert in_rank(probe, Planet.EARTH, Right(3), Split.TRAIN) == (Planet.EARTH, True, ["EARTH", "HOME"], 3, "TRAIN")


def test_tuples_generics_and_typing():
    T = typing.TypeVar("T")
    Count = typing.NewType("Count", int)
    Pair = collections.namedtuple("Pair", "a b", defaults=[0])

    class Row(typing.NamedTuple):
        count: Count = 1

    class Box(typing.Generic[T]):
        def get(self) -> T: ...

    class Options(typing.TypedDict):
        rate: float

    class Sized(typing.Protocol):
        def size(self) -> int: ...

    def probe(pair, row, box):
        return pair._replace(b=2), row._asdict(), type(box) is Box, Box[int].__args__, Options(rate=1), Sized.__name__

    assert in_rank(probe, Pair(1), Row(), Box[int]()) == ((1, 2), {"count": 1}, True, (int,), {"rate": 1}, "Sized")


def test_metaclass_and_subclass_hooks():
    class Meta(type):
        def describe(cls):
            return f"meta {cls.__name__}"

    class WithMeta(metaclass=Meta): ...

    class WithKeyword(Registered, key="local"): ...

    class WithSetting(Named):
        name = "quiet"

    def probe():
        return WithMeta.describe(), WithKeyword.__bases__, WithSetting.shout

    assert in_rank(probe) == ("meta WithMeta", (Registered,), "QUIET")


def test_a_class_is_registered_under_the_keyword_of_its_statement():
    class Required(Registered, key="required"): ...

    class Given(Optional, key="given"): ...

    def probe(rank):
        return Registered.names["required"] is Required, [key for key, cls in OPTIONAL.items() if cls is Given]

    assert spawnsafe.run(probe, inherit=False, warm=True) == [(True, ["given"])]


def test_class_that_holds_its_own_instance():
    class Restored:
        def default(self):
            return instance

        def __setstate__(self, state):
            self.value = state["value"] + 1

    instance = Restored()
    instance.value = 1
    assert in_rank(lambda cls: cls().default().value, Restored) == 2


def test_local_exception_class():
    class Diverged(ValueError):
        def __init__(self, step, loss):
            super().__init__(f"step {step}")
            self.loss = loss

    error = in_rank(lambda error: error, Diverged(3, 0.5))
    assert (type(error), str(error), error.loss) == (Diverged, "step 3", 0.5)


def test_enum_members_keep_data_that_differs_from_their_value():
    class Split(str, enum.Enum):
        def __new__(cls, text, number):
            member = str.__new__(cls, text)
            member._value_, member.__doc__ = number, f"the {text} split"
            return member

        TRAIN = ("train", 1)
        FIT = ("other", 1)

    class Described(enum.Enum):
        def __init__(self, first, second):
            self.second = second

    class Point(Described):
        ORIGIN = (0, 5)

    class Day(datetime.date, enum.Enum):
        FIRST = (2020, 1, 2)

    class Size(collections.namedtuple("Sizes", "width height"), enum.Enum):
        SMALL = (1, 2)

    class Right(enum.Flag):
        READ, WRITE, BOTH = 1, 2, 3

    def describe(split, point, day, size, right):
        members = (split, Split.FIT, point, day, size, right, ~Right.READ)
        facts = split.upper(), split.__doc__, Split(1) is split, point.second, day.day, size.height, list(Right)
        return [(member.name, member.value, list(vars(type(member)))) for member in members], facts

    members = Split.TRAIN, Point.ORIGIN, Day.FIRST, Size.SMALL, Right.BOTH
    assert in_rank(describe, *members) == describe(*members)


def test_hooks_that_have_run_do_not_run_again():
    made = []

    class Meta(type):
        def __init__(cls, *args):
            made.append(cls.__name__)

        def __setattr__(cls, name, value):
            raise AttributeError("frozen")

    class Base:
        known = []

        def __init_subclass__(cls, key):
            Base.known.append(key)

    class First(Base, key="first"): ...

    class Frozen(metaclass=Meta):
        size = 1

    assert in_rank(lambda *classes: (Base.known, made, Frozen.size), First, Frozen) == (["first"], ["Frozen"], 1)


def test_an_imported_registry_gets_the_class_once_and_does_not_change_it():
    class Local(Plugin):
        steps = []

        def run(self):
            return 1

    class OwnBase:
        def __init_subclass__(cls):
            PLUGINS.append(cls.__name__)

    class Other(OwnBase): ...

    def probe(plugin, other):
        return plugin.run(), plugin.steps, len(PLUGINS), PLUGINS[1]

    assert in_rank(probe, Local(), Other) == (2, ["checked"], 2, "Other")


def test_attributes_keep_their_order():
    class Stages(Named):
        name = "stages"
        warm_up = [1]

        def train(self): ...

        def __len__(self): ...

        cool_down = 3
        __hash__ = object.__hash__

    assert in_rank(lambda cls: list(vars(cls)), Stages) == list(vars(Stages))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_subclasses_of_pythons_descriptors():
    class Unit(property):
        def __init__(self, getter, unit):
            super().__init__(getter)
            self.unit = unit

    class Shape(abc.ABC):  # noqa: B024
        area = abc.abstractproperty(lambda self: 1)
        make = abc.abstractclassmethod(lambda cls: cls.__name__)
        sides = abc.abstractstaticmethod(lambda: 3)
        width = Unit(lambda self: 2, "cm")

    def probe(cls):
        with pytest.raises(TypeError, match=r"area.*make.*sides"):

            class Unfinished(cls): ...

            Unfinished()
        return cls.make(), cls.sides(), cls.width.unit, cls.width.fget(None)

    assert in_rank(probe, Shape) == ("Shape", 3, "cm", 2)


def test_a_pool_keeps_a_local_class_as_it_was_at_its_start():
    def use_pool():
        class Model:
            rate, table, own, old = 0.1, {}, None, True

            def name(self):
                return "first"

        def prepare():
            Model.own = "the worker's"

        def look(model):
            return model.rate, model.table, model.own, model.name(), hasattr(model, "old"), hasattr(model, "new")

        with multiprocessing.Pool(1, prepare) as pool:
            Model.rate = 0.2
            seen = [pool.apply(look, (Model(),))]
            Model.table["key"], Model.name, Model.new = 1, lambda self: "second", True
            del Model.old
            return [*seen, pool.apply(look, (Model(),))]

    assert in_rank(use_pool) == [(0.1, {}, "the worker's", "first", True, False)] * 2  # as under fork


def test_classes_that_hold_their_instance_or_their_subclasses():
    class Single:
        instance = None

        def __new__(cls):
            cls.instance = cls.instance or super().__new__(cls)
            return cls.instance

    class Base:
        known = []

        def __init_subclass__(cls):
            Base.known.append(cls)

    class Sub(Base): ...

    Single().value = 1
    assert in_rank(lambda one, sub: (Single() is one, one.value, Base.known), Single(), Sub) == (True, 1, [Sub])


def test_a_class_whose_module_was_rewritten_is_the_childs_own(monkeypatch):
    classes = torch.nn.Conv2d, argparse.Namespace, logging.Formatter
    for cls, module in zip(classes, ("nn.Conv2d", "os", "log"), strict=True):
        monkeypatch.setattr(cls, "__module__", module)
    assert in_rank(lambda sent: sent == (torch.nn.Conv2d, argparse.Namespace, logging.Formatter), classes)


def test_a_class_that_the_import_makes_by_a_factory_is_the_childs_own(programs):
    programs.write(
        "kinds.py",
        """
        import collections, enum
        def make(size):
            class Made:
                rate = 1
                def size(self):
                    return size
            return Made
        Row, Mode, Net, Replaced = collections.namedtuple("R", "x"), enum.Enum("M", "A"), make(1), make(2)
        """,
    )
    programs.script("""
        import collections, kinds, spawnsafe
        Point = collections.namedtuple("P", "x")

        def look(rank, *things):
            classes = Point, kinds.Row, kinds.Mode, kinds.Net
            return list(map(isinstance, things, classes)), things[3].rate, things[3].size(), things[4].size()

        if __name__ == "__main__":
            kinds.Net.rate, kinds.Replaced = 5, kinds.make(3)
            things = Point(1), kinds.Row(1), kinds.Mode.A, kinds.Net(), kinds.Replaced()
            found = spawnsafe.run(look, things, fork="never")
            assert found == [([True] * 4, 5, 1, 3)], found
    """)
