"""LMDB: a read-only environment is opened again, with its named databases and read transactions.

Transactions and databases don't tell what they belong to, so that is read from their C structures. Each
pointer is checked before it is used: a release with another layout gives an ordinary finding.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import lmdb

from spawnsafe._base.inspection import namespace_of
from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._pickling.destination import Destination
from spawnsafe._platform.open_files import read_memory
from spawnsafe._project.reimport.libraries import register_writer

_WORD = ctypes.sizeof(ctypes.c_void_p)
# Every structure begins with Python's header, two linked lists, and a flag that is 0 once the object is closed.
_IS_VALID = object.__basicsize__ + 4 * _WORD
_DATABASE_ENVIRONMENT, _DATABASE_NUMBER = _IS_VALID + _WORD, _IS_VALID + 2 * _WORD
_TRANSACTION_ENVIRONMENT = _IS_VALID + 2 * _WORD
_TRANSACTION_FLAGS, _TRANSACTION_DATABASE = (lmdb.Transaction.__basicsize__ - words * _WORD for words in (3, 2))
_RETURNS_BUFFERS = 1
_MAIN_DATABASE = 1
# An environment does not tell its `max_dbs`. The main database has a key for each named one, and maybe data too.
_MOST_DATABASES, _USUAL_DATABASES = 4096, 128


@reopening.reopens(lmdb.Environment)
def _environment(environment: Any, converter: Converter) -> Call:
    if _is_closed(environment):
        return Call(_closed, "environment")
    flags = environment.flags()
    if not flags["readonly"]:
        raise Unsendable("written-handle")
    if converter.destination is Destination.FORKED_CHILD:
        raise Unsendable("inherited-handle")
    data = reopening.path_of_name(_data_file(environment), converter)
    keys = environment.stat()["entries"]
    options = {name: flags[name] for name in ("subdir", "readonly", "readahead", "meminit", "lock")}
    options.update(max_dbs=max(keys, _USUAL_DATABASES) if keys <= _MOST_DATABASES else _USUAL_DATABASES)
    options.update(map_size=environment.info()["map_size"], max_readers=environment.max_readers())
    return Call(_open, reopening.same_file(data), options)


@reopening.reopens(lmdb._Database)
def _database(database: Any, converter: Converter) -> Call:
    environment = _field(database, _DATABASE_ENVIRONMENT, lmdb.Environment)
    if not environment.flags()["readonly"]:
        raise Unsendable("written-handle")
    return Call(_open_database, environment, _name(database, environment))


@reopening.reopens(lmdb.Transaction)
def _transaction(transaction: Any, converter: Converter) -> Call:
    if _is_closed(transaction):
        return Call(_closed, "transaction")
    environment = _field(transaction, _TRANSACTION_ENVIRONMENT, lmdb.Environment)
    if not environment.flags()["readonly"]:
        raise Unsendable("written-handle")
    if transaction.id() != environment.info()["last_txnid"]:  # a new one would see what has been written since
        raise Unsendable("hidden-state")
    database = _field(transaction, _TRANSACTION_DATABASE, lmdb._Database)
    buffers = bool(_integer(transaction, _TRANSACTION_FLAGS) & _RETURNS_BUFFERS)
    return Call(_begin, environment, database, buffers, transaction.id())


def _is_closed(obj: Any) -> bool:
    try:
        obj.flags() if type(obj) is lmdb.Environment else obj.id()
    except lmdb.Error:
        return True
    return False


def _closed(which: str) -> Any:
    with tempfile.TemporaryDirectory() as folder, lmdb.open(folder) as environment, environment.begin() as transaction:
        return environment if which == "environment" else transaction


def _data_file(environment: Any) -> str:
    return os.path.join(environment.path(), "data.mdb") if environment.flags()["subdir"] else environment.path()


def _integer(obj: Any, offset: int) -> int:
    return int.from_bytes(read_memory(id(obj) + offset, 4), sys.byteorder)


def _pointer(address: int) -> int:
    return int.from_bytes(read_memory(address, _WORD), sys.byteorder)


def _field(obj: Any, offset: int, cls: type) -> Any:
    address = _pointer(id(obj) + offset)
    if _integer(obj, _IS_VALID) != 1 or _pointer(address + object.__basicsize__ - _WORD) != id(cls):
        raise ValueError("the object is closed, or has another layout")
    return ctypes.cast(address, ctypes.py_object).value


def _name(database: Any, environment: Any) -> bytes | None:
    """Find the name that opens as the same number. Aborting the transaction closes the others again."""
    number = _integer(database, _DATABASE_NUMBER)
    if number == _MAIN_DATABASE:
        return None
    transaction = environment.begin()
    try:
        for key in transaction.cursor().iternext(values=False):
            with contextlib.suppress(lmdb.Error):
                name = key.removesuffix(b"\0")
                if _integer(environment.open_db(name, txn=transaction, create=False), _DATABASE_NUMBER) == number:
                    return name
    finally:
        transaction.abort()
    raise LookupError("the database has been dropped")


def _open(data: str, options: dict[str, Any]) -> Any:
    try:
        return lmdb.open(os.path.dirname(data) if options["subdir"] else data, **options)
    except lmdb.Error:
        # From release 2.0 a process can't open a file twice, and importing the script may have opened this one.
        for environment in _open_environments():
            with contextlib.suppress(lmdb.Error, OSError):
                if os.path.samefile(_data_file(environment), data):
                    return environment
        raise


def _open_environments() -> Iterator[Any]:
    """The collector does not track lmdb's objects, or containers that hold nothing else, so look inside its own."""
    found = gc.get_referents(*gc.get_objects(), *map(namespace_of, list(sys.modules.values())))
    while found := [obj for obj in found if not gc.is_tracked(obj)]:
        for obj in found:
            if type(obj) is lmdb.Environment:
                yield obj
            elif type(obj) is lmdb.Transaction:
                with contextlib.suppress(ValueError, OSError):
                    yield _field(obj, _TRANSACTION_ENVIRONMENT, lmdb.Environment)
        found = gc.get_referents(*(obj for obj in found if type(obj) in (dict, tuple)))


