"""Loads the support for another library, built in or from a plug-in, once that library matters."""

from __future__ import annotations

import contextvars
import functools
import importlib
import importlib.metadata
import os
import pkgutil
from collections.abc import Callable

from spawnsafe._project.origin import is_project

GROUP = "spawnsafe.plugins"

# The error of each plug-in or integration that could not be loaded, by its name. A launch's warning lists them.
failures: dict[str, Exception] = {}
# The packages whose support this thread is loading now.
loading: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("loading", default=())


def supported_packages() -> frozenset[str]:
    """Return the top-level packages that have an integration or a plug-in. Nothing is imported."""
    return frozenset(_loaders())


def activate(package: str) -> None:
    """Register the reducers and state of a top-level package that has been imported. This never raises."""
    if package in _loaders() and package not in loading.get():
        _load(package)


@functools.cache
def _load(package: str) -> None:
    token = loading.set((*loading.get(), package))
    try:
        for name, loader in _loaders()[package].items():
            try:
                loader()
            except Exception as error:
                failures[name] = error
    finally:
        loading.reset(token)


@functools.cache
def _loaders() -> dict[str, dict[str, Callable[[], object]]]:
    """Map each package to its loaders, by name. Plug-ins come last, so that they overrule an integration."""
    found: dict[str, dict[str, Callable[[], object]]] = {}
    for module in pkgutil.iter_modules([os.path.join(os.path.dirname(__file__), os.pardir, "_integrations")]):
        name = f"spawnsafe._integrations.{module.name}"
        found[module.name] = {name: functools.partial(_import_integration, name, module.name)}
    try:
        entries = importlib.metadata.entry_points(group=GROUP)
    except Exception as error:  # some installed package has damaged metadata
        failures[f"the entry points of {GROUP}"] = error
        return found
    for entry in entries:
        found.setdefault(entry.name, {})[f"{entry.value}, for {entry.name}"] = functools.partial(_run, entry)
    return found


def _import_integration(name: str, package: str) -> None:
    try:
        importlib.import_module(name)
    except Exception:
        # The project may have a module of its own that is called `tables` or `gin`.
        if not is_project(package):
            raise


def _run(entry: importlib.metadata.EntryPoint) -> None:
    entry.load()()
