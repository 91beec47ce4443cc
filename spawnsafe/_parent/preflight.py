"""The preflight: chooses the start and packs for it, which gives a payload that can be sent or a report of why not.

If torch could have made the start, it is torch's. Otherwise it is fork's, and the children get the parent's state.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._base.options import Options
from spawnsafe._ipc import limits
from spawnsafe._ipc.protocol import Stage
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.destination import Destination, Start
from spawnsafe._pickling.pack import Packer, Payload, can_overflow_stack
from spawnsafe._pickling.stock import StockCheck, TorchCannotSend
from spawnsafe._project import main_script
from spawnsafe._project.likely_code import LikelyCode
from spawnsafe._project.receiver_imports import ReceiverImports, is_registered_by_value
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._state import findings as state_findings
from spawnsafe._state import manifest, placeholders
from spawnsafe._state.parent_state import ParentState

# The reasons for fork's start that don't mean that torch's would fail.
ASKED_FOR = _REPLACES_FORK, _INHERIT_IS_ON = "the program has asked for what fork does", "inherit is on"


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

    def second_attempt(self, packer: Packer, failed: Stage | None) -> Request | None:
        """Return what to send instead, if children have failed at a stage at which torch's would have too."""
        if failed is None or not self.can_import_script:
            return None
        if failed is Stage.IMPORT:
            failure = packer.start.reason or "importing the script reaches a launch"
            return dataclasses.replace(self, torch_failure=failure, can_import_script=False)
        if not self.nprocs:  # a worker tells its parent only of an import that was in doubt
            failure = "torch's child would fail while it starts"
            return dataclasses.replace(self, torch_failure=failure) if packer.receiver.doubts() else None
        may_help = not packer.start.has_parents_state and self.options.inherit.on is None and not self.to_forks
        failure = "a child with only its own import's state can't load what is sent"
        return dataclasses.replace(self, torch_failure=failure) if failed is Stage.LOAD and may_help else None


def prepare(request: Request) -> Prepared:
    """Choose the start, and pack for it."""
    new_packer = functools.partial(Packer, request.root, reductions=request.reductions)
    if request.to_forks:
        return _pack(new_packer(Destination.FORKED_CHILD, ReceiverImports.with_all_names()), request)
    options, script = request.options, main_script.current()
    is_fixed = options.inherit.on is False
    start = Start("", bool(request.nprocs), options.replaces_fork, options.inherit.packages, is_fixed)
    asked_for = _REPLACES_FORK if options.replaces_fork else _INHERIT_IS_ON if options.inherit else ""
    if not (reason := asked_for or request.torch_failure or main_script.why_torch_fails(script)):
        try:
            return _as_torch_would(new_packer(Destination.CHILD, ReceiverImports(script), start=start), request)
        except TorchCannotSend as error:
            reason = str(error)
    script = main_script.surely_guarded() if script and request.can_import_script else None
    packer = new_packer(Destination.CHILD, ReceiverImports(script), start=start)
    if is_fixed:
        return _pack(packer, request)
    packer.start = dataclasses.replace(start, reason=reason)
    return _with_parents_state(packer, request)


def prepare_state_alone(receiver: ReceiverImports, options: Options) -> Prepared:
    """Pack the parent's state for workers that are already running."""
    start = Start("torch could not have run the task", packages=options.inherit.packages)
    return _with_parents_state(Packer(None, Destination.CHILD, receiver, start=start), Request(None, options, 0, bool))


def _as_torch_would(packer: Packer, request: Request) -> Prepared:
    """Pack for torch's start, or raise TorchCannotSend."""
    check = packer.on_conversion = StockCheck(packer.root, may_recurse=not can_overflow_stack())
    if request.options.inherit.on is None:
        packer.last_steps = functools.partial(_last_steps, request)
    prepared = _pack(packer, request)
    payload, packer.on_conversion = prepared.payload, None
    if payload.culprits or (any(note.kind == "deep" for note in payload.notes) and not can_overflow_stack()):
        payload.close()
        raise TorchCannotSend("torch can't pickle what is sent")
    if request.options.inherit.on is None:
        unbound = manifest.names_to_confirm(payload.converter.reachable)
        likely = unbound and manifest.names_to_confirm(LikelyCode(payload.converter.code, packer.start.packages))
        names = [*check.doubtful_names, *(name for name in unbound if name in likely)]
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
    prepared = _pack(packer, request)
    replaced = placeholders.replace_culprits(prepared.payload) if packer.start.allows_placeholders else []
    if ((replaced or prepared.report.ok) and state.takes_in_late_code()) or replaced:
        prepared.payload.close()
        prepared = _pack(packer, request)
        prepared.report.warnings += replaced
    if edited := state.edited_files():
        prepared.payload.close()
        prepared.report.way = "refused"
        prepared.report.culprits += state_findings.named("edited-file", edited)
    return prepared


def _pack(packer: Packer, request: Request) -> Prepared:
    """Pack once. The report of a good pass has only its warnings, unless SPAWNSAFE_LOG asks for more."""
    payload = packer.pack()
    report = describe(payload, packer, request.nprocs, is_brief=True)
    if not report.ok:
        payload.close()
    elif request.options.verbose:  # a pass of its own, so that logging changes no byte that is sent
        with contextlib.closing(packer.pack(trace=True)) as traced:
            report = describe(traced, packer, request.nprocs)
    return Prepared(packer, payload, report)


def describe(payload: Payload, packer: Packer, nprocs: int, is_brief: bool = False) -> Report:
    """Return a payload's report, with the start, how the script reaches the children, and what stays behind."""
    required = [each for each in payload.not_inherited if each.kind == state_findings.REGISTERED_STATE]
    optional = [each for each in payload.not_inherited if each.kind != state_findings.REGISTERED_STATE]
    obstacles = [] if payload.culprits else limits.shortages(nprocs) + state_findings.not_inherited(required)
    if is_brief and not (payload.culprits or obstacles):
        report = findings.describe_warnings(payload, packer)
    else:
        report = findings.describe(payload)
    if obstacles:
        report.way, report.culprits = "refused", obstacles
    report.left_behind += state_findings.not_inherited(optional)
    report.warnings += state_findings.not_inherited(each for each in optional if each.matters)
    report.main = "imported" if packer.receiver.can_import_module("__main__") else "by value"
    report.start = packer.start.describe() if packer.destination is Destination.CHILD else ""
    return report
