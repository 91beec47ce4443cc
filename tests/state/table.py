"""Small programs that change their own state after the import. A child with `inherit` must see what a forked one sees.

Each `set_x` runs in the parent, and `see_x` in the child. The tests use this file as a module, a script and a cell.
"""

import abc
import argparse
import builtins
import collections
import contextvars
import dataclasses
import decimal
import enum
import functools
import json
import logging
import pathlib
import random
import re
import string
import sys
import textwrap
import threading
import types
import typing
import warnings
import weakref

import numpy
import settings
import torch
from settings import SHARED

EPOCHS, DOOMED = 1, "here"


def set_rebound_and_deleted():
    global EPOCHS, DOOMED, LATE
    EPOCHS, LATE = 3, [1]
    del DOOMED


def see_rebound_and_deleted():
    return EPOCHS, LATE, "DOOMED" in globals()


def set_other_module():
    settings.RATE, settings.ADDED = 0.5, "new"
    SHARED["model"]["width"] = 64
    del SHARED["old"]


def see_other_module():
    return settings.RATE, settings.ADDED, SHARED, SHARED is settings.SHARED, settings.WIDTHS is SHARED["model"]


PATHS, TAGS, RECENT, BOUNDED = ["a"], {1}, collections.deque([0]), collections.deque(maxlen=2)
COUNTS, ORDERED = collections.Counter(), collections.OrderedDict(a=1, b=2)
GROUPS, LARGE = collections.defaultdict(list), {}


def set_containers():
    PATHS.insert(0, "b"), TAGS.add(2), RECENT.append(1), BOUNDED.extend("abc"), COUNTS.update("aab")
    ORDERED.move_to_end("a"), GROUPS["x"].append(1), LARGE.update({n: [n] for n in range(1000)})


def see_containers():
    return PATHS, TAGS, RECENT, BOUNDED, BOUNDED.maxlen, COUNTS, list(ORDERED), GROUPS["x"], GROUPS["y"], LARGE


HELD = {"n": 0}


def read_default(held=HELD):
    return held["n"]


READ_HELD = functools.partial(dict.get, HELD, "n")


def set_container_held_elsewhere():
    HELD["n"] = 7


def see_container_held_elsewhere():
    return read_default(), READ_HELD(), read_default.__defaults__[0] is HELD


class Defaults:
    width, names = 8, []

    class Inner:
        depth = 1


class Narrow(Defaults):
    pass


def set_class_attributes():
    Defaults.width, Defaults.Inner.depth, Narrow.extra = 64, 2, True
    Defaults.names.append("x")


def see_class_attributes():
    return Narrow.width, Narrow.names, Defaults.Inner.depth, Narrow.extra


class Single:
    _instance = None

    def __new__(cls):
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance


class OnlyOne(type):
    instances = {}

    def __call__(cls):
        return cls.instances.setdefault(cls, super().__call__())


class Service(metaclass=OnlyOne):
    url = None


class Borg:
    state = {}

    def __init__(self):
        self.__dict__ = self.state


def set_singletons():
    Single().level, Service().url, Borg().mood = 3, "local", "calm"


def see_singletons():
    return Single().level, Service().url, Borg().mood, Single() is Single()


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    layers: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Frozen:
    size: int = 1


class Slotted:
    __slots__ = ("value",)


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


Point = collections.namedtuple("Point", "x y")
CONFIG, FROZEN, SLOTTED, DOTTED, POINT = Config(), Frozen(), Slotted(), AttributeDict(a=1), Point(0, 0)
ARGS, SPACE = None, types.SimpleNamespace(a=1)
BY_FROZEN = {FROZEN: "first"}


def set_configuration_objects():
    global ARGS, FROZEN, POINT
    CONFIG.rate, SLOTTED.value, DOTTED.b, SPACE.a, FROZEN, POINT = 0.5, 2, 2, 5, Frozen(2), Point(1, 2)
    CONFIG.layers.append(4)
    BY_FROZEN[FROZEN] = "second"
    ARGS = argparse.Namespace(folder=pathlib.PurePath("runs"), dtype=torch.float16)


def see_configuration_objects():
    return repr((CONFIG, FROZEN, SLOTTED.value, DOTTED, POINT, ARGS, SPACE)), BY_FROZEN[Frozen(2)], BY_FROZEN[Frozen()]


