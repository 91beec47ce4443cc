"""The logging tree: each logger's level, filters and handlers, and the module's own settings."""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Collection, Container, Iterator
from typing import Any, NamedTuple

from spawnsafe._base.inspection import pickles_itself
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.reducers.files import standard_stream
from spawnsafe._platform import system
from spawnsafe._project.modules import Project, when_imported
from spawnsafe._project.origin import is_project
from spawnsafe._state.providers import Parts
from spawnsafe._upstream import python_internals

# The fields of a handler that belong to one process.
_OWN_FIELDS = ("lock", "_name", "_builtin_open")
Description = tuple[str, Any]


class Logger(NamedTuple):
    name: str
    level: int
    propagate: bool
    disabled: bool
    # The child keeps its own handlers that fit one of these descriptions, and drops the others.
    handlers: list[Description]


def configured_loggers() -> dict[str, logging.Logger]:
    """Return the loggers that are not as `getLogger` makes them. The root's name is empty."""
    found = {"": logging.root}
    for name, each in list(logging.root.manager.loggerDict.items()):
        if isinstance(each, logging.Logger) and (
            each.level or each.handlers or each.filters or each.disabled or not each.propagate
        ):
            found[name] = each  # type: ignore[assignment]
    return found  # type: ignore[return-value]


def capture(per_process: Container[int]) -> Parts:
    """Return the logging tree. `per_process` has the ids of handlers that an integration finds in the child."""
    captures_warnings = warnings.showwarning.__module__ == "logging"
    module = python_internals.log_level_names(), logging.root.manager.disable, captures_warnings
    parts = Parts(settings=Call(_set_module, *module))
    if logging.getLogRecordFactory() is not logging.LogRecord:
        parts["record factory"] = Call(logging.setLogRecordFactory, logging.getLogRecordFactory())
    # torch sets up its own loggers, from TORCH_LOGS.
    loggers = {name: each for name, each in configured_loggers().items() if not _is_torch_default(name, each)}
    plain = [name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] != "torch"]
    parts["levels"] = Call(_set_loggers, [tuple(describe(*each)) for each in loggers.items()], plain)
    parts.log_files += [(stream, path) for stream, path in _streams_and_files() if stream is not None]
    made: dict[int, Any] = {}  # so that loggers which share a handler still do
    for name, logger in loggers.items():
        if logger.filters:
            parts[f"filters of logger {name or 'root'}"] = Call(_set_filters, name, list(logger.filters))
        for index, handler in enumerate(filter(_is_worth_sending, logger.handlers)):
            description = _describe_handler(handler)
            if id(handler) not in made:
                made[id(handler)] = handler if id(handler) in per_process else copy_of_handler(handler)
                if id(handler) not in per_process and _is_only_stock_stream(handler, logger):
                    # The program may hold it too, in order to remove it or set its level.
                    parts.counterparts[id(handler)] = handler, Call(_find_handler, name, type(handler), description)
                    made[id(handler)] = Call(_fill_handler, handler, made[id(handler)])
            path = f"{type(handler).__name__} {index} of logger {name or 'root'}"
            parts[path] = Call(_add_handler, name, index, description, made[id(handler)])
    return parts


def describe(name: str, logger: logging.Logger) -> Logger:
    handlers = list(map(_describe_handler, filter(_is_worth_sending, logger.handlers)))
    return Logger(name, logger.level, logger.propagate, logger.disabled, handlers)


def belongs_to_host(name: str, logger: logging.Logger) -> bool:
    """Return whether a logger is that of the program which runs the user's code, such as a Jupyter kernel."""
    handlers = [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]
    return bool(name and handlers) and not any(map(_is_worth_sending, handlers))


def _is_only_stock_stream(handler: logging.Handler, logger: logging.Logger) -> bool:
    """Return whether this is one of logging's own stream handlers, and the logger has no other like it."""
    is_stock = isinstance(handler, logging.StreamHandler) and type(handler).__module__.partition(".")[0] == "logging"
    return is_stock and list(map(_describe_handler, logger.handlers)).count(_describe_handler(handler)) == 1


def _is_torch_default(name: str, logger: logging.Logger) -> bool:
    return name.partition(".")[0] in ("torch", "c10d") and logger.level in (logging.NOTSET, logging.WARNING)


def _describe_handler(handler: logging.Handler) -> Description:
    stream = vars(handler).get("stream")
    return type(handler).__qualname__, file_of(handler) or (stream and standard_stream(stream))


def _is_worth_sending(handler: logging.Handler) -> bool:
    """False for a NullHandler, for torch's own, and for those of pytest and IPython, which serve their own process."""
    packages = {type(each).__module__.partition(".")[0] for each in (handler, handler.formatter)}
    return type(handler) is not logging.NullHandler and packages.isdisjoint(("_pytest", "torch", "traitlets"))


def files() -> list[str]:
    """Return the paths of the files that handlers write to."""
    return [path for _, path in _streams_and_files()]


def _streams_and_files() -> Iterator[tuple[Any, str]]:
    """Look at every open handler, since one behind a `QueueListener` or a `MemoryHandler` belongs to no logger."""
    for handler in python_internals.log_handlers():
        if not vars(handler).get("_closed") and (path := file_of(handler)):
            yield vars(handler).get("stream"), path


def file_of(handler: logging.Handler) -> str | None:
    is_named = isinstance(handler, logging.FileHandler)
    return vars(handler).get("baseFilename") if is_named else path_of_stream(vars(handler).get("stream"))


