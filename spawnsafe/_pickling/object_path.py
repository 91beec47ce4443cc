"""How the tracing pickler came to an object: a chain of steps, turned into text only if someone asks."""

from __future__ import annotations

import enum
from typing import Any

HEAD_STEPS = 12


class StepKind(enum.Enum):
    LABEL = enum.auto()  # the key is the text
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    KEY = enum.auto()  # the object is a dictionary's key; the step's key is its position
    MEMBER = enum.auto()  # of a set
    HELD = enum.auto()  # the owner's reduction gave it, under no name


class ObjectPath:
    __slots__ = ("depth", "head", "key", "obj", "parent", "step_kind")

    def __init__(self, parent: ObjectPath | None, step_kind: StepKind, key: Any, obj: Any) -> None:
        self.parent, self.step_kind, self.key, self.obj = parent, step_kind, key, obj
        self.depth: int = 1 if parent is None else parent.depth + 1
        # The last of the first HEAD_STEPS steps, so that a long path is shortened without walking it.
        self.head: ObjectPath | None = None
        if parent is not None and self.depth > HEAD_STEPS:
            self.head = parent.head or parent
