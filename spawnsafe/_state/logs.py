"""The logging tree: each logger's level, filters and handlers, and the module's own settings."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from typing import Any, NamedTuple

from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.inspection import pickles_itself
from spawnsafe._pickling.reducers.files import standard_stream
from spawnsafe._platform import system
from spawnsafe._state.providers import Parts, Provider

# The fields of a handler that belong to one process.
_OWN_FIELDS = ("lock", "_name", "_builtin_open", "sock", "socket", "buffer", "listener")


class _Logger(NamedTuple):
    name: str
    level: int
    propagate: bool
    disabled: bool
    # What describes each handler. The child keeps its own handlers that fit one of these, and drops the others.
    handlers: list[tuple[Any, ...]]


def capture() -> Parts:
    """Return the logging tree as calls that are made in order."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    loggers = {name: logger for name, logger in loggers.items() if isinstance(logger, logging.Logger)}
    names = dict(logging._levelToName)
    captures_warnings = warnings.showwarning.__module__ == "logging"
    parts = Parts(settings=(_set_module, names, logging.root.manager.disable, captures_warnings))
    if logging.getLogRecordFactory() is not logging.LogRecord:
        parts["record factory"] = logging.setLogRecordFactory, logging.getLogRecordFactory()
    parts["levels"] = _set_loggers, [_describe_logger(name, logger) for name, logger in loggers.items()]
    made: dict[int, Call] = {}
    for name, logger in loggers.items():
        if logger.filters:
            parts[f"filters of logger {name or 'root'}"] = _set_filters, name, list(logger.filters)
        for index, handler in enumerate(filter(_is_users, logger.handlers)):
            # One call for each handler, so that loggers which share a handler still do.
            copy = made.setdefault(id(handler), _copy_of(handler))
            path = f"{type(handler).__name__} {index} of logger {name or 'root'}"
            parts[path] = _add_handler, name, index, _describe_handler(handler), copy
    return parts


def restore(part: tuple[Any, ...]) -> None:
    function, *args = part
    function(*args)


def _describe_logger(name: str, logger: logging.Logger) -> _Logger:
    handlers = list(map(_describe_handler, logger.handlers))
    return _Logger(name, logger.level, logger.propagate, logger.disabled, handlers)


def _describe_handler(handler: logging.Handler) -> tuple[Any, ...]:
    stream = vars(handler).get("stream")
    return type(handler).__qualname__, _path_of(handler) or (stream and standard_stream(stream))


def _is_users(handler: logging.Handler) -> bool:
    """Whether a handler is worth sending. A library's NullHandler is not, and pytest's collect in its own process."""
    return type(handler) is not logging.NullHandler and not type(handler).__module__.startswith(("_pytest", "torch."))


def _path_of(handler: logging.Handler) -> str | None:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    stream = vars(handler).get("stream")
    name = None if standard_stream(stream) else getattr(stream, "name", None)
    return os.path.abspath(name) if isinstance(name, str) and os.path.isfile(name) else None


def _copy_of(handler: logging.Handler) -> Any:
    """Return what loads as a copy of a handler. The copy appends to its file, whatever the original's mode."""
    if pickles_itself(type(handler)):
        return handler
    state = {name: value for name, value in vars(handler).items() if name not in _OWN_FIELDS}
    state.update(dict.fromkeys(vars(handler).keys() & {"sock", "socket", "listener"}))
    if "buffer" in vars(handler):
        state["buffer"] = []  # these records are the parent's to write
    if isinstance(state.get("target"), logging.Handler):
        state["target"] = _copy_of(state["target"])
    path, stream = _path_of(handler), state.get("stream")
    if path and stream is not None:
        _append_from_now_on(stream, path)
    if isinstance(handler, logging.FileHandler):
        state.update(stream=None, mode="a", _builtin_open=Call(_open_function))
    elif path:
        state["stream"] = Call(_open_for_appending, path, getattr(stream, "encoding", None))
    return Call(_new_handler, type(handler), handler.name, state)


def _append_from_now_on(stream: Any, path: str) -> None:
    """Keep the parent from writing over the children's lines. Under fork they would share one position."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stream.flush()
        system.set_append_mode(stream.fileno(), path)


# --- In the child ---


def _open_function() -> Any:
    return open


def _open_for_appending(path: str, encoding: str | None) -> Any:
    return open(path, "a", encoding=encoding)


def _new_handler(cls: Any, name: str | None, state: dict[str, Any]) -> logging.Handler:
    handler: logging.Handler = object.__new__(cls)
    logging.Handler.__init__(handler)
    vars(handler).update(state)
    if name:
        handler.name = name
    return handler


def _set_module(level_names: dict[int, str], disabled_level: int, captures_warnings: bool) -> None:
    for level, name in level_names.items():
        logging.addLevelName(level, name)
    logging.disable(disabled_level)
    logging.captureWarnings(captures_warnings)


def _set_loggers(loggers: list[_Logger]) -> None:
    existing = logging.root.manager.loggerDict
    for name, level, propagate, disabled, handlers in loggers:
        is_default = (level, propagate, disabled) == (logging.NOTSET, True, False)
        if name and is_default and name not in existing:
            continue
        logger = logging.getLogger(name)
        logger.level, logger.propagate, logger.disabled = level, propagate, disabled
        logger.handlers[:] = [each for each in logger.handlers if _describe_handler(each) in handlers]
    logging.root.setLevel(logging.root.level)  # clears every logger's cache, once


def _set_filters(name: str, filters: list[Any]) -> None:
    logging.getLogger(name).filters[:] = filters


def _add_handler(name: str, index: int, description: tuple[Any, ...], handler: logging.Handler) -> None:
    """Put a handler in the place of the one like it that the import has added, or else add it."""
    handlers = logging.getLogger(name).handlers
    inherited = [each for each in handlers if vars(each).get("_spawnsafe_inherited")]
    alike = [each for each in handlers if each not in inherited and _describe_handler(each) == description]
    vars(handler)["_spawnsafe_inherited"] = True
    if not alike:
        handlers.insert(index, handler)
        return
    # A library may hold on to its own handler, to remove it later, so that object stays.
    twin = alike[0]
    if type(twin) is type(handler):
        if isinstance(twin, logging.FileHandler) and twin.stream is not None:
            twin.stream.close()
        vars(twin).update(vars(handler))
    else:
        handlers[handlers.index(twin)] = handler


PROVIDER = Provider(capture, restore, from_plugin=True)
