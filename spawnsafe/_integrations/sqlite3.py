"""SQLite: a read-only connection, and an idle cursor of one, are opened again."""

from __future__ import annotations

import contextlib
import gc
import sqlite3
from pathlib import Path
from typing import Any

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable

_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level")
# The settings that a connection keeps, and its file does not.
_PRAGMAS = """
    analysis_limit automatic_index busy_timeout cache_size cell_size_check foreign_keys full_column_names mmap_size
    query_only read_uncommitted recursive_triggers reverse_unordered_selects short_column_names temp_store threads
    trusted_schema writable_schema
""".split()  # noqa: SIM905
# What a program can add to a connection, and another connection would lack.
_ADDITIONS = (
    "select name, narg from pragma_function_list where not builtin",
    "select name from pragma_collation_list",
    "select name from pragma_module_list where name not like 'pragma%' and name not like 'json%'",
    "select name from sqlite_temp_master",
)


@reopening.reopens(sqlite3.Connection, subclasses=True)
def _connection(connection: sqlite3.Connection, converter: Converter) -> Call | None:
    try:
        connection.total_changes  # noqa: B018
    except sqlite3.ProgrammingError:
        return Call(reopening.closed, Call(sqlite3.connect, ":memory:"))
    files = _files(connection)
    if not all(files.values()) or not _is_read_only(connection):
        return None
    if _has_hidden_state(connection):
        raise Unsendable("hidden-state")
    paths = {name: reopening.same_file(reopening.path_of_name(path, converter)) for name, path in files.items()}
    pragmas = {name: row[0] for name in _PRAGMAS for row in _rows(connection, f"pragma {name}")}
    attributes = {name: getattr(connection, name) for name in _ATTRIBUTES}
    detect_types = _detect_types(connection)
    converters = {
        name: function
        for name, function in sqlite3.converters.items()
        if detect_types and getattr(function, "__module__", None) != "sqlite3.dbapi2"
    }
    return Call(_connect, type(connection), paths, detect_types, converters, pragmas, attributes)


@reopening.reopens(sqlite3.Cursor)
def _cursor(cursor: sqlite3.Cursor, converter: Converter) -> Call:
    if any(type(part).__name__ == "Statement" for part in gc.get_referents(cursor)):  # it has rows left to fetch
        raise Unsendable("hidden-state")
    return Call(_open_cursor, cursor.connection, cursor.row_factory, cursor.arraysize)


def _execute(connection: sqlite3.Connection, query: str) -> tuple[list[Any], Any]:
    """Return the rows and their description, without the program's own factories."""
    text_factory, connection.text_factory = connection.text_factory, str
    try:
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            return cursor.execute(query).fetchall(), cursor.description
    finally:
        connection.text_factory = text_factory


def _rows(connection: sqlite3.Connection, query: str) -> list[Any]:
    return _execute(connection, query)[0]


def _files(connection: sqlite3.Connection) -> dict[str, str]:
    """Return the path of each attached database. That of one in memory is empty."""
    return {name: path for _, name, path in _rows(connection, "pragma database_list") if name != "temp"}


def _is_read_only(connection: sqlite3.Connection) -> bool:
    """The plan for a write transaction shows which files SQLite would lock for writing, and takes no lock itself."""
    writes = [
        step[3] for step in _rows(connection, "explain begin immediate") if step[1] == "Transaction" and step[2] != 1
    ]
    return bool(writes and not any(writes)) or _rows(connection, "pragma query_only") == [(1,)]


def _has_hidden_state(connection: sqlite3.Connection) -> bool:
    factories = (connection.row_factory, connection.text_factory)
    # Beside its callbacks, a connection refers to classes and to its cache of statements.
    held = (part for part in gc.get_referents(connection) if callable(part) and part not in factories)
    callbacks = [part for part in held if not isinstance(part, type) and not hasattr(part, "cache_info")]
    with contextlib.closing(sqlite3.connect(":memory:")) as fresh:
        has_additions = any(set(_rows(connection, query)) - set(_rows(fresh, query)) for query in _ADDITIONS)
    return bool(connection.in_transaction or callbacks or has_additions)


def _detect_types(connection: sqlite3.Connection) -> int:
    """A connection does not tell its `detect_types`, so see how it treats a column with a type and a name."""
    marker, before = object(), sqlite3.converters.get("INT")
    sqlite3.converters["INT"] = lambda _: marker
    try:
        rows, description = _execute(connection, 'select rootpage as "page [none]" from sqlite_master limit 1')
    finally:
        del sqlite3.converters["INT"]
        if before is not None:
            sqlite3.converters["INT"] = before
    return sqlite3.PARSE_DECLTYPES * (rows == [(marker,)]) | sqlite3.PARSE_COLNAMES * (description[0][0] == "page")


def _connect(
    cls: Any,
    paths: dict[str, str],
    detect_types: int,
    converters: dict[str, Any],
    pragmas: dict[str, int],
    attributes: dict[str, Any],
) -> sqlite3.Connection:
    options = {"uri": True, "detect_types": detect_types, "check_same_thread": False}
    connection = reopening.construct(cls, sqlite3.Connection, (_address(paths.pop("main")),), options)
    for name, path in paths.items():
        connection.execute("attach ? as ?", (_address(path), name))
    for name, value in pragmas.items():
        connection.execute(f"pragma {name} = {value:d}")
    for name, value in attributes.items():
        setattr(connection, name, value)
    sqlite3.converters.update(converters)
    return connection


def _address(path: str) -> str:
    address = f"{Path(path).as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as trial:
            trial.execute("pragma schema_version")
    except sqlite3.OperationalError as error:
        # A database in WAL mode, in a folder that can't be written, opens only this way. So the sender used it too.
        if "locked" not in str(error):
            return f"{address}&immutable=1"
    return address


def _open_cursor(connection: sqlite3.Connection, row_factory: Any, arraysize: int) -> sqlite3.Cursor:
    cursor = connection.cursor()
    cursor.row_factory, cursor.arraysize = row_factory, arraysize
    return cursor


def _describe(connection: sqlite3.Connection) -> object:
    """What is in a file is the same for every connection. What is in memory shows in the number of changes."""
    files = _files(connection)
    if all(files.values()):
        return files
    return files, connection.total_changes, _rows(connection, "pragma schema_version")


registry.register_fingerprint(sqlite3.Connection, _describe)
