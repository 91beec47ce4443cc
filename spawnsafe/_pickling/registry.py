"""What users, plug-ins and integrations have registered for a class. It overrules the built-in reducers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from spawnsafe._base.inspection import namespace_of
from spawnsafe._pickling import hosts, plugins
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, first_of


class AcrossFork(NamedTuple):
    """Whether a forked child can use its inherited copy of an object."""

    safe: bool
    # The file on which a safe object keeps one descriptor, if it does.
    path: str | None = None


class _Entry(NamedTuple):
    function: Callable[..., Any]
    subclasses: bool


_user_reducers: dict[type | str, _Entry] = {}
_plugin_reducers: dict[type | str, _Entry] = {}
_conversions: dict[type | str, _Entry] = {}
_fork_rules: dict[type | str, _Entry] = {}
_fingerprints: dict[type | str, _Entry] = {}


def register(cls: type, reducer: Callable[[Any], Reduction], subclasses: bool = False) -> None:
    """Add a reducer that returns what `__reduce__` would."""
    # A plug-in is loaded late, and must not replace what the user registered before.
    is_users = not plugins.loading.get() and _package(cls) != "spawnsafe"
    (_user_reducers if is_users else _plugin_reducers)[cls] = _Entry(reducer, subclasses)


def register_conversion(cls: type | str, conversion: Conversion, subclasses: bool = False) -> None:
    """Add an integration's reducer. It sees the destination, and NotImplemented leaves the object to the next one.

    A class in a module that may not have been imported is given by its full name.
    """
    _conversions[cls] = _Entry(conversion, subclasses)


def register_fork_rule(cls: type, rule: Callable[[Any], AcrossFork | None]) -> None:
    """Tell the fork gate about a class and its subclasses. None leaves an object to the general rules."""
    _fork_rules[cls] = _Entry(rule, subclasses=True)


def register_fingerprint(cls: type, describe: Callable[[Any], object]) -> None:
    """Say what tells one handle from another, so that a child keeps its import's only if that is like the parent's."""
    _fingerprints[cls] = _Entry(describe, subclasses=True)


def find(cls: type, converter: Converter, built_in: Conversion | None = None) -> Conversion | None:
    """Return the way to send instances of a class: what is registered for it, and then `built_in`."""
    if not converter.conversions:  # the first class of this pass
        hosts.activate_hosts()
        if converter.destination.is_child:
            _send_user_reducers(converter)
    _activate(cls)
    reducers = (*_matching(cls, _user_reducers), *_matching(cls, _plugin_reducers))
    registered = [functools.partial(_use_reducer, reducer) for reducer in reducers]
    return first_of(*registered, *_matching(cls, _conversions), built_in)


def fork_rule(cls: type) -> Callable[[Any], AcrossFork | None] | None:
    """Return the rule for instances of a class in a forked child, if an integration has one."""
    _activate(cls)
    return next(_matching(cls, _fork_rules), None)


def fingerprint(obj: Any) -> Callable[[Any], object] | None:
    """Return the function that describes an object, if an integration has one."""
    return _fingerprint(type(obj))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _fingerprint(cls: type) -> Callable[[Any], object] | None:
    _activate(cls)
    return next(_matching(cls, _fingerprints), None)


def full_name(cls: Any) -> str:
    return f"{getattr(cls, '__module__', '')}.{cls.__qualname__}"


def _activate(cls: type) -> None:
    for base in cls.__mro__:
        plugins.activate(_package(base))
    # A native class often names a private module or none at all: lmdb's Environment says "builtins".
    for package in plugins.supported_packages():
        exported = namespace_of(sys.modules.get(package))
        if any(exported.get(base.__name__) is base for base in cls.__mro__):
            plugins.activate(package)


def _package(cls: type) -> str:
    return full_name(cls).partition(".")[0]


def _matching(cls: type, table: dict[type | str, _Entry]) -> Iterator[Callable[..., Any]]:
    for base in cls.__mro__:
        if (entry := table.get(base) or table.get(full_name(base))) and (base is cls or entry.subclasses):
            yield entry.function


def _send_user_reducers(converter: Converter) -> None:
    """A child needs them for its results and its own children. It loads plug-ins by itself."""
    for cls, entry in list(_user_reducers.items()):
        converter.add_optional([Call(_register_again, (cls, *entry), label=f"<reducer of {full_name(cls)}>")])


def _register_again(arguments: tuple[Any, ...]) -> None:
    register(*arguments)


def _use_reducer(reducer: Callable[[Any], Reduction], obj: Any, converter: Converter) -> Reduction:
    reduction = converter.ask(obj, reducer)
    if reduction is not NotImplemented:
        converter.note("registered-reducer", obj)
    return reduction
