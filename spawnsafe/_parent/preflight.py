"""The preflight: chooses the start and packs for it, which gives a payload that can be sent or a report of why not.

If torch could have made the start, it is torch's. Otherwise it is fork's, and the children get the parent's state.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._base.options import Options
from spawnsafe._ipc import limits
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.destination import Destination, Start
from spawnsafe._pickling.pack import Packer, Payload, can_overflow_stack
from spawnsafe._pickling.stock import StockCheck, TorchCannotSend
from spawnsafe._project import main_script
from spawnsafe._project.receiver_imports import ReceiverImports, is_registered_by_value
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._state import findings as state_findings
from spawnsafe._state import manifest, placeholders
from spawnsafe._state.parent_state import ParentState


class Prepared(NamedTuple):
    packer: Packer
    payload: Payload
    report: Report


@dataclass(frozen=True)
class Request:
    """What is to be sent, and to whom."""

    root: Any
    options: Options
    nprocs: int  # of ranks; none for workers
    # True in the one child that is to speak for all.
    is_first: Callable[[], bool]
    runs_anything: bool = True  # false for a DataLoader's workers, which run only what they are sent
    to_forks: bool = False  # `xmp.spawn` pickles for forked ranks too
    last_steps: tuple[Call, ...] = ()  # for torch's start only
    # What an earlier attempt has shown: why torch's start fails, and whether children can import the script.
    torch_failure: str = ""
    can_import_script: bool = True
    reductions: dict[Any, Any] = field(default_factory=dict)

    def after(self, failure: str, can_import_script: bool = True) -> Request:
        return dataclasses.replace(self, torch_failure=failure, can_import_script=can_import_script)


def prepare(request: Request) -> Prepared:
    """Choose the start, and pack for it."""
    if request.to_forks:
        forks = ReceiverImports.with_all_names()
        packer = Packer(request.root, Destination.FORKED_CHILD, forks, reductions=request.reductions)
        return run(packer, request.nprocs, request.options.verbose)
    options, script = request.options, main_script.current() if request.can_import_script else None
    start = Start("", bool(request.nprocs), options.replaces_fork, options.inherit.packages)
    reason = _reason_for_parents_state(options) or request.torch_failure or main_script.why_torch_fails(script)
    if not reason:
        packer = Packer(request.root, Destination.CHILD, ReceiverImports(script), start=start)
        try:
            return _as_torch_would(dataclasses.replace(packer, reductions=request.reductions), request)
        except TorchCannotSend as error:
            reason = str(error)
    receiver = ReceiverImports(script and main_script.surely_guarded())
    packer = Packer(request.root, Destination.CHILD, receiver, start=start, reductions=request.reductions)
    if options.inherit.on is False:
        return run(packer, request.nprocs, options.verbose)
    packer.start = dataclasses.replace(start, reason=reason)
    return _with_parents_state(packer, request)


def prepare_state_alone(receiver: ReceiverImports, options: Options) -> Prepared:
    """Pack the parent's state for workers that are already running."""
    start = Start("torch could not have run the task", packages=options.inherit.packages)
    return _with_parents_state(Packer(None, Destination.CHILD, receiver, start=start), Request(None, options, 0, bool))


def _reason_for_parents_state(options: Options) -> str:
    return (
        "the program has asked for what fork does" if options.replaces_fork else "inherit is on" * bool(options.inherit)
    )


def _as_torch_would(packer: Packer, request: Request) -> Prepared:
    """Pack for torch's start, or raise TorchCannotSend."""
    check = packer.on_conversion = StockCheck(packer.root, may_recurse=not can_overflow_stack())
    if request.options.inherit.on is None:
        packer.last_steps = functools.partial(_last_steps, request)
    prepared = run(packer, request.nprocs, request.options.verbose)
    payload, packer.on_conversion = prepared.payload, None
    if payload.culprits or (any(note.kind == "deep" for note in payload.notes) and not can_overflow_stack()):
        payload.close()
        raise TorchCannotSend("torch can't pickle what is sent")
    if request.options.inherit.on is None:
        names = [*check.doubtful_names, *manifest.names_to_confirm(payload.converter.reachable)]
        # Confirming a name imports its module, which the program has asked us not to do.
        packer.receiver.names_to_confirm = [each for each in names if not is_registered_by_value(each[0])]
    return prepared


def _last_steps(request: Request, payload: Payload) -> list[Call]:
    reads = manifest.of_reads(payload.converter.reachable)
    is_worth_saying = bool(reads.checksums) and (bool(request.nprocs) or not payload.converter.receiver.has_earlier)
    return [*request.last_steps, *[Call(manifest.warn_of_stale_reads, reads, request.is_first)] * is_worth_saying]


def _with_parents_state(packer: Packer, request: Request) -> Prepared:
    with gc_paused():
        state = packer.state = ParentState(packer, request.runs_anything)
    if packer.start.allows_placeholders:
        packer.find_conversion = placeholders.find_conversion
    prepared = run(packer, request.nprocs, request.options.verbose)
    replaced = placeholders.replace_culprits(prepared.payload) if packer.start.allows_placeholders else []
    if replaced or (prepared.report.ok and state.takes_in_late_code()):
        prepared.payload.close()
        prepared = run(packer, request.nprocs, request.options.verbose)
        prepared.report.warnings += replaced
    if edited := state.edited_files():
        prepared.payload.close()
        prepared.report.way = "refused"
        prepared.report.culprits += state_findings.named("edited-file", edited)
    return prepared


def run(packer: Packer, nprocs: int, verbose: bool = False) -> Prepared:
    """Pack for a launch. The report of a good pass has only its warnings, unless it is to be `verbose`."""
    payload = packer.pack()
    if payload.culprits or limits.shortages(nprocs):
        return _describe(payload, packer, nprocs)
    if not verbose:
        return _completed(findings.describe_warnings(payload, packer), payload, packer)
    traced = run_traced(packer, nprocs)  # only for the report, so that logging changes no byte that is sent
    traced.payload.close()
    return traced._replace(payload=payload)


def run_traced(packer: Packer, nprocs: int) -> Prepared:
    """Pack with the tracing pickler, whose report has every path and size."""
    return _describe(packer.pack(trace=True), packer, nprocs)


def _describe(payload: Payload, packer: Packer, nprocs: int) -> Prepared:
    report = findings.describe(payload)
    if not payload.culprits and (shortages := limits.shortages(nprocs)):
        report.way, report.culprits = "refused", shortages
    if not report.ok:
        payload.close()
    return _completed(report, payload, packer)


def _completed(report: Report, payload: Payload, packer: Packer) -> Prepared:
    """Add the start, how the script reaches the children, and the state that could not be sent."""
    report.left_behind += state_findings.not_inherited(payload.not_inherited)
    report.warnings += state_findings.not_inherited(each for each in payload.not_inherited if each.matters)
    report.main = "imported" if packer.receiver.can_import_module("__main__") else "by value"
    report.start = packer.start.describe() if packer.destination is Destination.CHILD else ""
    return Prepared(packer, payload, report)
