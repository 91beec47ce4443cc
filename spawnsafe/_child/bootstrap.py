"""The first thing that a child does, whether it is a rank or a worker."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from multiprocessing import spawn
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._child import ddp
from spawnsafe._import_hooks import ImportHook
from spawnsafe._ipc.payload_file import MappedPayload
from spawnsafe._ipc.protocol import ChildConfig
from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._upstream import mp_internals


def bootstrap(config: ChildConfig, rank: int | None = None) -> MappedPayload:
    """Install the parent's patches, import the main script, and open the payload."""
    config.setup()
    if config.inherit:
        config.inherit()
    # Importing torch frees next to nothing, so collections would only scan a growing heap. The script may free a lot.
    sys.meta_path.insert(0, hook := ImportHook(["torch"], lambda name, module: gc_paused()))
    try:
        _import_main_script(config.main_script)
        if rank is not None:
            import torch  # noqa: F401  # as under torch's launcher, and after the script has set its variables
        payload = config.payload.open()
    finally:
        if hook in sys.meta_path:
            sys.meta_path.remove(hook)
    if "torch" in sys.modules:
        ddp.install(rank)
    return payload


def load_worker(config: ChildConfig) -> Any:
    """Return the Process object that a plain process start has sent. multiprocessing then runs it."""
    process, left_out = bootstrap(config).load()
    warn(Report(warnings=findings.left_out(left_out)))
    return process


def _import_main_script(how: Mapping[str, str]) -> None:
    if how:
        spawn.prepare(dict(how))
    elif mp_internals.is_bootstrapping():  # the parent's code comes by value, and takes over the empty `__main__`
        _rebuild.empty_main.append(sys.modules["__main__"])
