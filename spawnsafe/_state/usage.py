"""Tells which of the project's modules and globals a child may use. The rest of the state can then cost little."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from spawnsafe._project import main_script, sources, top_imports
from spawnsafe._project.functions import functions_of_module
from spawnsafe._project.main_script import Script
from spawnsafe._project.module_tops import imports_at_top, top_of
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
        self.script = script or main_script.current()  # even if it goes by value
        self.code = ReachableCode(project.packages)
        # The modules that importing the script does not import, and the search from their tops.
        self.late_modules: list[str] = []
        self.on_import = ReachableCode(project.packages)
        self.code.add(*roots)
        # What any function of the script loads as a global.
        main = project.modules.get("__main__", {}) if runs_anything and script else {}
        codes = [function.__code__ for function in functions_of_module(main) if function.__globals__ is main]
        self._loaded = {name for code in codes for name in global_uses(code).read}

    def complete(self) -> None:
        """Finish the search, once `code` has all its roots."""
        self.code.add_all_that_may_be_used()
        # A module that this process has never imported has no functions to search.
        self._runs_anything = self._runs_anything or self.code.imports_unloaded_module()
        script = self.script
        early = top_imports.closure(frozenset(script.imports), frozenset(self._project.modules)) if script else ()
        late = self.modules().difference(early, ["__main__"])
        for name in late if script or not self._runs_anything else ():
            if code := sources.code_of(namespace := self._project.modules[name]):
                top, loaded = top_of(code)
                called = filter(callable, map(namespace.get, loaded))
                self.on_import.add(types.FunctionType(top, namespace), *called)
        # Nothing tells when a notebook has imported a module.
        self.late_modules = [name for name in self._project.modules if name in late and script]

    def is_read(self, namespace: dict[str, Any], name: str) -> bool:
        """Whether code that is sent, or code that it calls, reads a global."""
        return (id(namespace), name) in self.code.reads

    def is_wanted(self, namespace: dict[str, Any], name: str, is_bound_by_import: bool) -> bool:
        """Whether a global must be sent, however large it is."""
        is_read = self.is_read(namespace, name) or (id(namespace), name) in self.on_import.reads
        if is_read or (self._runs_anything and is_bound_by_import):
            return True
        return not is_bound_by_import and not self._loaded.isdisjoint((name, "globals", "eval", "exec"))

    def modules(self) -> set[str]:
        """Return the modules that a child is to import: those that it uses, and those that it would import anyway."""
        everything = set(self._project.modules)
        if self._runs_anything:
            return everything
        words = {*(self._script.import_words if self._script else ()), *self.code.mentioned}
        return self._imported_with(words, self.code.modules & everything | self._plugins()) or everything

    def _plugins(self) -> set[str]:
        """Return the modules that the script imports for their effect, if that may be on a library which is in use."""
        names = {name.rpartition(".")[2] for name in self.script.imports_for_effect} if self.script else set()
        libraries = {name.partition(".")[0] for name in self.code.modules - self._project.modules.keys()}
        libraries -= sys.stdlib_module_names
        return {
            module
            for module, namespace in self._project.modules.items()
            if module.rpartition(".")[2] in names and (code := sources.code_of(namespace))
            if any(name.partition(".")[0] in libraries for name in imports_at_top(code))
        }

    def _imported_with(self, names: Iterable[str], used: set[str]) -> set[str] | None:
        """Return the modules that these names and these modules lead to, or None if that may be any."""
        words, found, new = set(names), {"__main__", *used}, used - set(MAIN_NAMES)
        while _DYNAMIC_IMPORTS.isdisjoint(words):
            for name in new:
                namespace = self._project.modules[name]
                words.update(getattr(sources.code_of(namespace), "co_names", namespace), [name])
            parts = {part for word in words for part in word.split(".")}
            new = {name for name in self._project.modules.keys() - found if name.rpartition(".")[2] in parts}
            if not new and _DYNAMIC_IMPORTS.isdisjoint(words):
                return found
            found |= new
        return None
