"""OmegaConf: with `inherit`, a child has the parent's resolvers, such as `${hydra:...}`."""

from __future__ import annotations

import importlib
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    added = {name: resolver for name, resolver in _resolvers().items() if not name.startswith("oc.")}
    return providers.Parts({f"resolver {name}": Call(_set_resolver, name, each) for name, each in added.items()})


def _resolvers() -> dict[str, Any]:
    return importlib.import_module("omegaconf.basecontainer").BaseContainer._resolvers


def _set_resolver(name: str, resolver: Any) -> None:
    _resolvers()[name] = resolver


providers.register_parts("omegaconf", _capture)
