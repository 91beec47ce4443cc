"""Puts into words the state that does not reach a child. A finding names state, and never holds its value."""

from __future__ import annotations

from collections.abc import Iterable

from spawnsafe._pickling.pack import NotInherited
from spawnsafe._project.origin import is_project
from spawnsafe._report import paths
from spawnsafe._report.finding import Finding
from spawnsafe._state import settings
from spawnsafe._upstream import mp_internals

SWITCH = "inherit=True, or SPAWNSAFE_INHERIT=1"
# The reason and the fix for each kind.
KINDS = {
    "left-behind": ("The parent has set this, and a new process would not have it.", f"Launch with {SWITCH}."),
    "settings-lost": (
        "The ranks don't import the script, so they start without this setting.",
        f"Launch with {SWITCH}.\nOr set it inside fn, and launch with inherit=False.",
    ),
    "not-inherited": (
        "It can't travel, so each child keeps what its own import has made.",
        "If a child needs it, make it there, or use spawnsafe.per_process().",
    ),
    "provider-failed": (
        "The function that captures this state has raised, so the launch goes on without it.",
        "Correct that function, or upgrade the package that registers it.",
    ),
    "own-lock": ("Each child has its own lock in this place.", ""),
    "cached-results": ("Each child starts with an empty cache.", ""),
    "unread": ("It is large or can't travel, and no function names it, so it stays behind.", "Pass it in args."),
    "fork-differs": (
        "Importing the script in a new process failed, so forked ranks start without what that import would set.",
        f"Set it inside fn, or launch with {SWITCH}.",
    ),
}


def named(kind: str, names: Iterable[str]) -> list[Finding]:
    return [Finding(kind, name, "", *KINDS[kind]) for name in names]


def lost_settings() -> list[Finding]:
    """Return the warnings for a launch without `inherit` whose ranks don't import the script."""
    if not is_project(mp_internals.script_globals()):  # a test runner, say, whose settings are not the user's
        return []
    seeds = [name for name in settings.seeded_streams() if name.startswith("torch")]
    return named("settings-lost", [*settings.changed_numeric_settings(), *seeds])


def not_inherited(items: Iterable[NotInherited]) -> list[Finding]:
    return [
        Finding(kind, path, paths.type_name(subject) if subject else "", *KINDS[kind])
        for kind, path, subject, _ in dict.fromkeys(items)
    ]
