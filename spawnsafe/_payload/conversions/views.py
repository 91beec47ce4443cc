"""Views of a dictionary, which stay views of the dictionary that travels with them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import Any

from spawnsafe import _rebuild, _upstream
from spawnsafe._payload.call import Reduction, labelled
from spawnsafe._payload.converter import Conversion, Converter


def _view(base: type, kind: str, view: Any, converter: Converter) -> Reduction:
    converter.note("view", view)
    return _rebuild.dict_view, (base, kind, labelled(".mapping", _upstream.viewed_mapping(view)))


BY_TYPE: dict[type, Conversion] = {
    type(getattr(base(), kind)()): functools.partial(_view, base, kind)
    for base in (dict, OrderedDict)
    for kind in ("keys", "values", "items")
}
