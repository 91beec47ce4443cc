"""The first thing that a child does, whether it is a rank or a worker."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import spawn
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.gc_pause import OLDEST, gc_paused
from spawnsafe._base.import_hooks import ImportHook
from spawnsafe._child import ddp
from spawnsafe._child.failure import MissingGlobalError
from spawnsafe._ipc.payload_file import MappedPayload
from spawnsafe._ipc.protocol import ChildConfig, ScriptImportError
from spawnsafe._project.modules import when_imported
from spawnsafe._project.sources import KeptFinder, repeating
from spawnsafe._received import received
from spawnsafe._upstream import mp_internals

# What a warm start has put off until the child has its own variables.
before_script: list[Callable[[], None]] = []


def bootstrap(config: ChildConfig, rank: int | None = None) -> MappedPayload:
    """Install the parent's patches, import the main script, and open the payload."""
    config.setup()
    allow_breakpoints()
    while before_script:
        before_script.pop()()
    # Importing torch frees next to nothing, so collections would only scan a growing heap. The script may free a lot,
    # so for that only the full ones are put off.
    sys.meta_path.insert(0, hook := ImportHook(["torch"], lambda name, module: gc_paused()))
    try:
        with gc_paused(OLDEST):
            _import_main_script(config.main_script, config.before_import() if config.before_import else None)
        _confirm(config.names_to_confirm)
        if rank is not None:
            import torch  # noqa: F401  # as under torch's launcher, and after the script has set its variables
        payload = config.payload.open()
    finally:
        if hook in sys.meta_path:
            sys.meta_path.remove(hook)
    if "torch" in sys.modules:
        ddp.install(rank)
    return payload


def _confirm(names: Iterable[tuple[str, str]]) -> None:
    for module, name in names:
        try:
            _rebuild.imported_global(module, name)
        except (ImportError, KeyError):
            raise MissingGlobalError(f"importing {module} does not give it {name}") from None


def _import_main_script(how: Mapping[str, str], kept: KeptFinder | None) -> None:
    if how and kept:
        _repeat_import(how, kept)
    elif how:
        spawn.prepare(dict(how))
    elif mp_internals.is_bootstrapping():  # the parent's code comes by value, and takes over the empty `__main__`
        received.empty_main.append(sys.modules["__main__"])


def _repeat_import(how: Mapping[str, str], kept: KeptFinder) -> None:
    try:
        with repeating():
            with contextlib.suppress(OSError):  # `main()` may have left the folder in which the top has run
                os.chdir(mp_internals.original_directory())
            if not kept.import_script(how.get(mp_internals.MAIN_FROM_NAME)):
                spawn.prepare(dict(how))
    except (Exception, SystemExit) as error:
        raise ScriptImportError("the script's top fails when it runs a second time") from error


def allow_breakpoints() -> None:
    """Replace `pdb.set_trace`, which `breakpoint()` calls. It would read the input that multiprocessing has closed."""
    when_imported(["pdb"], lambda name: setattr(sys.modules[name], "set_trace", _set_trace))


def _set_trace(*, header: str | None = None, **options: Any) -> None:
    from spawnsafe._child import debugger

    debugger.stop_in(sys._getframe(1), header, options)
