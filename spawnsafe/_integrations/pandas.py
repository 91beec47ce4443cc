"""pandas: a read-only `HDFStore` is opened again. Its constructor has to run, because that imports PyTables."""

from __future__ import annotations

from typing import Any

import pandas

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter


@reopening.reopens(pandas.HDFStore, subclasses=True)
def _store(store: Any, converter: Converter) -> Call | None:
    if not store.is_open or store._handle.mode != "r":
        return None
    path = reopening.same_file(reopening.path_of_name(store.filename, converter))
    return Call(reopening.construct, type(store), pandas.HDFStore, (path, "r"), {})
