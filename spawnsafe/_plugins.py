"""Loads the support for another library, built in or from a plug-in, once that library matters."""

from __future__ import annotations

import functools
import importlib
import importlib.util


@functools.cache
def activate(package: str) -> None:
    """Register the reducers and state of a top-level package that has been imported."""
    integration = f"spawnsafe._integrations.{package}"
    if package.isidentifier() and not package.startswith("__") and importlib.util.find_spec(integration):
        importlib.import_module(integration)
