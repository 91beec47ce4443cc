"""Views of a dictionary, which stay views of the dictionary that travels with them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, labelled
from spawnsafe._upstream import python_internals


def _view(base: type, kind: str, view: Any, converter: Converter) -> Reduction:
    converter.note("view", view)
    return _rebuild.dict_view, (base, kind, labelled(".mapping", python_internals.viewed_mapping(view)))


BY_TYPE: dict[type, Conversion] = {
    type(getattr(base(), kind)()): functools.partial(_view, base, kind)
    for base in (dict, OrderedDict)
    for kind in ("keys", "values", "items")
}
