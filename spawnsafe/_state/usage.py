"""Tells which of the project's modules and globals a child may use. The rest of the state can then cost little."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from spawnsafe._project import sources
from spawnsafe._project.functions import functions_of_module
from spawnsafe._project.main_script import Script
from spawnsafe._project.modules import Project
from spawnsafe._project.reachable import ReachableCode
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream.python_internals import global_uses

_DYNAMIC_IMPORTS = frozenset(
    {"import_module", "__import__", "iter_modules", "walk_packages", "spec_from_file_location"}
)


class Usage:
    """A DataLoader's worker runs only what it is sent. Any other child `runs_anything` of the project."""

    def __init__(self, project: Project, script: Script | None, roots: Iterable[Any], runs_anything: bool) -> None:
        self._project, self._script, self._runs_anything = project, script, runs_anything
        self.code = ReachableCode(project.packages)
        self.code.add(*roots)
        self.code.add_all_that_may_be_used()
        # What any function of the script loads as a global.
        main = project.modules.get("__main__", {}) if runs_anything and script else {}
        codes = [function.__code__ for function in functions_of_module(main) if function.__globals__ is main]
        self._loaded = {name for code in codes for name in global_uses(code).read}

    def is_read(self, namespace: dict[str, Any], name: str) -> bool:
        """Whether code that is sent, or code that it calls, reads a global."""
        return (id(namespace), name) in self.code.reads

    def is_wanted(self, namespace: dict[str, Any], name: str, is_bound_by_import: bool) -> bool:
        """Whether a global must be sent, however large it is."""
        if self.is_read(namespace, name) or (self._runs_anything and is_bound_by_import):
            return True
        return not is_bound_by_import and not self._loaded.isdisjoint((name, "globals", "eval", "exec"))

    def modules(self) -> set[str]:
        """Return the modules that a child is to import: those that it uses, and those that it would import anyway."""
        everything = set(self._project.modules)
        words = {*(self._script.imported_names if self._script else ()), *self.code.mentioned}
        found = {"__main__", *(self.code.modules & everything)}
        new = found - set(MAIN_NAMES)
        while not self._runs_anything and _DYNAMIC_IMPORTS.isdisjoint(words):
            for name in new:
                namespace = self._project.modules[name]
                words.update(getattr(sources.code_of(namespace), "co_names", namespace), [name])
            parts = {part for word in words for part in word.split(".")}
            new = {name for name in everything - found if name.rpartition(".")[2] in parts}
            if not new and _DYNAMIC_IMPORTS.isdisjoint(words):
                return found
            found |= new
        return everything
