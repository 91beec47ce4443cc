"""State that a pair of functions carries: one captures it in the parent, and one restores it in a child."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from spawnsafe import _rebuild
from spawnsafe._pickling import plugins
from spawnsafe._pickling.converter import Call


class Parts(dict[str, Call]):
    """What a built-in provider captures: calls for the child to make, by name. Each may fail by itself."""

    def __init__(self, *args: Any, **kwargs: Call) -> None:
        super().__init__(*args, **kwargs)
        self.counterparts: dict[int, tuple[object, Call]] = {}
        # The streams, with their paths, that children will write to as well.
        self.log_files: list[tuple[Any, str]] = []

    def per_process(self, obj: object, find: Callable[[], object]) -> None:
        """Make every reference to an object arrive as what `find()` returns in the child."""
        self.counterparts[id(obj)] = obj, Call(find)


class Provider(NamedTuple):
    capture: Callable[[], Any]
    restore: Callable[[Any], object]
    # The package whose integration or plug-in has registered it. A child then registers it by itself.
    package: str | None


_providers: dict[str, Provider] = {}


def register_state(name: str, capture: Callable[[], Any], restore: Callable[[Any], object]) -> None:
    """Add a provider, or replace the one that has this name."""
    if not (isinstance(name, str) and name.strip() and callable(capture) and callable(restore)):
        raise TypeError(
            'register_state() takes a name and two functions: register_state("level", get_level, set_level)'
        )
    package = next(reversed(plugins.loading.get()), None)
    # A plug-in is loaded late, and must not replace what the user registered before.
    if not package or name not in _providers or _providers[name].package:
        _providers[name] = Provider(capture, restore, package)


def register_parts(package: str, capture: Callable[[], Parts]) -> None:
    """Add the provider of a built-in integration."""
    _providers.setdefault(package, Provider(capture, _rebuild.ignore, package))


def restore_or_exit(name: str, restore: Callable[[Any], object], state: Any) -> None:
    """End the child if a provider fails. An Exception would only be warned of, and its text may hold a value."""
    try:
        restore(state)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} at {last.filename}:{last.lineno}"
        raise SystemExit(f"spawnsafe: restoring the state {name!r} has raised {cause}") from None


def active() -> dict[str, Provider]:
    """Return the providers of the libraries that have been imported, and then the user's."""
    for package in sorted(plugins.supported_packages() & sys.modules.keys()):
        plugins.activate(package)
    return dict(sorted(_providers.items(), key=lambda item: not item[1].package))
