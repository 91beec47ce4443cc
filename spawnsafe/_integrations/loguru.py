"""loguru: with `inherit`, a child has the parent's levels and sinks. It appends to the parent's files."""

from __future__ import annotations

import copy
from typing import Any

import loguru

from spawnsafe._pickling.converter import Call
from spawnsafe._state import logs, providers

_PER_PROCESS = ("handlers", "thread_locals", "lock", "enabled")


def _capture() -> providers.Parts:
    core = _core()
    settings = {name: value for name, value in vars(core).items() if name not in _PER_PROCESS}
    parts = providers.Parts(settings=Call(_set_core, settings))
    parts.per_process(core, _core)
    for number, handler in core.handlers.items():
        parts[f"sink {number}"] = Call(_add_handler, number, type(handler), _state_of(handler, parts))
    return parts


def _core() -> Any:
    return vars(loguru.logger)["_core"]


def _state_of(handler: Any, parts: providers.Parts) -> dict[str, Any]:
    state, sink = handler.__getstate__(), copy.copy(handler._sink)
    if handler._enqueue:
        if handler._multiprocessing_context and handler._multiprocessing_context.get_start_method() != "fork":
            return {**state, "_multiprocessing_context": None}
        # A queue of the fork context can't be sent, so the child writes to the sink itself.
        queue = ("_queue", "_confirmation_event", "_confirmation_lock", "_multiprocessing_context")
        state.update(dict.fromkeys(queue), _enqueue=False)
        if hasattr(sink, "_rotation_function"):
            sink._rotation_function = None
    if getattr(sink, "_file", None) is not None:
        sink._kwargs = {**sink._kwargs, "mode": "a"}
        parts.log_files.append((sink._file, sink._file_path))
        sink._file = Call(_open, sink._file_path, sink._kwargs)
        if sink._rotation_function is None:  # these would run when the child exits
            sink._compression_function = sink._retention_function = None
    elif path := logs.path_of_stream(getattr(sink, "_stream", None)):
        parts.log_files.append((sink._stream, path))
        sink._stream = Call(logs.open_for_appending, path, sink._stream.encoding)
    return {**state, "_sink": sink}


def _open(path: str, options: dict[str, Any]) -> Any:
    return open(path, **options)


def _set_core(settings: dict[str, Any]) -> None:
    # The import's handlers are dropped and not stopped, because stopping one may compress the parent's file.
    vars(_core()).update(settings, handlers={}, enabled={})


def _add_handler(number: int, cls: Any, state: dict[str, Any]) -> None:
    _core().handlers[number] = handler = cls.__new__(cls)
    handler.__setstate__(state)


providers.register_parts("loguru", _capture)
