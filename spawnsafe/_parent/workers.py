"""Starts a plain process, such as a DataLoader worker, with the conversions but without fork or supervision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spawnsafe import _options
from spawnsafe._child import bootstrap
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._ipc.protocol import ChildConfig
from spawnsafe._parent import multiprocessing_patches, preflight, start
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._pickling.main_script import reimportable
from spawnsafe._pickling.pack import Packer
from spawnsafe._report import findings
from spawnsafe._report.report import warn
from spawnsafe._tracebacks import short_traceback
from spawnsafe._upstream import mp_internals


@short_traceback
@gc_paused()
def start_worker(process: Any, popen: start.Popen, method: str) -> Any:
    """Pack a Process and start its child through `popen`. Return the popen object."""
    mp_internals.refuse_start_during_import()
    packer = preflight.worker_packer(process, reimportable(), _options.read({}))
    payload, report = preflight.run(packer, nprocs=0)
    if not report.ok:
        raise findings.refusal(report)
    file = PayloadFile(payload, 1, method)
    try:
        warn(report)
        # A fork server imports the script once for all its children, which is worth keeping.
        server_imports_main = method == "forkserver" and packer.receiver.script is not None
        load = Call(bootstrap.load_worker, child_config(file, packer))
        return start.spawn_child(process.name, load, popen, server_imports_main)
    finally:
        file.close()


def child_config(file: PayloadFile, packer: Packer) -> ChildConfig:
    """Return the config for a child, rank or worker, that is to load what this packer has packed."""
    multiprocessing_patches.children = packer.receiver
    before_import = packer.snapshot.before_import() if packer.snapshot else None
    return ChildConfig(file, packer.receiver.script_import(), child_setup(), before_import)


def child_setup() -> Callable[[], None]:
    """Return the function that gives a child this process's patches."""
    return multiprocessing_patches.inherited_setup or multiprocessing_patches.install
