"""The steps that set the parent's state in a child. discovery.py lists them, and writer.py writes them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.pack import NotInherited
from spawnsafe._project.modules import Project
from spawnsafe._state import fields
from spawnsafe._state.libraries import Libraries, Patch
from spawnsafe._state.usage import Usage


class Step(NamedTuple):
    """A call that sets something in the child, and may fail without harm to the others."""

    call: Call
    path: str
    value: Any = None
    # Whether code that is sent reads the global in which the value lies.
    is_read: bool = True
    # The container or instance that stays incomplete if the step fails.
    holder: object = None
    # A failure is no loss if the child's import has made the same thing.
    silent: bool = False
    # Where the value goes, unless the step fills a container.
    place: fields.Place | None = None
    # False where an assignment to the name in the project's code is most likely the one that the import makes.
    may_be_rebound: bool = True
    # The kind of finding if it can't be written.
    failure_kind: str = "not-inherited"


@dataclass
class Plan:
    # Each object that has a counterpart, with the call that finds the counterpart, by the object's id.
    counterparts: dict[int, tuple[object, Call]] = field(default_factory=dict)
    # No import may come after the settings, which it could overrule.
    imports: list[Step] = field(default_factory=list)
    # Numbers, strings and counterparts come first, because loading a copy may run code that reads them.
    simple: list[Step] = field(default_factory=list)
    copies: list[Step] = field(default_factory=list)
    last: list[Step] = field(default_factory=list)
    # The globals that no known code reads. They are sent only if they are small.
    unread: list[Step] = field(default_factory=list)
    not_inherited: list[NotInherited] = field(default_factory=list)
    # The globals of the modules that a child is not to import.
    unimported: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Captured:
    """What `ParentState` has found."""

    project: Project
    libraries: Libraries
    patches: list[Patch]
    usage: Usage
    settings: list[Step] = field(default_factory=list)
    providers: list[Step] = field(default_factory=list)
    last: list[Step] = field(default_factory=list)
    failed_providers: list[NotInherited] = field(default_factory=list)
    counterparts: dict[int, tuple[object, Call]] = field(default_factory=dict)
