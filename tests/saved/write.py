"""Writes the samples of the current format.

    cd tests/saved && python -c "import runpy; runpy.run_path('write.py', run_name='__main__')" .

Run it once for each new format, and keep all the earlier files. It never replaces one. Saved code holds its file's
name, so runpy keeps the clone's path out of the samples, and the system's own Python a home folder's.
Samples with code have files of their own, because bytecode ties a file to one Python version.
"""

import abc
import collections
import dataclasses
import enum
import functools
import os
import pickle
import queue
import sys
import threading
import types
import typing
import weakref
import xml.dom
from pathlib import Path

import torch

import spawnsafe
from spawnsafe._rebuild import FORMAT

SCALE, UNSET = 3, object()


def data():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 2.0)
    layer.weight.owner = weakref.ref(layer)
    mapping, waiting, local, deep = collections.OrderedDict(a=1), queue.SimpleQueue(), threading.local(), None
    waiting.put("item")
    local.value = 3
    for _ in range(700):
        deep = [deep]
    return {
        "layer": layer,
        "tied": layer.weight.data[0],
        "weak": [weakref.proxy(layer), weakref.WeakMethod(layer.forward), weakref.WeakKeyDictionary({layer: 1})],
        "dead": weakref.ref(set()),
        "views": [mapping, mapping.keys(), types.MappingProxyType(mapping)],
        "threads": [threading.Lock(), threading.RLock(), waiting, local],
        "module": collections,
        "stream": sys.stderr,
        "deep": deep,
    }


def code():
    offset = 1

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Missing(Exception):
        def __init__(self, shard, attempts):
            super().__init__(f"{shard}/{attempts}")

    return {
        "closure": lambda x: x + offset,
        "cached": functools.cache(lambda x: x * 2),
        "portable": spawnsafe.portable(lambda: "portable"),
        "wrapper": Wrapper("text"),
        "error": Missing(1, 2),
    }


def more_data():
    with open(os.devnull) as closed:
        pass
    variable = typing.TypeVar("variable", bound=int)
    return {
        "closed": closed,
        "builtin type": types.FunctionType,
        "cells": [types.CellType(1), types.CellType()],
        "type variable": variable,
    }


def double(x, times: int = 2):
    return x * times


def scripts():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 2.0)
    module = torch.jit.script(layer)
    traced = torch.jit.trace(torch.nn.Sequential(layer), torch.ones(1))
    traced.label = "kept"
    return {
        "module": module,
        "weight": module.weight,
        "function": torch.jit.script(double),
        "without defaults": torch.jit.trace(lambda x: x + 1, torch.ones(1)),
        "child": getattr(traced, "0"),
        "traced": traced,
    }


def more_code():
    class Planet(enum.Enum):
        EARTH = 6

        def __init__(self, mass):
            self.mass = mass

    @dataclasses.dataclass
    class Config:
        rate: float = 0.5

    class Base(abc.ABC):
        def __init_subclass__(cls, key):
            cls.key = key

        @abc.abstractmethod
        def size(self): ...

    class Keyed(Base, key="k"):
        size = property(lambda self: 1)

    class Options(dict):
        def __init__(self):
            self.__dict__ = self

    class Tagged(torch.Tensor): ...

    options, plugin = Options(), types.ModuleType("plugin")
    options.rate, plugin.VALUE = 1, 4
    return {
        "enum": Planet.EARTH,
        "dataclass": Config(),
        "keyed": Keyed(),
        "options": options,
        "tensor": torch.ones(1).as_subclass(Tagged),
        "module": plugin,
        "globals": lambda given=UNSET: (SCALE, given is UNSET, xml.dom.__name__),
        "per process": spawnsafe.per_process(lambda: [SCALE]),
        "pair": collections.namedtuple("Pair", "a b")(1, 2),
    }


def compiled():
    return torch.compile(lambda x: x + 1, backend="eager")


def portable():
    file, dead = open(os.devnull), weakref.proxy(set())
    return spawnsafe.portable(lambda: (file.read(), type(dead)))


if __name__ == "__main__":
    for make in (data, more_data, scripts, code, more_code, compiled, portable):
        python = "" if make in (data, more_data, scripts) else f"-{sys.implementation.cache_tag}"
        stem = Path(sys.argv[1], f"format{FORMAT}-{make.__name__.replace('_', '-')}{python}")
        if make is portable:
            if not stem.with_suffix(".pkl").exists():
                stem.with_suffix(".pkl").write_bytes(pickle.dumps(make()))
        elif not stem.with_suffix(".pt").exists():
            spawnsafe.save(make(), stem.with_suffix(".pt"))