MODELS = {}


def register(cls):
    assert cls.__name__ not in MODELS
    MODELS[cls.__name__] = cls
    return cls


@register
class Small:
    pass


def set_registry():
    @register
    class Local:
        size = 5

    MODELS["lambda"] = lambda: "made"


def see_registry():
    return list(MODELS), MODELS["Small"] is Small, MODELS["Local"].size, MODELS["lambda"]()


class Plugin:
    known = []

    def __init_subclass__(cls):
        Plugin.known.append(cls)


class Early(Plugin):
    pass


def set_subclass_registry():
    class Late(Plugin):
        pass


def see_subclass_registry():
    return [cls.__name__ for cls in Plugin.known]


def make_counter():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step, lambda: count


STEP, COUNT = make_counter()


def set_closure_variable():
    STEP(), STEP()


def see_closure_variable():
    before = COUNT()
    STEP()
    return before, COUNT()


def counted(function):
    @functools.wraps(function)
    def wrapper():
        wrapper.calls += 1
        return function()

    wrapper.calls = 0
    return wrapper


@counted
def decorated():
    return 1


def remember(item, seen=[]):  # noqa: B006
    seen.append(item)
    return list(seen)


def scaled(value, factor=1):
    return value * factor


def set_function_state():
    decorated(), remember("parent")
    scaled.__defaults__, remember.mode = (10,), "fast"


def see_function_state():
    return decorated.calls, remember("child"), scaled(2), remember.mode


class Trainer:
    def step(self):
        return "plain"

    @property
    def name(self):
        return "old"


def loss():
    return 1


def set_patches_of_own_code():
    global loss
    step, first = Trainer.step, loss
    Trainer.step = lambda self: f"patched {step(self)}"
    Trainer.name, Trainer.make = property(lambda self: "new"), classmethod(lambda cls: cls())
    loss = lambda: first() + 1
    settings.double = functools.wraps(settings.double)(lambda value, double=settings.double: double(value) + 1)


def see_patches_of_own_code():
    return Trainer.make().step(), Trainer().name, loss(), settings.double(2)


def set_patches_of_libraries():
    dedent, forward = textwrap.dedent, torch.nn.Softsign.forward

    @functools.wraps(dedent)
    def shouting(text):
        return dedent(text).upper()

    class Braces(string.Template):
        delimiter = "%"

    textwrap.dedent, string.Template, builtins.project_helper = shouting, Braces, lambda: "builtin"
    torch.nn.Softsign.forward = lambda self, x: forward(self, x) * 2
    torch.Tensor.first = lambda self: self[0].item()


def see_patches_of_libraries():
    patched = torch.nn.Softsign()(torch.ones(1)).first()
    return textwrap.dedent(" a"), string.Template("%a").substitute(a=1), patched, project_helper()  # noqa: F821


CAPWORDS = string.capwords
PREFIX = ["import"]
if CAPWORDS.__module__ == "string":
    string.capwords = lambda text: PREFIX[0] + CAPWORDS(text)


def set_patch_made_by_the_import():
    PREFIX[0] = "main"


def see_patch_made_by_the_import():
    return string.capwords("a")


class Mode(enum.Enum):
    TRAIN, TEST = 1, 2


def set_enum_member():
    Mode.TEST.batch = 64


def see_enum_member():
    return Mode.TEST.batch


MODE, MISSING, CHOICE, FALLBACK = Mode.TRAIN, object(), None, {}


def pick(value=MISSING, other=dataclasses.MISSING):
    return value is MISSING, other is dataclasses.MISSING


def set_identities():
    global MODE, CHOICE
    MODE, CHOICE, FALLBACK["marker"] = Mode.TEST, (MISSING, CONFIG), [dataclasses.MISSING]


def see_identities():
    return MODE is Mode.TEST, CHOICE[0] is MISSING, CHOICE[1] is CONFIG, pick(), pick(None, FALLBACK["marker"][0])


FIRST = SECOND = {"v": 0}
THIRD, FOURTH = [], []


def set_aliases():
    global SECOND, FOURTH
    SECOND, FOURTH = {"v": 1}, THIRD
    THIRD.append(THIRD)


def see_aliases():
    return FIRST, SECOND, THIRD is FOURTH, THIRD[0] is THIRD


