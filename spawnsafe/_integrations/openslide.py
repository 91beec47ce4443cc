"""OpenSlide: a whole-slide image is opened again."""

from __future__ import annotations

from typing import Any

import openslide

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter


@reopening.reopens(openslide.OpenSlide, subclasses=True)
def _slide(slide: Any, converter: Converter) -> Call:
    # A slide opens its file anew for each read.
    path = reopening.same_file(reopening.path_of_name(slide._filename, converter, kept_open=False))
    return Call(reopening.construct, type(slide), openslide.OpenSlide, (path,), {})
