"""Support for other libraries: one file each, named after the library's top-level package.

`plugins.activate` imports a file when its library matters, and the import registers what the file offers.
"""

import pkgutil
from typing import Any


def set_entry(table: str, key: Any, value: Any) -> None:
    """Add to a library's registry, which is given as "module:attribute". This imports the module."""
    pkgutil.resolve_name(table)[key] = value
