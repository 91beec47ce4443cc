"""Python's warning filters, in a form that a child can take on without importing anything."""

from __future__ import annotations

import sys
import warnings
from typing import Any


def capture() -> list[tuple[Any, ...]]:
    """Return the warning filters. A category goes as its name, so that no child imports a library for it."""
    return [
        (action, message, _category_name(category), module, line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


class _NamedCategory(type):
    """The class of a stand-in for a warning category that this process has not imported."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_category_name(base) == _category_name(cls) for base in subclass.__mro__)


def _category_name(category: type) -> tuple[str, str]:
    return category.__module__.replace("__mp_main__", "__main__"), category.__qualname__


def _category(module: str, qualname: str) -> type:
    found = vars(sys.modules[module]).get(qualname) if module in sys.modules else None
    names = {"__module__": module, "__qualname__": qualname}
    return found if isinstance(found, type) else _NamedCategory(qualname.rpartition(".")[2], (Warning,), names)


def restore(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(  # type: ignore[attr-defined]
        (action, message, _category(*category), module, line) for action, message, category, module, line in filters
    )