def _open_database(environment: Any, name: bytes | None) -> Any:
    return environment.open_db(name, create=False)


def _begin(environment: Any, database: Any, buffers: bool, number: int) -> Any:
    transaction = environment.begin(db=database, buffers=buffers)
    if transaction.id() != number:
        raise reopening.FileChangedError(f"{environment.path()} has been written to since the transaction began")
    return transaction


_opened_in_transaction: list[Callable[[], object]] = []


def _can_change_parents(repeat: Any, environment: Any) -> bool:
    return not environment.flags()["readonly"] and repeat.is_parents(_data_file(environment))


def _end_again(repeat: Any, stock: Any, transaction: Any, *error: Any) -> Any:
    """End a transaction of a repeated import. One in the parent's environment is aborted, and never committed."""
    if _is_closed(transaction):
        return stock(transaction, *error)
    if not _can_change_parents(repeat, _field(transaction, _TRANSACTION_ENVIRONMENT, lmdb.Environment)):
        return stock(transaction, *error)
    transaction.abort()
    while _opened_in_transaction:  # that has closed them; in the same order they get the same numbers again
        _opened_in_transaction.pop(0)()
    return None


def _open_again(
    repeat: Any, stock: Any, environment: Any, key: Any = None, txn: Any = None, *args: Any, **options: Any
) -> Any:
    if txn is not None and _can_change_parents(repeat, environment):
        _opened_in_transaction.append(functools.partial(stock, environment, key, None, *args, **options))
    return stock(environment, key, txn, *args, **options)


def _across_fork(obj: Any) -> registry.AcrossFork:
    return registry.AcrossFork(safe=not _integer(obj, _IS_VALID))


for _class in (lmdb.Environment, lmdb.Transaction, lmdb.Cursor):
    registry.register_fork_rule(_class, _across_fork)
registry.register_fingerprint(lmdb.Environment, lambda environment: environment.path())
register_writer("lmdb", "Transaction.commit", _end_again)
register_writer("lmdb", "Transaction.__exit__", _end_again)
register_writer("lmdb", "Environment.open_db", _open_again)
