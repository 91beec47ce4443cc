"""Finds what to blame for a part that can't be sent: the outermost library object, and the user's attribute."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import sys
import textwrap
import types
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from spawnsafe._pickling.inspection import namespace_of, pickles_itself
from spawnsafe._pickling.object_path import ObjectPath, StepKind
from spawnsafe._pickling.reopening import attributes_set_by
from spawnsafe._report import paths

_CONTAINERS = (dict, list, tuple, set, frozenset)
# A culprit is looked for this many steps above a part. Libraries don't nest deeper, and long chains stay cheap.
_HIGHEST = 24
# A longer string in the user's source is quoted only if it names a file, since it may be a secret.
_LONGEST_QUOTED = 3
_LOOPS = (ast.For, ast.While)


class Attribute(NamedTuple):
    """An attribute of one of the user's own classes."""

    owner: type
    name: str

    @property
    def can_drop(self) -> bool:
        """Whether a one-line `__getstate__` would replace nothing, and would see the attribute."""
        has_slots = any(vars(base).get("__slots__") for base in self.owner.__mro__)
        return not (has_slots or pickles_itself(self.owner))


def outermost(location: ObjectPath) -> ObjectPath:
    """Return the outermost library object that has this one among its own parts, or else the same location."""
    blamed = step = location
    for _ in range(_HIGHEST):
        if (holder := step.parent) is None:
            break
        cls = type(holder.obj)
        if _is_librarys_part(cls, step):
            blamed = holder
        elif not _is_library(holder.obj if cls is types.FunctionType or issubclass(cls, type) else cls):
            break
        step = holder
    return blamed


def users_attribute(location: ObjectPath | None) -> Attribute | None:
    if location is None or location.parent is None or location.step_kind is not StepKind.ATTRIBUTE:
        return None
    owner = type(location.parent.obj)
    is_plain = location.key.isidentifier() and not issubclass(owner, type)
    return Attribute(owner, location.key) if is_plain and not _is_library(owner) else None


def creating_code(attribute: Attribute) -> str | None:
    """Return the one expression in the class that makes the attribute, if it can be quoted and put in a lambda."""
    with contextlib.suppress(Exception):
        source = "".join(_source(each) for each in vars(attribute.owner).values())
        tree = ast.parse(source)
        in_loops = {inner for node in ast.walk(tree) if isinstance(node, _LOOPS) for inner in ast.walk(node)}
        (assignment,) = (
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign) and [*map(ast.unparse, node.targets)] == [f"self.{attribute.name}"]
            if not isinstance(node.value, ast.Constant)
        )
        is_made_here = isinstance(assignment.value, ast.Call | ast.GeneratorExp) and assignment not in in_loops
        if is_made_here and all(map(_may_quote, ast.walk(assignment.value))):
            return ast.unparse(assignment.value)
    return None


def _source(member: object) -> str:
    return textwrap.dedent(inspect.getsource(member)) if isinstance(member, types.FunctionType) else ""


def _may_quote(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        return len(node.value) <= _LONGEST_QUOTED or os.path.exists(node.value)
    return not (isinstance(node, ast.Name) and node.id == "super")  # which a lambda can't call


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
        base = next(filter(_is_library, cls.__mro__))
        return base is cls or name in attributes_set_by(base)
    libraries = [base for base in cls.__mro__ if _is_library(base)]
    constructors = (getattr(vars(base).get("__init__"), "__code__", None) for base in libraries)
    is_argument = any(name in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount] for c in constructors if c)
    return name in attributes_set_by(libraries[0]) and not is_argument


def _is_library(definition: object) -> bool:
    """Return whether a class or function belongs to Python or to an installed package, which users don't edit."""
    module = str(getattr(definition, "__module__", "builtins"))
    if module.partition(".")[0] in (*sys.builtin_module_names, "spawnsafe", "torch"):
        return True
    file = str(namespace_of(sys.modules.get(module)).get("__file__") or "")
    is_installed = "site-packages" in file or "dist-packages" in file
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and file.startswith(sys.base_prefix)
    return is_installed or is_standard or (not file and module in sys.modules and not module.endswith("main__"))
