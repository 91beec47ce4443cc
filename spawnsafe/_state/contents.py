"""What counts as state: which modules, and which of their globals and class attributes."""

from __future__ import annotations

import collections
import enum
import functools
import sys
import types
from typing import Any

from spawnsafe._base.inspection import definer, namespace_of
from spawnsafe._project import sources
from spawnsafe._project.bytecode import words_in
from spawnsafe._project.functions import unwrap_descriptor
from spawnsafe._project.modules import ATOMS, Project, is_dunder
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._state import fields

# The dunder names of plain data that Python keeps in modules and classes.
_PYTHONS_NAMES = {"name", "doc", "package", "path", "file", "cached", "builtins", "spec", "loader", "all", "module"}
_PYTHONS_NAMES |= {"annotations", "annotate", "warningregistry", "slots", "slotnames", "firstlineno", "hash", "total"}
_PYTHONS_NAMES |= {"conditional_annotations", "dataclass_fields"}
DICTS = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, set, collections.deque)
_PLAIN_DATA = frozenset({*ATOMS, *DICTS, *SEQUENCES})


def is_simple(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and len(value) < 20 and all(map(is_simple, value)))


def is_data(name: str, value: Any) -> bool:
    """Return whether a field holds neither code nor something of Python's own."""
    is_pythons = is_dunder(name) or name.startswith("_abc_")
    cls = type(unwrap_descriptor(value))
    return not (is_pythons or definer(cls, "__get__") or issubclass(cls, type | types.ModuleType))


def state_of_module(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return a module's globals, without Python's own and IPython's."""
    shell = getattr(namespace.get("get_ipython"), "__self__", None)
    hidden = getattr(shell, "user_ns_hidden", {})
    return {
        name: value
        for name, value in list(namespace.items())
        if (not is_dunder(name) or _is_own_dunder(name, value))
        and name.isidentifier()
        and hidden.get(name, fields.ABSENT) is not value
    }


def state_of_class(cls: type, project: Project) -> dict[str, Any]:
    """Return a class's attributes, without those that Python or a library's metaclass keeps there."""
    found = {}
    for name, value in list(vars(cls).items()):
        if is_dunder(name) or name.startswith("_abc_") or isinstance(cls, enum.EnumMeta):
            # A library's metaclass keeps its workings under names like `__pydantic_fields__`.
            is_own = _is_own_dunder(name, value) and ("_" not in name[2:-2] or _module_mentions(cls.__module__, name))
            is_own |= isinstance(cls, enum.EnumMeta) and name[-1] != "_" and type(value) in _PLAIN_DATA
            wanted = is_own or (not isinstance(value, type) and project.owns(value))
        else:
            is_code = callable(unwrap_descriptor(value))
            wanted = is_code or not definer(type(value), "__get__") or project.owns(type(value))
        if wanted:
            found[name] = value
    return found


def _is_own_dunder(name: Any, value: Any) -> bool:
    """Whether plain data has a name like `__registry__`, which neither Python nor its standard library has given it."""
    is_plain = type(value) in _PLAIN_DATA and type(name) is str
    return is_plain and is_dunder(name) and name[2:-2] not in _PYTHONS_NAMES


@functools.cache
def _module_mentions(module: str, name: str) -> bool:
    code = sources.code_of(namespace_of(sys.modules.get(module))) or module_code(module)
    return code is not None and name in words_in(code)


def state_by_path(namespace: dict[str, Any], project: Project) -> dict[str, Any]:
    """Return a module's globals, and the attributes of the classes that it defines as "Class.name"."""
    found = state_of_module(namespace)
    for name, cls in list(found.items()):
        if issubclass(type(cls), type) and cls.__module__ == namespace["__name__"]:
            found.update({f"{name}.{key}": value for key, value in state_of_class(cls, project).items()})
    return found


def modules_to_send(project: Project) -> dict[str, dict[str, Any]]:
    """Return the project's modules, except those that are being imported and test files that are not running."""
    running, frame = set(), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        running.add(frame.f_globals.get("__name__"))
    found = {}
    for name, namespace in project.modules.items():
        last = name.rpartition(".")[2]
        idle_test = (
            "@pytest_ar" in namespace and (last.startswith("test") or last.endswith("_test")) and name not in running
        )
        if not idle_test and not getattr(namespace.get("__spec__"), "_initializing", False):
            found[name] = namespace
    return found
