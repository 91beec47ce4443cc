"""absl: with `inherit`, a child has the parent's flags, and absl's log handler writes where the parent's does."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._state import logs, providers


def _capture() -> providers.Parts:
    parts = providers.Parts()
    if (flags := sys.modules.get("absl.flags")) is None:
        return parts
    parts.per_process(flags.FLAGS, _flags)
    if logging := sys.modules.get("absl.logging"):
        handler = logging.get_absl_handler()
        parts.per_process(handler, _handler)
        if path := logs.file_of(handler.python_handler):
            parts["log file"] = Call(_log_to, path)
    for module, defined in flags.FLAGS.flags_by_module_dict().items():
        for flag in defined:
            is_alias = type(flag).__name__ == "_FlagAlias"
            if not is_alias and not (module.startswith("absl.") and flag.using_default_value):
                definition = {**vars(flag), "validators": [], "allow_override": True}
                parts[f"--{flag.name}"] = Call(_set_flag, type(flag), definition, flag.value)
    if flags.FLAGS.is_parsed():
        parts["parsed flags"] = Call(_mark_as_parsed)
    return parts


def _flags() -> Any:
    return importlib.import_module("absl.flags").FLAGS


def _handler() -> Any:
    return importlib.import_module("absl.logging").get_absl_handler()


def _log_to(path: str) -> None:
    _handler().python_handler.stream = logs.open_for_appending(path, "utf-8")


def _set_flag(cls: Any, definition: dict[str, Any], value: Any) -> None:
    """Set a flag, and define it if no import has. A module that is imported later may define it again."""
    flags, name = _flags(), definition["name"]
    if name not in flags:
        vars(new := object.__new__(cls)).update(definition)
        flags[name] = new
    for field in ("default", "default_as_str", "default_unparsed", "present", "using_default_value"):
        setattr(flags[name], field, definition[field])
    flags[name].value = value


def _mark_as_parsed() -> None:
    _flags().mark_as_parsed()


providers.register_parts("absl", _capture)
