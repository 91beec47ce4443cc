"""A rank's result or exception, written to a file by value so that it is still good when the rank has gone."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import pickle
import traceback
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from spawnsafe._ipc import payload_file
from spawnsafe._pickling.converter import labelled
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import PreflightError
from spawnsafe._upstream import device_internals

_LENGTH_BYTES = 8


class Result(NamedTuple):
    value: Any
    warnings: list[Finding]  # of what was left out on the way


class _FrameInfo(NamedTuple):
    module: str
    file: str
    function: str
    first_line: int  # IPython counts a cell's lines from here
    line: int


def write(path: str, name: str, value: Any) -> None:
    """Write a payload file, followed by its index and the index's length."""
    payload = Packer(labelled(name, value), Destination.PARENT, ReceiverImports.with_all_names()).pack()
    if payload.culprits:
        raise PreflightError(findings.describe(payload))
    with open(path, "wb") as file:
        attachments = device_internals.xla_tensors_to_host(payload_file.write(payload, file, lambda storage: True))
        index = pickle.dumps((payload.segments, attachments, findings.left_out_in_packing(payload)))
        file.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))


def read(path: str) -> Result:
    """Read a result. Its tensors return to their device only if this process already uses that device."""
    return _read(path, lambda device: device if device_internals.is_started(device) else "cpu")


def _read(path: str, place: Callable[[str], str]) -> Result:
    with open(path, "rb") as file:
        end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
        file.seek(end - int.from_bytes(file.read(), "little"))
        segments, attachments, warnings = pickle.load(file)
        value, left_out = payload_file.MappedPayload(file.fileno(), segments, attachments, place).load()
    return Result(value, warnings + findings.left_out(left_out))


def write_exception(path: str, error: BaseException) -> None:
    """Write an exception with its causes if they can travel, else alone, else not at all: the parent has its text."""
    chain = [error]
    while (link := _displayed_before(chain[-1])) is not None and not any(link is seen for seen in chain):
        chain.append(link)
    for errors in (chain, chain[:1]):
        with contextlib.suppress(Exception):
            return write(path, "exception", [(e, _frames_of(e), e.__cause__ is not None) for e in errors])
    return None


def read_exception(path: str) -> BaseException | None:
    """Read an exception, with its tensors on the CPU. Return None if it can't be had."""
    try:
        earlier = None
        for error, frames, caused in reversed(_read(path, lambda device: "cpu").value):
            # A frozen dataclass refuses plain assignment.
            object.__setattr__(error, "__traceback__", _make_traceback(frames))
            object.__setattr__(error, "__cause__" if caused else "__context__", earlier)
            earlier = error
    except Exception:
        return None
    return earlier


def _displayed_before(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _frames_of(error: BaseException) -> list[_FrameInfo]:
    found = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        first = code.co_firstlineno
        found.append(_FrameInfo(module, code.co_filename, code.co_name, first, line or first))
    return found


def _make_traceback(infos: list[_FrameInfo]) -> types.TracebackType | None:
    """Build a real traceback whose frames have the same places, but no variables.

    tblib's frames would underline the wrong part of each line, and lose their function's first line.
    """
    # A frame keeps its callers alive. Made on this thread, it would keep the whole launch.
    with ThreadPoolExecutor(1) as elsewhere:
        frames = list(elsewhere.map(_make_frame, infos))
    inner = None
    for frame in reversed(frames):
        inner = types.TracebackType(inner, frame, frame.f_lasti, frame.f_lineno)
    return inner


def _make_frame(info: _FrameInfo) -> types.FrameType:
    call = ast.parse("\n" * (info.line - info.first_line) + "here()", mode="eval")
    for node in ast.walk(call.body):
        vars(node).update(col_offset=-1, end_col_offset=-1)  # or a traceback would underline this call's columns
    code = compile(call, info.file, "eval").replace(co_name=info.function, co_firstlineno=info.first_line)
    return eval(code, {"__name__": info.module}, {"here": inspect.currentframe})
