"""Gymnasium: with `inherit`, a child can make every environment that the parent has registered."""

from __future__ import annotations

import gymnasium

from spawnsafe._integrations import set_entry
from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    specs = gymnasium.registry.items()
    return providers.Parts({name: Call(set_entry, "gymnasium:registry", name, spec) for name, spec in specs})


providers.register_parts("gymnasium", _capture)
