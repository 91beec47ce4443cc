"""The errors behind findings: which ones plain pickle would raise, and a few words on each that show no value."""

from __future__ import annotations

import contextlib
import dis
import itertools
import os
import pickle
import sys
import traceback
import types
from typing import TYPE_CHECKING

from spawnsafe._pickling.converter import Unsendable

if TYPE_CHECKING:
    from spawnsafe._pickling.pack import Payload

# What torch raises when it runs short while sharing tensors.
SHORTAGE_CLASSES = {"open-files": (RuntimeError, OSError)}
# What plain pickle raises where our reducers refuse, by the kind of finding. For all other kinds it is TypeError.
_REFUSED_AS = {
    "native-class": pickle.PicklingError,
    "bad-reduce": pickle.PicklingError,
    "endless-reduce": RecursionError,
    "device-tensor": RuntimeError,
    "fork-context": RuntimeError,
}
# What plain pickle raises for an object that we convert, by the kind of note.
_CONVERTED_FROM: dict[str, type[Exception]] = {
    **dict.fromkeys(
        ("by-value", "registered-callable"), AttributeError if sys.version_info < (3, 14) else pickle.PicklingError
    ),
    **dict.fromkeys(
        ("module", "view", "weak", "thread-local", "standard-stream", "file", "idle-primitive", "reopened", "rebuilt"),
        TypeError,
    ),
    **dict.fromkeys(("non-leaf", "parametrized", "torchscript"), RuntimeError),
    "deep": RecursionError,
}

# When the interpreter raises one of these, its message is made of names.
_ABOUT_NAMES = (ImportError, NameError, AttributeError, TypeError, RecursionError)
_NOT_USER_CODE = ("spawnsafe", "pickle", "copyreg", "importlib")
_LONGEST = 200


def stock_errors(payload: Payload) -> list[BaseException]:
    """Return the first culprit's error, and that of the first converted object, where pickle may stop sooner."""
    if not payload.culprits:
        return []
    first = payload.culprits[0]
    error = first.error
    if isinstance(error, Unsendable):
        error = _REFUSED_AS.get(error.kind, TypeError)(f"cannot pickle {first.subject.__name__!r} object")
    converted = (_CONVERTED_FROM[note.kind]() for note in payload.notes if note.kind in _CONVERTED_FROM)
    return [error, *itertools.islice(converted, 1)]


def copy_attributes(original: BaseException, refused: BaseException) -> None:
    """Give a refusal the attributes that a handler for the original error may read."""
    fields = (
        name
        for base in type(original).__mro__
        for name, field in vars(base).items()
        if isinstance(field, types.MemberDescriptorType)
    )
    for name in (*fields, *vars(original)):
        if name != "report" and not name.startswith("__"):
            with contextlib.suppress(Exception):
                setattr(refused, name, getattr(original, name))


def detail(error: BaseException) -> str:
    """Return the error's type, its message if that is sure to hold no value, and where the user's code raised it."""
    steps = list(traceback.walk_tb(error.__traceback__))
    text = f": {type(error).__name__}"
    if getattr(type(error), "is_quotable", False):
        return f": {error}"
    if error.args and type(error.args[0]) is str and _is_fixed_text(error):
        text += f": {' '.join(error.args[0].split())[:_LONGEST].rstrip('.')}"
    for frame, line in reversed(steps):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_USER_CODE:
            return f"{text} (in {frame.f_code.co_name}, {os.path.basename(frame.f_code.co_filename)}:{line})"
    return text


def _is_fixed_text(error: BaseException) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    if isinstance(error, ModuleNotFoundError) or any(const is error.args[0] for const in code.co_consts):
        return True
    return isinstance(error, _ABOUT_NAMES) and dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS"
