"""pandas: a read-only `HDFStore` is opened again. Its constructor has to run, because that imports PyTables."""

from __future__ import annotations

from typing import Any

import pandas

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter


@reopening.reopens(pandas.HDFStore, subclasses=True)
def _store(store: Any, converter: Converter) -> Call | None:
    if not store.is_open:
        return None
    from spawnsafe._integrations.tables import path_and_options

    path, options = path_and_options(store._handle, converter)
    return Call(reopening.construct, type(store), pandas.HDFStore, (path, "r"), options)
