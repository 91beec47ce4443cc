"""pandas: a read-only `HDFStore` is opened again. Its constructor has to run, because that imports PyTables.

With the parent's state, children have its options, and a frame or series keeps the attributes that it was given.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction
from spawnsafe._pickling.reducers.subclasses import with_attributes
from spawnsafe._state import providers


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


def _options(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if type(value) is dict:
            yield from _options(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _capture() -> providers.Parts:
    """Take only what has changed, or each child would import pandas."""
    # The public getters warn of each deprecated option, and don't tell the defaults.
    options, default = _options(pandas.options.d), pandas._config.config.get_default_val
    return providers.Parts({key: Call(_set, key, value) for key, value in options if value != default(key)})


def _set(option: str, value: Any) -> None:
    if pandas.get_option(option) != value:
        pandas.set_option(option, value)


providers.register_parts("pandas", _capture)
registry.register_conversion(pandas.DataFrame, _table, subclasses=True)
registry.register_conversion(pandas.Series, _table, subclasses=True)
