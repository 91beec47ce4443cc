"""The vocabulary of conversions: a call made while loading, and a refusal."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from spawnsafe import _rebuild

# What `__reduce__` returns, or NotImplemented to leave an object to pickle.
Reduction = Any


class Call:
    """Loads as `function(*args)`. In a path, `label` stands for the last argument."""

    __slots__ = ("args", "function", "label")

    def __init__(self, function: Callable[..., Any], *args: Any, label: str | None = None) -> None:
        self.function, self.args, self.label = function, args, label

    @property
    def name(self) -> str:
        """What to call a step where no path leads up to it."""
        label = self.label or ""
        return f"<{type(self.args[0]).__name__}>{label}" if label.startswith(".") else label

    def __reduce__(self) -> Reduction:
        return self.function, self.args


def labelled(label: str, value: Any) -> Call:
    return Call(_rebuild.last, value, label=label)


def then(function: Callable[..., Any], args: tuple[Any, ...], setter: Callable[..., Any], state: Any) -> Reduction:
    """Make an object, and only then load its state, which may therefore refer back to it."""
    return function, args, state, None, None, setter


class Unsendable(pickle.PicklingError):
    """Raised by a conversion that knows a copy would not mean what the original means."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"cannot send this object: {kind}")
        self.kind = kind
