"""Hydra: with `inherit`, a child has the running job's configuration and the config store."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    if (module := sys.modules.get("hydra.core.singleton")) is None:
        return providers.Parts()
    # The registry of plug-ins makes itself again on first use.
    singletons = (each for each in module.Singleton._instances.values() if type(each).__name__ != "Plugins")
    return providers.Parts({type(each).__name__: Call(_set_singleton, each) for each in singletons})


def _set_singleton(instance: Any) -> None:
    importlib.import_module("hydra.core.singleton").Singleton._instances[type(instance)] = instance


providers.register_parts("hydra", _capture)
