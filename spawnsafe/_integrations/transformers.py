"""Transformers: with `inherit`, a child has what the parent has registered with the `Auto*` classes."""

from __future__ import annotations

import sys
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import instance_dict, namespace_of
from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    parts = providers.Parts()
    for module in [name for name in list(sys.modules) if name.startswith("transformers.models.auto.")]:
        for name, table in list(namespace_of(sys.modules[module]).items()):
            if name.endswith("_MAPPING") or name.startswith("REGISTERED_"):
                for key, value in _additions(name, table).items():
                    parts[f"{name}[{getattr(key, '__name__', key)}]"] = Call(_add, module, name, key, value)
    return parts


def _additions(name: str, table: Any) -> dict[Any, Any]:
    """Return the dictionary in which a table keeps what has been registered."""
    return table if name.startswith("REGISTERED_") else instance_dict(table).get("_extra_content", {})


def _add(module: str, name: str, key: Any, value: Any) -> None:
    _additions(name, _rebuild.imported_global(module, name))[key] = value


providers.register_parts("transformers", _capture)
