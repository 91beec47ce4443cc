"""Hydra: with `inherit`, a child has the running job's configuration and the config store."""

from __future__ import annotations

import sys

from spawnsafe._integrations import set_entry
from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    if (module := sys.modules.get("hydra.core.singleton")) is None:
        return providers.Parts()
    # The registry of plug-ins makes itself again on first use.
    singletons = ((cls, each) for cls, each in module.Singleton._instances.items() if cls.__name__ != "Plugins")
    table = "hydra.core.singleton:Singleton._instances"
    return providers.Parts({cls.__name__: Call(set_entry, table, cls, instance) for cls, instance in singletons})


providers.register_parts("hydra", _capture)
