"""Pillow: a child with the parent's state accepts the same truncated and very large images.

It also gets what the pickles of an image and of a font in memory drop.
"""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction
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


def _image(image: Any, converter: Converter) -> Reduction:
    has_alpha = getattr(image.palette, "mode", None) == "RGBA"
    if not (converter.is_like_fork and has_alpha) or reopening.user_pickles(
        type(image), sys.modules["PIL.Image"].Image, converter
    ):
        return NotImplemented
    return _with_palette, (type(image), image.__getstate__(), image.getpalette("RGBA"))


def _with_palette(cls: Any, state: Any, palette: list[int]) -> Any:
    (image := cls.__new__(cls)).__setstate__(state)
    image.putpalette(palette, "RGBA")
    return image


def _font(font: Any, converter: Converter) -> Reduction:
    """Its pickle holds the stream that it has read to the end."""
    if not (converter.is_like_fork and hasattr(font, "font_bytes")):
        return NotImplemented
    return type(font), (io.BytesIO(font.font_bytes), font.size, font.index, font.encoding, font.layout_engine)


providers.register_parts("PIL", _capture)
registry.register_conversion("PIL.Image.Image", _image, subclasses=True)
registry.register_conversion("PIL.ImageFont.FreeTypeFont", _font)
