"""Finds what to blame for a part that can't be sent: the outermost library object that has made it."""

from __future__ import annotations

import sys
import types
from multiprocessing.process import BaseProcess

from spawnsafe._pickling.object_path import ObjectPath, StepKind
from spawnsafe._pickling.reopening import attributes_set_by
from spawnsafe._project.origin import is_project
from spawnsafe._report import paths

_CONTAINERS = (dict, list, tuple, set, frozenset)
# A culprit is looked for this many steps above a part. Libraries don't nest deeper, and long chains stay cheap.
_HIGHEST = 24


def outermost(location: ObjectPath) -> ObjectPath:
    """Return the outermost library object that has this one among its own parts, or else the same location."""
    blamed = step = location
    for _ in range(_HIGHEST):
        if (holder := step.parent) is None:
            break
        cls = type(holder.obj)
        if _is_librarys_part(cls, step):
            blamed = holder
        elif not is_library(holder.obj if cls is types.FunctionType or issubclass(cls, type) else cls):
            break
        step = holder
    return blamed


def _is_librarys_part(cls: type, step: ObjectPath) -> bool:
    """Return whether a library made this part of an instance, as opposed to being handed it by the user."""
    torch = sys.modules.get("torch")
    holders = (*_CONTAINERS, types.FunctionType, types.MethodType, type, BaseProcess, types.SimpleNamespace)
    if issubclass(cls, holders) or (torch is not None and issubclass(cls, torch.nn.Module | torch.Tensor)):
        return False
    if step.step_kind not in (StepKind.ATTRIBUTE, StepKind.HELD):
        return False
    name = step.key if step.step_kind is StepKind.ATTRIBUTE else paths.held_name(step)
    if name is None or name.startswith("_"):
        base = next(filter(is_library, cls.__mro__))
        return base is cls or name in attributes_set_by(base)
    libraries = [base for base in cls.__mro__ if is_library(base)]
    constructors = (getattr(vars(base).get("__init__"), "__code__", None) for base in libraries)
    is_argument = any(name in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount] for c in constructors if c)
    return name in attributes_set_by(libraries[0]) and not is_argument


def is_library(definition: object) -> bool:
    """Return whether a class or function belongs to Python or to an installed package, which users don't edit."""
    module = str(getattr(definition, "__module__", "builtins"))
    return module in sys.modules and not is_project(module)
