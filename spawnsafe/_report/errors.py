"""An exception in a few words that show no value."""

from __future__ import annotations

import dis
import os
import traceback

# When the interpreter raises one of these, its message is made of names.
_ABOUT_NAMES = (ImportError, NameError, AttributeError, TypeError, RecursionError)
_MACHINERY = ("spawnsafe", "pickle", "copyreg", "importlib")
_LONGEST = 200


def detail(error: BaseException) -> str:
    """The type, the message if it is sure to hold no value, and where in the user's code it was raised."""
    steps = list(traceback.walk_tb(error.__traceback__))
    text = f": {type(error).__name__}"
    if error.args and type(error.args[0]) is str and _is_fixed_text(error):
        text += f": {' '.join(error.args[0].split())[:_LONGEST].rstrip('.')}"
    for frame, line in reversed(steps):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY:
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
