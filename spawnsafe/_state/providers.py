"""State that a pair of functions carries: one captures it in the parent, and one restores it in a child."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from spawnsafe import _plugins


class Provider(NamedTuple):
    capture: Callable[[], Any]
    restore: Callable[[Any], object]
    # Whether a child registers it by itself, as it does for a plug-in.
    from_plugin: bool


class Parts(dict[str, Any]):
    """What a built-in provider captures if its state has parts, by name. Each is restored, or fails, by itself."""


_providers: dict[str, Provider] = {}


def register_state(name: str, capture: Callable[[], Any], restore: Callable[[Any], object]) -> None:
    """Add a provider, or replace the one that has this name."""
    if not (isinstance(name, str) and name.strip() and callable(capture) and callable(restore)):
        raise TypeError(
            'register_state() takes a name and two functions: register_state("level", get_level, set_level)'
        )
    from_plugin = bool(_plugins.loading.get())
    # A plug-in is loaded late, and must not replace what the user registered before.
    if not from_plugin or name not in _providers or _providers[name].from_plugin:
        _providers[name] = Provider(capture, restore, from_plugin)


def active() -> dict[str, Provider]:
    """Return the providers of the libraries that have been imported, and then the user's."""
    for package in sorted(_plugins.supported_packages() & sys.modules.keys()):
        _plugins.activate(package)
    return dict(sorted(_providers.items(), key=lambda item: not item[1].from_plugin))
