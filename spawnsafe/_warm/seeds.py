"""Notices what imports do to random streams, which forked children would otherwise have in common."""

from __future__ import annotations

import contextlib
import gc
import pickle
import random
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from spawnsafe._state.random_streams import renew


def global_seeds() -> object:
    """Return a value that changes if `random`, NumPy or torch is seeded, but not for a few numbers drawn."""
    random.random()  # the first number after a seed makes a new block of state, and the next hundreds don't
    return _seeds()


def were_seeded(before: object) -> bool:
    return _seeds() != before


def _seeds() -> object:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    return random.getstate()[1][:-1], numpy and numpy.get_state()[1].tobytes(), torch and torch.initial_seed()


class UnseededGenerators:
    """The generators that imports have seeded from the system, as `default_rng()` and `random.Random()` do."""

    def __init__(self) -> None:
        self._python: dict[int, random.Random] = {}
        self._numpy: list[tuple[Any, int]] = []  # each with the entropy that it was seeded with

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        numpy: Any = sys.modules.get("numpy.random.bit_generator")
        seed, setstate = random.Random.seed, random.Random.setstate
        randbits, drawn = getattr(numpy, "randbits", None), []

        def recording_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._python.pop(id(generator), None)
            if a is None:
                self._python[id(generator)] = generator
            seed(generator, a, version)

        def recording_setstate(generator: random.Random, state: Any) -> None:
            self._python.pop(id(generator), None)
            setstate(generator, state)

        def recording_randbits(count: int) -> int:
            drawn.append(randbits(count))  # type: ignore[misc]
            return drawn[-1]

        random.Random.seed, random.Random.setstate = recording_seed, recording_setstate  # type: ignore[method-assign, assignment]
        if randbits:
            numpy.randbits = recording_randbits
        try:
            yield
        finally:
            random.Random.seed, random.Random.setstate = seed, setstate  # type: ignore[method-assign]
            if randbits:
                numpy.randbits = randbits
        for obj in gc.get_objects() if drawn else ():
            if issubclass(type(obj), numpy.BitGenerator):
                entropy = getattr(getattr(obj, "seed_seq", None), "entropy", None)
                if type(entropy) is int and entropy in drawn:
                    self._numpy.append((obj, entropy))

    def forget_restored(self) -> None:
        """Forget NumPy's generators that have been given a state since they were seeded, as unpickling does."""
        self._numpy = [(each, entropy) for each, entropy in self._numpy if _is_as_seeded(each, entropy)]

    def reseed(self) -> None:
        """Give a forked child its own streams: these, NumPy's and torch's. `random` sees to its own."""
        renew()
        for generator in self._python.values():
            generator.seed()
        self._numpy = [(each, secrets.randbits(128)) for each, _ in self._numpy]
        for bit_generator, entropy in self._numpy:
            bit_generator.__init__(entropy)


def _is_as_seeded(bit_generator: Any, entropy: int) -> bool:
    return pickle.dumps(bit_generator.state) == pickle.dumps(type(bit_generator)(entropy).state)
