"""The global random streams. Children continue them if the parent has seeded one, and otherwise have their own."""

from __future__ import annotations

import functools
import importlib
import random
import sys
from collections.abc import Callable
from typing import Any

from spawnsafe._upstream import torch_internals

_MODULES = ("random", "numpy.random", "torch")


def capture(for_ranks: bool) -> dict[str, Callable[[], None]]:
    """Return the functions that make a child continue the streams, by the names that a report gives them."""
    return current(with_python=for_ranks) if seeded() else {}  # a forked worker gets a new stream from `random`


def current(with_python: bool = False) -> dict[str, Callable[[], None]]:
    found: dict[str, Callable[[], None]] = {}
    if with_python:
        found["random.seed"] = functools.partial(_set_python_stream, random.getstate())
    if numpy := sys.modules.get("numpy.random"):
        found["numpy.random.seed"] = functools.partial(_set_numpy_stream, numpy.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        state = bytes(torch_internals.storage_memory(torch.get_rng_state().untyped_storage()))
        found["torch.manual_seed"] = functools.partial(_set_torch_stream, torch.initial_seed(), state)
    return found


def seeded() -> list[str]:
    """Return the names of the global generators that have evidently been given a seed."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    found = ["torch.manual_seed"] if torch and torch_internals.was_seeded() else []
    generator = numpy.get_bit_generator() if numpy and hasattr(numpy, "get_bit_generator") else None
    # `numpy.random.seed` drops the seed sequence.
    return found + ["numpy.random.seed"] * (getattr(generator, "_seed_seq", True) is None)


def global_generators() -> list[Any]:
    """Return the generators behind the functions of `random`, NumPy and torch, or None for one not imported."""
    python, numpy, torch = map(sys.modules.get, _MODULES)
    return [python and python.random.__self__, numpy and numpy.rand.__self__, torch and torch.default_generator]


def by_name(generator: Any) -> Any:
    """Reduce a global generator to the child's own, which gets seeded. `from random import uniform` holds one."""
    found = (index for index, each in enumerate(global_generators()) if each is generator)
    return next(((_global_generator, (index,)) for index in found), NotImplemented)


def _global_generator(index: int) -> Any:
    importlib.import_module(_MODULES[index])
    return global_generators()[index]


def renew() -> None:
    """Give a forked child its own streams of torch and NumPy, as `random` gives itself, without looking seeded."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy := sys.modules.get("numpy.random"):
        new = getattr(numpy, numpy.get_state(legacy=False)["bit_generator"])()
        numpy.set_state(numpy.RandomState(new).get_state(legacy=False))


def _set_python_stream(state: Any) -> None:
    random.setstate(state)


def _set_numpy_stream(state: dict[str, Any]) -> None:
    numpy = importlib.import_module("numpy.random")
    if state["bit_generator"] != numpy.get_state(legacy=False)["bit_generator"]:
        numpy.set_bit_generator(getattr(numpy, state["bit_generator"])())
    numpy.set_state(state)


def _set_torch_stream(seed: int, state: bytes) -> None:
    import torch

    torch.manual_seed(seed)  # for the devices, which take it when they start
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
