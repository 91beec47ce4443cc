"""Support for other libraries: one file each, named after the library's top-level package.

`plugins.activate` imports a file when its library matters, and the import registers what the file offers.
"""

import pickle
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._project.modules import when_imported


def set_entry(table: str, key: Any, value: Any) -> None:
    """Add to a library's registry, which is given as "module:attribute". This imports the module."""
    pkgutil.resolve_name(table)[key] = value


def after_import(module: str, restore: Callable[[Any, Any], object], settings: Any) -> Call:
    """Return the step that calls `restore(module, settings)` once a child has that module, which may be never."""
    return Call(_wait_for, module, restore, pickle.dumps(settings))


def _wait_for(module: str, restore: Callable[[Any, Any], object], settings: bytes) -> None:
    when_imported([module], lambda name: restore(sys.modules[name], pickle.loads(settings)))
