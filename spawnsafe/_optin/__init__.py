"""The opt-in: each patch is made when its module is imported, so that this imports no torch."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
from collections.abc import Iterator

from spawnsafe._base.import_hooks import ImportHook
from spawnsafe._optin import patches

_in_force: patches.Patches | None = None


def install(workers: bool = False) -> None:
    global _in_force
    if _in_force is not None and workers and not _in_force.moves_workers:
        uninstall()
    if _in_force is None:
        _in_force = patches.Patches(functools.partial(install, workers), moves_workers=bool(workers))
        sys.meta_path.insert(0, _hook)
        for name in patches.BY_MODULE:
            if sys.modules.get(name) is not None:
                _patch(name, sys.modules[name])


def uninstall() -> None:
    global _in_force
    if _hook in sys.meta_path:
        sys.meta_path.remove(_hook)
    if _in_force is not None:
        _in_force.undo()
        _in_force = None


@contextlib.contextmanager
def _after_import(name: str, module: types.ModuleType) -> Iterator[None]:
    yield
    _patch(name, module)


def _patch(name: str, module: types.ModuleType) -> None:
    """Patch one module. A fault of ours switches the opt-in off, because it must not break the user's import."""
    if _in_force is None:  # a lazy import may finish after `uninstall`
        return
    try:
        patches.BY_MODULE[name](_in_force, module)
    except Exception as error:
        uninstall()
        if os.environ.get("SPAWNSAFE"):  # or every child process would repeat the line
            os.environ["SPAWNSAFE"] = "0"
        patches.say(f"could not patch {name} ({error!a}); staying off")


_hook = ImportHook(patches.BY_MODULE.keys(), _after_import)
