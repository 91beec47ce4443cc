"""Writes an object's location as the expression that the user would type."""

from __future__ import annotations

import contextlib
import enum
import inspect
import sys
import types
from multiprocessing.process import BaseProcess
from typing import Any

from spawnsafe._base.inspection import instance_dict
from spawnsafe._pickling.object_path import HEAD_STEPS, ObjectPath, StepKind
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import torch_internals

_TAIL_STEPS = 6
_LONGEST_KEY = 60
_NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def path(location: ObjectPath | None, any_key: bool = False) -> str:
    """Return a location's path. With `any_key` all keys read `[*]`, so paths that differ only in keys are equal."""
    if location is None:
        return "<the launch>"
    if location.head is None or location.depth <= HEAD_STEPS + 2 * _TAIL_STEPS:
        return _text(_last_steps(location, location.depth), any_key)
    skipped = "*" if any_key else f"{location.depth - HEAD_STEPS - _TAIL_STEPS:,}"
    head, tail = _last_steps(location.head, HEAD_STEPS), _last_steps(location, _TAIL_STEPS)
    return f"{_text(head, any_key)} ... {skipped} more steps ... {_text(tail, any_key)}"


def named_part(location: ObjectPath | None) -> ObjectPath | None:
    """Return the nearest object on the path that has a name, such as the tensor that a storage belongs to."""
    while location is not None and location.step_kind is StepKind.HELD and held_name(location) is None:
        location = location.parent
    return location


def type_name(cls: type) -> str:
    name = cls.__qualname__.rpartition("<locals>.")[2]
    module = str(getattr(cls, "__module__", "builtins"))
    return name if module in ("builtins", *MAIN_NAMES) else f"{module}.{name}"


def _last_steps(location: ObjectPath | None, count: int) -> list[ObjectPath]:
    steps: list[ObjectPath] = []
    while location is not None and len(steps) < count:
        steps.append(location)
        location = location.parent
    return steps[::-1]


def _text(steps: list[ObjectPath], any_key: bool) -> str:
    parameter = _parameter(*steps[:3]) if len(steps) >= 3 else None
    if parameter == torch_internals.DATASET_HOLDER and len(steps) > 3:
        parameter, steps = "dataset", steps[1:]
    parts = [parameter] if parameter else []
    for step in steps[3:] if parameter else steps:
        if step.step_kind is StepKind.ITEM and parts and _is_registry(step.parent) and type(step.key) is str:
            indexed = step.key.isdigit()
            parts[-1] = f"[{'*' if any_key else step.key}]" if indexed else _attribute(step.key)
        else:
            parts.append(_step(step, any_key))
    return "".join(parts)


def _parameter(root: ObjectPath, field: ObjectPath, item: ObjectPath) -> str | None:
    """Return the name by which a Process's target knows an argument: `dataset` for `process._args[1]`."""
    if root.parent is not None or not issubclass(type(root.obj), BaseProcess) or item.step_kind is not StepKind.ITEM:
        return None
    if field.key == "_kwargs" and type(item.key) is str and item.key.isidentifier():
        return item.key
    if field.key != "_args":
        return None
    with contextlib.suppress(Exception):
        parameters = list(inspect.signature(instance_dict(root.obj)["_target"]).parameters.values())
        for index, parameter in enumerate(parameters[: item.key + 1]):
            if parameter.kind is parameter.VAR_POSITIONAL:
                return f"{parameter.name}[{item.key - index}]"
        return parameters[item.key].name
    return f"args[{item.key}]"


def _is_registry(step: ObjectPath | None) -> bool:
    """Return whether this is where a torch Module keeps what the user reaches as plain attributes."""
    if step is None or step.parent is None or step.step_kind is not StepKind.ATTRIBUTE:
        return False
    torch = sys.modules.get("torch")
    is_module = torch is not None and issubclass(type(step.parent.obj), torch.nn.Module)
    return is_module and step.key in torch_internals.MODULE_REGISTRIES


def _step(step: ObjectPath, any_key: bool) -> str:
    if step.step_kind is StepKind.LABEL:
        return f".{step.key}" if step.key.startswith("<") and step.parent else step.key
    if step.step_kind is StepKind.ATTRIBUTE:
        return _attribute(step.key)
    if step.step_kind is StepKind.ITEM:
        return "[*]" if any_key else f"[{_key(step.key)}]"
    if step.step_kind is StepKind.HELD:
        name = held_name(step)
        return ".<pickled state>" if name is None else _attribute(name)
    return ".<a key>" if step.step_kind is StepKind.KEY else ".<a member>"


def _attribute(name: str) -> str:
    return f".{name}" if name.isidentifier() and len(name) <= _LONGEST_KEY else f".__dict__[{_key(name)}]"


def _key(key: Any) -> str:
    """Only keys of the simplest types are spelled out: any other `repr` may show values."""
    cls = type(key)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{key.name}"
    if issubclass(cls, str):
        text = str.__repr__(key)
    elif key is None or cls in (bool, float, bytes) or (cls is int and key.bit_length() < 256):
        text = repr(key)
    elif cls is tuple and len(key) <= 4 and not any(type(part) is tuple for part in key):
        text = f"({', '.join(map(_key, key))}{',' * (len(key) == 1)})"
    else:
        return f"<{cls.__name__} key>"
    return text if len(text) <= _LONGEST_KEY else f"{text[: _LONGEST_KEY - 4]}...{text[-1]}"


def held_name(step: ObjectPath) -> str | None:
    """Return the attribute under which an owner keeps an object that its reduction gave without a name."""
    if step.parent is None:
        return None
    owner, obj = step.parent.obj, step.obj
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(type(owner), torch.Tensor | torch.TypedStorage):
        return None  # its insides are of no interest, and some of its fields warn when they are read
    if obj is type(owner):
        return "__class__"
    if obj is instance_dict(owner):
        return "__dict__"
    for name, value in instance_dict(owner).items():
        if value is obj and type(name) is str:
            return name
    for base in type(owner).__mro__:
        for name, field in vars(base).items():
            with contextlib.suppress(Exception):
                if type(field) in _NATIVE_FIELDS and field.__get__(owner) is obj:
                    return name
    return None
