"""pandas: a read-only `HDFStore` is opened again. Its constructor has to run, because that imports PyTables.

With the parent's state, a frame or series keeps the attributes that the program has put on it.
"""

from __future__ import annotations

from typing import Any

import pandas

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction
from spawnsafe._pickling.reducers.subclasses import with_attributes


@reopening.reopens(pandas.HDFStore, subclasses=True)
def _store(store: Any, converter: Converter) -> Call | None:
    if not store.is_open:
        return None
    from spawnsafe._integrations.tables import path_and_options

    path, options = path_and_options(store._handle, converter)
    return Call(reopening.construct, type(store), pandas.HDFStore, (path, "r"), options)


def _table(table: Any, converter: Converter) -> Reduction:
    base = pandas.DataFrame if isinstance(table, pandas.DataFrame) else pandas.Series
    added = {name: value for name, value in vars(table).items() if not name.startswith("_") and not hasattr(base, name)}
    if not added or reopening.user_pickles(type(table), base, converter):
        return NotImplemented
    return with_attributes(table, added, converter)


registry.register_conversion(pandas.DataFrame, _table, subclasses=True)
registry.register_conversion(pandas.Series, _table, subclasses=True)
