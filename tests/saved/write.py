"""Writes a sample of the current format. Run it once for each new format, and keep all the earlier files.

Format 1 is in two files because bytecode ties a file to one Python version, and the rest must load on all.
"""

import collections
import functools
import queue
import sys
import threading
import types
import weakref
from pathlib import Path

import torch

import spawnsafe
from spawnsafe._rebuild import FORMAT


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


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    spawnsafe.save(data(), folder / f"format{FORMAT}-data.pt")
    spawnsafe.save(code(), folder / f"format{FORMAT}-code-{sys.implementation.cache_tag}.pt")
