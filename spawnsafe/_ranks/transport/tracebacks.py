"""A traceback as plain data, and back as a real one whose frames have the same places but no variables."""

from __future__ import annotations

import ast
import inspect
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Place(NamedTuple):
    module: str
    file: str
    function: str
    first_line: int  # IPython counts a cell's lines from here
    line: int


def places(error: BaseException) -> list[Place]:
    found = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        found.append(Place(module, code.co_filename, code.co_name, code.co_firstlineno, line or code.co_firstlineno))
    return found


def rebuild(places: list[Place]) -> types.TracebackType | None:
    # A frame keeps its callers alive. Made on this thread, it would keep the whole launch.
    with ThreadPoolExecutor(1) as elsewhere:
        frames = list(elsewhere.map(_frame_at, places))
    inner = None
    for frame in reversed(frames):
        inner = types.TracebackType(inner, frame, frame.f_lasti, frame.f_lineno)
    return inner


def _frame_at(place: Place) -> types.FrameType:
    call = ast.parse("\n" * (place.line - place.first_line) + "here()", mode="eval")
    for node in ast.walk(call.body):
        vars(node).update(col_offset=-1, end_col_offset=-1)  # or a traceback would underline the stand-in's columns
    code = compile(call, place.file, "eval").replace(co_name=place.function, co_firstlineno=place.first_line)
    return eval(code, {"__name__": place.module}, {"here": inspect.currentframe})
