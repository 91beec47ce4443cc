"""Plain process starts, queues, pipes and pools: in a rank, and anywhere after `install()`.

Every rank installs this and few use it, so the picklers are imported on first use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import TYPE_CHECKING, Any

from spawnsafe import _upstream
from spawnsafe._payload import collector
from spawnsafe._ranks.inside.preparation import import_main, main_script_import

if TYPE_CHECKING:
    from spawnsafe._payload.homes import Homes
    from spawnsafe._ranks.transport.shipment import Delivery

_PROCESS_TYPES = {"spawn": context.SpawnProcess, "forkserver": context.ForkServerProcess}
_stock: dict[tuple[type, str], Any] = {}
# What this process's spawned children can find by name, once it has any.
children: Homes | None = None
# What a child must run to be set up as this process is. The opt-in puts itself here.
inherited_setup: Callable[[], None] | None = None


def is_installed() -> bool:
    return bool(_stock)


def install() -> None:
    if is_installed():
        return
    for method, cls in _PROCESS_TYPES.items():
        start = functools.partial(_start, stock_popen(method), method)
        _replace(cls, _upstream.POPEN_HOOK, staticmethod(start))
    _replace(reduction.ForkingPickler, "dumps", classmethod(_dumps))


def uninstall() -> None:
    while _stock:
        (owner, name), original = _stock.popitem()
        setattr(owner, name, original)


def stock_popen(method: str) -> Callable[[Any], Any]:
    cls = _PROCESS_TYPES[method]
    return _stock.get((cls, _upstream.POPEN_HOOK)) or getattr(cls, _upstream.POPEN_HOOK)


def _replace(owner: type, name: str, value: Any) -> None:
    _stock[owner, name] = vars(owner)[name]
    setattr(owner, name, value)


def _dumps(cls: type, obj: Any, protocol: int | None = None) -> memoryview:
    from spawnsafe._payload import messages

    if cls is not reduction.ForkingPickler:  # a subclass has its own ideas
        return _stock[reduction.ForkingPickler, "dumps"].__func__(cls, obj, protocol)
    return messages.dumps(obj, protocol, children)


@collector.held_back()
def _start(popen: Callable[[Any], Any], method: str, process: Any) -> Any:
    from spawnsafe._payload import script
    from spawnsafe._payload.call import labelled
    from spawnsafe._payload.converter import Destination
    from spawnsafe._payload.homes import Homes
    from spawnsafe._payload.pack import Packer
    from spawnsafe._preflight.report import PreflightError, warn
    from spawnsafe._preflight.survey import survey
    from spawnsafe._ranks.transport.shipment import Shipment

    global children
    _upstream.refuse_start_during_import()
    children = homes = Homes(script.reimportable())
    payload, report = survey(Packer(labelled("process", process), Destination.CHILD, homes), nprocs=0)
    if not report.ok:
        raise PreflightError(report)
    shipment = Shipment(payload, 1, method)
    try:
        warn(report)
        arguments = (shipment, homes.script_import(), inherited_setup)
        # A fork server imports the script once for all its children, which is worth keeping.
        with main_script_import(method == "forkserver" and homes.script is not None):
            return popen(_upstream.Envelope(process.name, lambda: (_arrive, arguments)))
    finally:
        shipment.close()


@collector.held_back()
def _arrive(delivery: Delivery, script: dict[str, str], setup: Callable[[], None] | None) -> Any:
    (setup or install)()
    import_main(script)
    process, left_out = delivery.open().load()
    if left_out:
        from spawnsafe._preflight import findings, report

        report.warn(report.Report(warnings=findings.left_out(left_out)))
    return process
