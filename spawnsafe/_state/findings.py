"""Puts into words the state that does not reach a child. A finding names state, and never holds its value."""

from __future__ import annotations

from collections.abc import Iterable

from spawnsafe._pickling.pack import NotInherited
from spawnsafe._report import paths
from spawnsafe._report.finding import Finding

SWITCH = "inherit=True, or SPAWNSAFE_INHERIT=1"
# The kind of state without which no child starts.
REGISTERED_STATE = "registered-state"
# The reason and the fix for each kind.
KINDS = {
    "left-behind": ("The parent has set this, and a new process would not have it.", f"Launch with {SWITCH}."),
    "stale-global": (
        "The parent has changed this global since it was imported, and the children read their own import's value.",
        f"To send the parent's, launch with {SWITCH}. To keep this start and hear no more, pass inherit=False.",
    ),
    "edited-file": (
        "This file has changed since it was imported, and a child would run other code than this process does.",
        "Undo the change, reload the module with importlib.reload(), or start the program again.",
    ),
    "not-inherited": (
        "It can't travel. A child keeps what its own import has made if that is alike, and else fails if it uses it.",
        "If a child needs it, make it there, or use spawnsafe.per_process().",
    ),
    "provider-failed": (
        "The function that captures this state has raised, so the launch goes on without it.",
        "Upgrade spawnsafe, or the plug-in that registers it.",
    ),
    REGISTERED_STATE: (
        "The program has registered this for its children, but capturing it has raised, or it can't travel.",
        "Correct it so that it gives plain data, or make the setting in the child.",
    ),
    "own-lock": ("Each child has its own lock in this place.", ""),
    "unread": (
        "It is large or can't travel, and no code that is sent names it, so it stays behind.",
        "Pass it in args, or keep it in the dataset.",
    ),
}


def named(kind: str, names: Iterable[str]) -> list[Finding]:
    return [Finding(kind, name, "", *KINDS[kind]) for name in names]


def not_inherited(items: Iterable[NotInherited]) -> list[Finding]:
    return [
        Finding(kind, path, paths.type_name(subject) if subject else "", *KINDS[kind])
        for kind, path, subject, _ in dict.fromkeys(items)
    ]
