"""Plain process starts, queues, pipes and pools: in a rank, and anywhere after `install()`.

Every rank installs this and few use it, so the picklers are imported on first use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import TYPE_CHECKING, Any

from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._ranks.inside.preparation import import_main, main_script_import
from spawnsafe._upstream import mp_internals

if TYPE_CHECKING:
    from spawnsafe._pickling.receiver_imports import ReceiverImports
    from spawnsafe._ranks.transport.shipment import Delivery

_PROCESS_TYPES = {"spawn": context.SpawnProcess, "forkserver": context.ForkServerProcess}
_stock: dict[tuple[type, str], Any] = {}
# What this process's spawned children can find by name, once it has any.
children: ReceiverImports | None = None
# What a child must run to be set up as this process is. The opt-in puts itself here.
inherited_setup: Callable[[], None] | None = None


def is_installed() -> bool:
    return bool(_stock)


def install() -> None:
    if is_installed():
        return
    for method, cls in _PROCESS_TYPES.items():
        start = functools.partial(_start, stock_popen(method), method)
        _replace(cls, mp_internals.POPEN_HOOK, staticmethod(start))
    _replace(reduction.ForkingPickler, "dumps", classmethod(_dumps))


def uninstall() -> None:
    while _stock:
        (owner, name), original = _stock.popitem()
        setattr(owner, name, original)


def stock_popen(method: str) -> Callable[[Any], Any]:
    cls = _PROCESS_TYPES[method]
    return _stock.get((cls, mp_internals.POPEN_HOOK)) or getattr(cls, mp_internals.POPEN_HOOK)


def _replace(owner: type, name: str, value: Any) -> None:
    _stock[owner, name] = vars(owner)[name]
    setattr(owner, name, value)


def _dumps(cls: type, obj: Any, protocol: int | None = None) -> memoryview:
    from spawnsafe._pickling import messages

    if cls is not reduction.ForkingPickler:  # a subclass has its own ideas
        return _stock[reduction.ForkingPickler, "dumps"].__func__(cls, obj, protocol)
    return messages.dumps(obj, protocol, children)


@gc_paused()
def _start(popen: Callable[[Any], Any], method: str, process: Any) -> Any:
    from spawnsafe._pickling import main_script
    from spawnsafe._pickling.converter import Destination, labelled
    from spawnsafe._pickling.pack import Packer
    from spawnsafe._pickling.receiver_imports import ReceiverImports
    from spawnsafe._ranks.transport.shipment import Shipment
    from spawnsafe._report.report import PreflightError, warn
    from spawnsafe._report.survey import survey

    global children
    mp_internals.refuse_start_during_import()
    children = receiver = ReceiverImports(main_script.reimportable())
    payload, report = survey(Packer(labelled("process", process), Destination.CHILD, receiver), nprocs=0)
    if not report.ok:
        raise PreflightError(report)
    shipment = Shipment(payload, 1, method)
    try:
        warn(report)
        arguments = (shipment, receiver.script_import(), inherited_setup)
        # A fork server imports the script once for all its children, which is worth keeping.
        with main_script_import(method == "forkserver" and receiver.script is not None):
            return popen(mp_internals.Envelope(process.name, lambda: (_arrive, arguments)))
    finally:
        shipment.close()


@gc_paused()
def _arrive(delivery: Delivery, script: dict[str, str], setup: Callable[[], None] | None) -> Any:
    (setup or install)()
    import_main(script)
    process, left_out = delivery.open().load()
    if left_out:
        from spawnsafe._report import findings, report

        report.warn(report.Report(warnings=findings.left_out(left_out)))
    return process
