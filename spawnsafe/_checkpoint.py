"""`save`, and the rescue of a `torch.save` that would fail."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call, Destination, labelled
from spawnsafe._pickling.main_script import reimportable
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import PreflightError, Report, warn


def save(obj: object, f: Any) -> None:
    if not isinstance(f, str | os.PathLike) and not hasattr(f, "write"):
        raise TypeError(f"save() writes to a path or a binary file object, not to {type(f).__name__}")
    # A dry pass: nothing is written unless it can all be, and a plain object stays a plain file.
    converted = _pack(obj, ReceiverImports(reimportable(or_unguarded=True)), _skip_storage).notes
    plain = not converted and plain_pickle_accepts(obj)
    with _whole_or_not_at_all(f) as file:
        torch.save(obj, file, pickle_module=pickle if plain else _CONVERTING)


def save_or_rescue(stock: Callable[..., None], obj: object, f: Any, options: dict[str, Any]) -> None:
    """`torch.save` under the opt-in. It is tried dry, because a real failure has already ruined the file."""
    if plain_pickle_accepts(obj, options.get("pickle_protocol", torch.serialization.DEFAULT_PROTOCOL)):
        return stock(obj, f, **options)
    _pack(obj, ReceiverImports(None), _skip_storage)
    with _whole_or_not_at_all(f) as file:
        stock(obj, file, **{**options, "pickle_module": _CONVERTING})
    return warn(Report(warnings=[findings.finding_without_path("needs-spawnsafe", "torch.save")]))


def plain_pickle_accepts(obj: object, protocol: int = torch.serialization.DEFAULT_PROTOCOL) -> bool:
    try:
        _DryPickler(types.SimpleNamespace(write=id), protocol).dump(obj)
    except Exception:
        return False
    return True


def _skip_storage(obj: object) -> str | None:
    return "storage" if issubclass(type(obj), torch.TypedStorage | torch.UntypedStorage) else None


class _DryPickler(pickle.Pickler):
    persistent_id = staticmethod(_skip_storage)


def _pack(obj: object, receiver: ReceiverImports, persistent_id: Callable[[Any], Any] | None) -> Payload:
    root = Call(_rebuild.last, Call(_rebuild.check_format, _rebuild.FORMAT), labelled("obj", obj))
    payload = Packer(root, Destination.FILE, receiver, persistent_id=persistent_id).pack()
    if payload.culprits:
        raise PreflightError(findings.describe(payload))
    return payload


class _ConvertingPickler:
    """What torch subclasses to add its `persistent_id`."""

    persistent_id: Callable[[Any], Any]

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        self._file = file

    def dump(self, obj: object) -> None:
        # The script's own classes go by value, since the reader may be another program. One that has them uses its own.
        self._file.write(_pack(obj, ReceiverImports(None), self.persistent_id).stream.getbuffer())


_CONVERTING = types.SimpleNamespace(__name__="spawnsafe", Pickler=_ConvertingPickler, dump=pickle.dump)


@contextlib.contextmanager
def _whole_or_not_at_all(f: Any) -> Iterator[IO[bytes]]:
    if not isinstance(f, str | os.PathLike):
        yield f
        return
    path = os.path.realpath(f)  # write through a link, as torch does
    if os.path.exists(f) and not os.path.isfile(f):  # a device or a pipe can't be replaced
        with open(f, "wb") as file:
            yield file
        return
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"can't save {os.fspath(f)!r}: the folder {folder!r} does not exist")
    draft = os.path.join(folder, f".spawnsafe-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        # torch's writer answers a full disk with an error about positions, on top of the real one.
        if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
            raise error.__context__ from None
        if isinstance(error, OSError) and error.filename == draft:  # which the user has never heard of
            raise OSError(error.errno, error.strerror, os.fspath(f)) from None
        raise
