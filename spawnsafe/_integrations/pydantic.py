"""pydantic: the project's models have the parent's defaults in a child, whose import may have computed others."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from spawnsafe._integrations import after_import
from spawnsafe._project.origin import is_project
from spawnsafe._state import providers
from spawnsafe._state.contents import is_simple


def _capture() -> providers.Parts:
    parts, base = providers.Parts(), getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    for model in _subclasses(base) if hasattr(base, "model_rebuild") else ():
        if is_project(model.__module__) and "<" not in model.__qualname__:
            defaults = {name: field.default for name, field in model.model_fields.items()}
            plain = {name: value for name, value in defaults.items() if is_simple(value) or isinstance(value, PurePath)}
            module, name = model.__module__, model.__qualname__
            parts[f"{module}.{name}"] = after_import(module, _restore, (name, plain))
    return parts


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _restore(module: Any, sent: tuple[str, dict[str, Any]]) -> None:
    model = functools.reduce(lambda owner, name: getattr(owner, name, None), sent[0].split("."), module)
    fields = getattr(model, "model_fields", {})
    changed = {name: value for name, value in sent[1].items() if name in fields and fields[name].default != value}
    for name, value in changed.items():
        fields[name].default = value
    if changed:
        model.model_rebuild(force=True)


providers.register_parts("pydantic", _capture)
