"""`save`, and the rescue of a `torch.save` that would fail.

A save has two steps. First the object is pickled in memory, so that a failure harms no file. Then torch writes that
pickle and its storages. However many attempts the first step takes, each object's hooks are asked once.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import torch

from spawnsafe import _portable, _rebuild
from spawnsafe._pickling.converter import Call, Converter, PersistentId, Reduction, labelled
from spawnsafe._pickling.credentials import pack_without_credentials
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer, can_overflow_stack
from spawnsafe._pickling.reducers import find_conversion, find_own_hook
from spawnsafe._project import main_script
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._saving import whole_file

# torch's `persistent_id` takes none of these, and asking it is most of the time that a large plain object costs.
_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None), tuple, list, dict})
Save = Callable[..., None]


class _Pickled(NamedTuple):
    """An object's pickle, and what torch stores beside it, in the order in which torch has numbered them."""

    data: bytes
    stored: list[Any]


def save(obj: object, f: Any) -> None:
    if not _is_path(f) and not hasattr(f, "write"):
        raise TypeError(f"save() writes to a path or a binary file object, not to {type(f).__name__}")
    with _hook_answers() as answers:
        imports = ReceiverImports(main_script.current())
        checker = Converter(Destination.FILE, imports, find_conversion, reductions=answers)
        pickled = None
        if not can_overflow_stack():
            with contextlib.suppress(Exception):
                pickled = _pickle(torch.save, functools.partial(_dump_plain, obj, answers, checker))
        pickled = pickled or _pickle(torch.save, functools.partial(_dump_converted, obj, answers, None))
    _write_whole(torch.save, pickled, f)


def save_or_rescue(stock: Save, obj: object, f: Any, options: dict[str, Any]) -> None:
    """Stand in for `torch.save`. What works there gives the same file, and what fails to pickle is converted."""
    if not (whole_file.is_writable(f) if _is_path(f) else hasattr(f, "write")):
        return stock(obj, f, **options)  # torch raises before it asks any object for its state
    save = functools.partial(stock, **options)
    with _hook_answers() as answers:
        try:
            pickled, is_rescued = _pickle(save, functools.partial(_dump_plain, obj, answers, None)), False
        except Exception as error:
            pickled, is_rescued = _pickle(save, functools.partial(_dump_converted, obj, answers, error)), True
    if not is_rescued:
        return _write(save, pickled, f)
    _write_whole(save, pickled, f)
    return warn(Report(warnings=[findings.finding_without_path("needs-spawnsafe", "torch.save")]))


def _is_path(f: Any) -> bool:
    return isinstance(f, str | os.PathLike)


@contextlib.contextmanager
def _hook_answers() -> Iterator[dict[Any, Any]]:
    """Give the attempts of one save, and each `portable` callable in them, one record of what hooks returned."""
    answers: dict[Any, Any] = {}
    token = _portable.hook_answers.set(answers)
    try:
        yield answers
    finally:
        _portable.hook_answers.reset(token)
        answers.clear()  # an error in it would keep the objects alive in a cycle


def _dump_plain(
    obj: object, answers: dict[Any, Any], checker: Converter | None, protocol: int, persistent_id: PersistentId
) -> bytes:
    """Pickle as torch does. With a `checker`, raise as soon as an object needs a conversion."""
    converter = Converter(Destination.FILE, ReceiverImports.with_all_names(), find_own_hook, reductions=answers)
    converter.protocol = protocol

    def check_and_reduce(value: Any) -> Reduction:
        if checker is not None:
            checker.reduce(value)
            if checker.notes:
                raise pickle.PicklingError("this object needs a conversion")
        return converter.reduce(value)

    _PlainPickler(stream := io.BytesIO(), protocol, persistent_id, check_and_reduce).dump(obj)
    return stream.getvalue()


class _PlainPickler(pickle.Pickler):
    # This hides the base's descriptor, which is read-only in Python 3.13.0 and forgotten by `__init__` before that.
    persistent_id: Any = None

    def __init__(self, file: IO[bytes], protocol: int, persistent_id: PersistentId, reduce: Any) -> None:
        self.persistent_id, self.reducer_override = persistent_id, reduce  # type: ignore[method-assign]
        super().__init__(file, protocol)


def _dump_converted(
    obj: object, answers: dict[Any, Any], stock_error: Exception | None, protocol: int, persistent_id: PersistentId
) -> bytes:
    root = Call(_rebuild.last, Call(_rebuild.check_format, _rebuild.FORMAT), labelled("obj", obj))
    # The script's own classes go by value, since the reader may be another program. One that has them uses its own.
    packer = Packer(root, Destination.FILE, ReceiverImports(None), persistent_id=persistent_id, reductions=answers)
    payload = pack_without_credentials(packer)
    if payload.culprits:
        raise findings.refusal(payload, like=stock_error)
    return payload.stream.getvalue()


class _Finished(Exception):
    """Stops `torch.save` once the object is pickled, before any storage is written."""


def _pickle(save: Save, dump: Callable[[int, PersistentId], bytes]) -> _Pickled:
    """Run `dump(protocol, persistent_id)` with the arguments that torch gives its pickler."""
    stored: list[Any] = []
    results: list[bytes] = []

    def dump_and_stop(file: IO[bytes], protocol: int, persistent_id: PersistentId) -> None:
        def record(value: Any) -> Any:
            reference = None if type(value) in _PLAIN_TYPES else persistent_id(value)
            if reference is not None:
                stored.append(value)
            return reference

        results.append(dump(protocol, record))
        raise _Finished

    with contextlib.suppress(_Finished):
        save(dump_and_stop, io.BytesIO(), pickle_module=_MODULE)
    return _Pickled(results[0], stored)


def _write(save: Save, pickled: _Pickled, f: Any) -> None:
    def replay(file: IO[bytes], protocol: int, persistent_id: PersistentId) -> None:
        for value in pickled.stored:
            persistent_id(value)
        file.write(pickled.data)

    save(replay, f, pickle_module=_MODULE)


def _write_whole(save: Save, pickled: _Pickled, f: Any) -> None:
    with whole_file.writing(f) if _is_path(f) else contextlib.nullcontext(f) as file:
        _write(save, pickled, file)


class _Pickler:
    """What torch subclasses. The object that it is given to save is a function that does the pickling."""

    persistent_id: PersistentId  # torch adds this

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        self._file, self._protocol = file, protocol

    def dump(self, obj: Callable[[IO[bytes], int, PersistentId], None]) -> None:
        obj(self._file, self._protocol, self.persistent_id)


_MODULE = types.SimpleNamespace(__name__="spawnsafe", Pickler=_Pickler, dump=pickle.dump)
