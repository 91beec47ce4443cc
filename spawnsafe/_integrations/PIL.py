"""Pillow: with `inherit`, a child accepts the same truncated and very large images as the parent."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers

_DEFAULTS = [
    ("PIL.Image", "MAX_IMAGE_PIXELS", 2**30 // 4 // 3),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", 2**20),
]


def _capture() -> providers.Parts:
    """Take only what has changed, or each child would import Pillow."""
    changed = {}
    for module, name, default in _DEFAULTS:
        if (value := getattr(sys.modules.get(module), name, default)) != default:
            changed[name] = Call(_restore, module, name, value)
    return providers.Parts(changed)


def _restore(module: str, name: str, value: Any) -> None:
    setattr(importlib.import_module(module), name, value)


providers.register_parts("PIL", _capture)
