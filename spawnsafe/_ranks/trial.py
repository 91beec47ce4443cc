"""A trial load in a fresh process, on copies. It backs `check`, and traces a rank's load failure to its object."""

from __future__ import annotations

import dataclasses

from spawnsafe._options import Options
from spawnsafe._pickling.converter import Destination
from spawnsafe._pickling.main_script import reimportable
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._ranks.inside.orders import Orders
from spawnsafe._ranks.supervision import postmortem
from spawnsafe._ranks.torch_ranks import TorchRanks
from spawnsafe._ranks.transport.failure import Stage
from spawnsafe._ranks.transport.shipment import Shipment
from spawnsafe._report import errors, findings
from spawnsafe._report.report import Finding, Report
from spawnsafe._report.survey import survey


def rehearse(packer: Packer, nprocs: int, options: Options, load: bool) -> Report:
    payload, report = survey(packer, nprocs, thorough=True)
    if not (report.ok and load):
        payload.close()
        return report
    culprits = _load(payload, packer.receiver, options)
    if culprits is None:
        return rehearse(dataclasses.replace(packer, receiver=ReceiverImports(None)), nprocs, options, load)
    if culprits:
        report.way, report.culprits = "refused", culprits
    return report


def trace(packer: Packer, options: Options, error: Exception) -> Report:
    """The report for a launch in which a rank failed to load."""
    if packer.destination is Destination.FORKED_CHILD:  # the trial process is a spawned one
        packer = Packer(packer.root, Destination.CHILD, ReceiverImports(reimportable()))
    report = rehearse(packer, 1, options, load=True)
    if report.ok or report.culprits[0].kind != "load-failed":  # the failure did not come again
        detail = errors.detail(error.__cause__ or error)
        report.way, report.culprits = "refused", [findings.finding_without_path("load-failed", "fn or args", detail)]
    return report


def _load(payload: Payload, receiver: ReceiverImports, options: Options) -> list[Finding] | None:
    """Return the culprits, or None if importing the script turns out to reach a launch."""
    orders = Orders(Shipment(payload, 1, "spawn", copies=True), receiver.script_import(), trial=True)
    ranks = TorchRanks(orders, dataclasses.replace(options, log_dir=None), "spawn", nprocs=1, join=True)
    try:
        with ranks.attended():
            ranks.start()
            failures = ranks.wait_until_loaded()
            ranks.finish()
    except Exception as error:
        if ranks.cause is None:
            raise
        if ranks.cause.stage is Stage.LAUNCH_ON_IMPORT:
            return None
        ended = f": it {postmortem.ending(ranks.cause.exit_code or 0)}"
        detail = errors.detail(error.__cause__) if error.__cause__ else ended
        return [findings.finding_without_path("start-failed", "the trial process", detail)]
    return findings.load_culprits(payload, failures)