MEAN, TABLE, LAYER = torch.zeros(2), numpy.zeros(100_000), torch.nn.Linear(1, 1)
IS_CELL = __file__ == "<stdin>"


def set_tensors():
    MEAN.add_(1), TABLE.fill(2), torch.nn.init.constant_(LAYER.weight, 3), LAYER.eval()


def see_tensors():
    if not IS_CELL:  # a cell's function shares the tensors that it names, with or without `inherit`
        MEAN.add_(1)
    TABLE[0] += 1
    return MEAN.tolist(), TABLE[:2].tolist(), LAYER.weight.item(), LAYER.training


class Cache:
    def __init__(self):
        self.lock, self.items = threading.Lock(), {}


CACHE, LOCAL, WEAK = Cache(), threading.local(), weakref.WeakValueDictionary()


def set_objects_with_locks():
    CACHE.items["k"], LOCAL.user, WEAK["config"] = 1, "me", CONFIG


def see_objects_with_locks():
    with CACHE.lock:
        return CACHE.items, LOCAL.user, WEAK["config"] is CONFIG


@functools.singledispatch
def describe(value):
    return "object"


def set_single_dispatch():
    describe.register(int, lambda value: "int")


def see_single_dispatch():
    return describe(1), describe("")


@functools.lru_cache
def cached_rate():
    return settings.RATE


T = typing.TypeVar("T")
Pair, PATTERN = typing.Optional[tuple[T, T]], re.compile("a")  # noqa: UP045


class Box(abc.ABC, typing.Generic[T]):
    limit = 1

    @abc.abstractmethod
    def open(self): ...

    @functools.cached_property
    def size(self):
        return self.limit


def set_among_definitions():
    global PATTERN
    Box.limit, PATTERN = 2, re.compile("b")


def see_among_definitions():
    return Box.limit, sorted(Box.__abstractmethods__), PATTERN.pattern, cached_rate(), str(Pair)


STAGE = contextvars.ContextVar("stage", default="none")


def set_context_variable():
    STAGE.set("train")


def see_context_variable():
    return STAGE.get()


def set_module_imported_late():
    settings.OPTIONS = argparse.Namespace(depth=4)
    import reads_options

    reads_options.CALLS.append("parent")


def see_module_imported_late():
    import reads_options

    return reads_options.DEPTH, reads_options.CALLS


BACKEND = json


def set_module_as_value():
    global BACKEND
    BACKEND = decimal


def see_module_as_value():
    return BACKEND.__name__


class Noisy(Warning):
    pass


def set_python_settings():
    sys.setrecursionlimit(3456)
    warnings.simplefilter("error", Noisy)
    logging.addLevelName(25, "NOTICE")
    logging.getLogger("project.data").setLevel(25)
    logging.getLogger("project.data").addFilter(lambda record: "secret" not in record.msg)


def see_python_settings():
    log = logging.getLogger("project.data")
    try:
        warnings.warn("loud", Noisy, stacklevel=1)
    except Noisy:
        return (
            sys.getrecursionlimit(),
            logging.getLevelName(log.level),
            bool(log.filter(logging.makeLogRecord({"msg": "secret"}))),
        )
    return None


def set_torch_settings():
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.autograd.set_detect_anomaly(True)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True


def see_torch_settings():
    cudnn = torch.backends.cudnn
    precision = torch.get_float32_matmul_precision()
    return torch.ones(1).dtype, precision, torch.is_anomaly_enabled(), cudnn.benchmark, cudnn.deterministic


GENERATOR, SHUFFLER = numpy.random.default_rng(), random.Random()


def set_random_streams():
    torch.manual_seed(1), numpy.random.seed(2)
    torch.rand(3), numpy.random.rand()


def see_random_streams():
    return torch.rand(1).item(), numpy.random.rand(), GENERATOR.random(), SHUFFLER.random()


OBSERVERS = {name.removeprefix("see_"): value for name, value in list(globals().items()) if name.startswith("see_")}


def see_all(*_):
    seen = {}
    for name, see in OBSERVERS.items():
        try:
            seen[name] = repr(see())
        except Exception as error:
            seen[name] = f"raised {error!r}"
    return seen


def change_all():
    for name in OBSERVERS:
        globals()[f"set_{name}"]()