def path_of_stream(stream: Any) -> str | None:
    name = None if stream is None or standard_stream(stream) else getattr(stream, "name", None)
    return os.path.abspath(name) if isinstance(name, str) and os.path.isfile(name) else None


def copy_of_handler(handler: logging.Handler) -> Any:
    """Return what loads as a copy of a handler. The copy appends to its file, whatever the original's mode."""
    if pickles_itself(type(handler)):
        return handler
    state = {name: value for name, value in vars(handler).items() if name not in _OWN_FIELDS}
    state.update(dict.fromkeys(state.keys() & {"sock", "socket", "listener"}))  # the copy connects on first use
    if type(state.get("buffer")) is list:
        state["buffer"] = []  # these records are the parent's to write
    if isinstance(state.get("target"), logging.Handler):
        state["target"] = copy_of_handler(state["target"])
    path, stream = file_of(handler), state.get("stream")
    if isinstance(handler, logging.FileHandler):
        state.update(stream=None, mode="a", _builtin_open=open)
    elif path:
        state["stream"] = Call(open_for_appending, path, getattr(stream, "encoding", None))
    return Call(_new_handler, type(handler), handler.name, state)


def append_from_now_on(stream: Any, path: str) -> None:
    """Keep the parent from writing over the children's lines. Under fork they would share one position."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stream.flush()
        system.set_append_mode(stream.fileno(), path)


# --- In the child ---

# The handlers that came from the parent, by the name of their logger.
_inherited: dict[str, list[logging.Handler]] = {}


def keep_files(paths: Collection[str]) -> None:
    """Make a FileHandler append to these files, so that importing the script does not empty the parent's log."""

    def open_log(path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return builtins.open(path, mode.replace("w", "a") if path in paths else mode, *args, **kwargs)

    if paths:
        vars(logging)["open"] = open_log


def replace_handlers_on_basic_config() -> None:
    """Make the project's first `basicConfig` in a rank take effect, which it would not beside inherited handlers."""
    stock = logging.basicConfig

    @functools.wraps(stock)
    def basic_config(**options: Any) -> None:
        if is_project(sys._getframe(1).f_globals) and pending:
            options["force"] = pending.pop()
        stock(**options)

    pending = [True]
    for namespace in (vars(logging), *Project().modules.values()):
        if namespace.get("basicConfig") is stock:
            namespace["basicConfig"] = basic_config


def open_for_appending(path: str, encoding: str | None) -> Any:
    return open(path, "a", encoding=encoding)


def _new_handler(cls: Any, name: str | None, state: dict[str, Any]) -> logging.Handler:
    handler: logging.Handler = object.__new__(cls)
    logging.Handler.__init__(handler)
    vars(handler).update(state)
    if name:
        handler.name = name
    return handler


def _find_handler(name: str, cls: type, description: Description) -> logging.Handler:
    """Return the handler of this description that the import has given a logger, or else an empty one."""
    found = (each for each in logging.getLogger(name).handlers if _describe_handler(each) == description)
    return next(found, None) or _new_handler(cls, None, {"stream": None})


def _fill_handler(handler: logging.Handler, copy: logging.Handler) -> logging.Handler:
    if isinstance(handler, logging.FileHandler) and handler.stream is not None:
        handler.stream.close()
    vars(handler).update(vars(copy))
    return handler


def _set_module(level_names: dict[int, str], disabled_level: int, captures_warnings: bool) -> None:
    for level, name in level_names.items():
        logging.addLevelName(level, name)
    if logging.root.manager.disable != disabled_level:
        logging.disable(disabled_level)
    logging.captureWarnings(captures_warnings)


def _set_loggers(described: list[tuple[Any, ...]], others: list[str]) -> None:
    existing = logging.root.manager.loggerDict
    plain = (name for name in others if isinstance(existing.get(name), logging.Logger))
    loggers = {name: Logger(name, logging.NOTSET, True, False, []) for name in plain}
    loggers.update({each[0]: Logger(*each) for each in described})
    _inherited.clear()
    _apply(list(loggers.values()))
    # A library that is imported later sets up its loggers again, over what the parent chose for them.
    late = {name.partition(".")[0] for name in loggers} - sys.modules.keys()
    when_imported(late, lambda package: _apply([loggers[name] for name in loggers if name.split(".")[0] == package]))


def _apply(loggers: list[Logger]) -> None:
    for name, level, propagate, disabled, descriptions in loggers:
        logger, wanted, kept = logging.getLogger(name), list(descriptions), []
        logger.level, logger.propagate, logger.disabled = level, propagate, disabled
        for handler in logger.handlers:
            if not _is_worth_sending(handler):
                kept.append(handler)
            elif (description := _describe_handler(handler)) in wanted:
                wanted.remove(description)
                kept.append(handler)
        logger.handlers[:] = kept
    logging.root.setLevel(logging.root.level)  # clears every logger's cache, once


def _set_filters(name: str, filters: list[Any]) -> None:
    logging.getLogger(name).filters[:] = filters


def _add_handler(name: str, index: int, description: Description, handler: logging.Handler) -> None:
    """Put a handler in the place of the one like it that the import has added, or else add it."""
    handlers, inherited = logging.getLogger(name).handlers, _inherited.setdefault(name, [])
    counterpart = next(
        (each for each in handlers if each not in inherited and _describe_handler(each) == description), None
    )
    if counterpart is None:
        handlers.insert(index, handler)
    elif counterpart is not handler:
        # The script or a library may hold on to its handler, to remove it later, so that object stays.
        _fill_handler(counterpart, handler)
    inherited.append(counterpart or handler)
