"""Has the parent's SQLite databases ignore the changes that a repeated import makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from spawnsafe._project.reimport.repeated_import import RepeatedImport, Replacements


def _connect(repeat: RepeatedImport, stock: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    is_kept = "memory" not in str(database) if kwargs.get("uri") else database and repeat.is_parents(database)
    connection = stock(database, *args, **kwargs)
    if is_kept:
        repeat.enter_context(_ignoring_changes(connection))
    return connection


@contextlib.contextmanager
def _ignoring_changes(connection: Any) -> Iterator[None]:
    """An authorizer can make SQLite ignore any change but the deletion of rows, for which it takes triggers."""
    import sqlite3

    def authorize(action: int, table: str | None, column: Any, schema: str | None, trigger: Any) -> int:
        drops = action == sqlite3.SQLITE_DELETE and table == "sqlite_master"
        changes = drops or action in (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE)
        return sqlite3.SQLITE_IGNORE if changes and schema == "main" else sqlite3.SQLITE_OK

    triggers = []
    with contextlib.suppress(sqlite3.DatabaseError):  # the program will meet that error itself
        listing = "select name from sqlite_master where sql like 'create table%' and name not like 'sqlite_%'"
        for number, (table,) in enumerate(connection.execute(listing).fetchall()):
            name, quoted = f"spawnsafe_{number}", table.replace('"', '""')
            connection.execute(
                f'create temp trigger {name} before delete on "{quoted}" begin select raise(ignore); end'
            )
            triggers.append(name)
    connection.set_authorizer(authorize)
    try:
        yield
    finally:
        with contextlib.suppress(sqlite3.ProgrammingError):  # it has been closed
            connection.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # which also forgets the prepared statements
            connection.commit()
            for name in triggers:
                connection.execute(f"drop trigger temp.{name}")


REPLACEMENTS: Replacements = {"sqlite3": {"connect": _connect}, "sqlite3.dbapi2": {"connect": _connect}}
