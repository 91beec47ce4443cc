"""Reads the user's own class, so that a fix can print lines of code that work as typed."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from spawnsafe._base.inspection import instance_dict, pickles_itself
from spawnsafe._pickling.object_path import ObjectPath, StepKind
from spawnsafe._report.blame import is_library

# A longer string in the user's source is quoted only if it names a file, since it may be a secret.
_LONGEST_QUOTED = 3


class Attribute(NamedTuple):
    """An attribute of an instance of the user's class. `aliases` are all of its attributes that hold that object."""

    owner: type
    name: str
    aliases: tuple[str, ...]


class _Assignment(NamedTuple):
    """A statement in a method that assigns to an attribute of `self`."""

    cls: type
    method: Any
    tree: ast.Module
    statement: ast.Assign | ast.AnnAssign
    target: str


def users_attribute(location: ObjectPath | None) -> Attribute | None:
    """Return the attribute that a location ends in, if it belongs to a class that the user can edit."""
    if location is None or location.parent is None or location.step_kind is not StepKind.ATTRIBUTE:
        return None
    owner = type(location.parent.obj)
    if not location.key.isidentifier() or issubclass(owner, type) or is_library(owner):
        return None
    aliases = (name for name, value in instance_dict(location.parent.obj).items() if value is location.obj)
    return Attribute(owner, location.key, (location.key, *aliases))


def may_be_partly_read(obj: object) -> bool:
    """Return whether this is an iterator that a new one would not continue, but start over."""
    if type(obj) is types.GeneratorType:
        return inspect.getgeneratorstate(obj) != inspect.GEN_CREATED
    return hasattr(type(obj), "__next__") and not hasattr(type(obj), "seek")  # a file is opened again


def for_leaving_out(owner: type, names: Iterable[str]) -> dict[str, str]:
    """Return the fields of a one-line `__getstate__`, unless that would replace another or miss some slots."""
    if pickles_itself(owner) or any(vars(base).get("__slots__") for base in owner.__mro__):
        return {}
    return {"owner": owner.__name__, "dropped": ", ".join(f"{name!r}: None" for name in names)}


def for_wrapping(attribute: Attribute) -> dict[str, str]:
    """Return the fields of a fix that wraps the attribute's value, if exactly one statement makes that value."""
    with contextlib.suppress(Exception):
        (found,) = _assignments(attribute)
        value, code = found.statement.value, found.method.__code__
        if not isinstance(value, ast.Call | ast.GeneratorExp) or not _can_be_delayed(found) or _is_set_up(found):
            return {}
        fields = {"attribute": found.target, "maker": found.cls.__name__}
        file = os.path.basename(code.co_filename)
        if found.method.__globals__.get("spawnsafe") is not sys.modules["spawnsafe"]:
            fields["file_without_import"] = file
        if len(_targets(found.statement)) == 1 and all(map(_may_quote, ast.walk(value))):
            return {**fields, "made": ast.unparse(value)}
        return {**fields, "place": f"{file}:{code.co_firstlineno + found.statement.lineno - 1}"}
    return {}


def _assignments(attribute: Attribute) -> Iterator[_Assignment]:
    """Yield the statements that give the attribute a value other than a constant such as None."""
    for cls in (cls for cls in attribute.owner.__mro__ if not is_library(cls)):
        is_mangled = attribute.name.startswith(f"_{cls.__name__}__")
        target = f"self.{attribute.name.removeprefix(f'_{cls.__name__}') if is_mangled else attribute.name}"
        members = (member.fget if type(member) is property else member for member in vars(cls).values())
        for method in (member for member in members if type(member) is types.FunctionType):
            if attribute.name in method.__code__.co_names and not method.__code__.co_filename.startswith("<string>"):
                tree = ast.parse(textwrap.dedent(inspect.getsource(method.__code__)))
                for node in ast.walk(tree):
                    if isinstance(node, ast.Assign | ast.AnnAssign) and target in _targets(node):  # noqa: SIM102
                        if node.value is not None and not isinstance(node.value, ast.Constant):
                            yield _Assignment(cls, method, tree, node, target)


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[str]:
    return [*map(ast.unparse, statement.targets if isinstance(statement, ast.Assign) else [statement.target])]


def _can_be_delayed(found: _Assignment) -> bool:
    """Return whether the value means the same in a lambda, which reads its variables later and can't call super()."""
    nodes, statement = list(ast.walk(found.tree)), found.statement
    if any(statement in ast.walk(node) for node in nodes if isinstance(node, ast.For | ast.While)):
        return False
    stores = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    unsafe = {"super", *(node.id for node in stores if node.lineno > (statement.end_lineno or 0))}
    return not any(isinstance(node, ast.Name) and node.id in unsafe for node in ast.walk(statement))


def _is_set_up(found: _Assignment) -> bool:
    """Return whether the same method goes on to change the object. A factory would make it without that change."""
    for node in ast.walk(found.tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            part: ast.AST = node.value.func
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            part = node
        else:
            continue
        if ast.unparse(part).startswith((f"{found.target}.", f"{found.target}[")):
            return True
    return False


def _may_quote(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        return len(node.value) <= _LONGEST_QUOTED or node.value == ":memory:" or os.path.exists(node.value)
    return True
