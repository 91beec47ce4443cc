"""Gymnasium: with `inherit`, a child can make every environment that the parent has registered."""

from __future__ import annotations

from typing import Any

import gymnasium

from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    return providers.Parts({name: Call(_register, name, spec) for name, spec in gymnasium.registry.items()})


def _register(name: str, spec: Any) -> None:
    gymnasium.registry[name] = spec


providers.register_parts("gymnasium", _capture)
