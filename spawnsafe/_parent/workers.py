"""Starts a plain process, such as a DataLoader worker, with the conversions but without fork or supervision.

All workers of one DataLoader iterator load the same payload, which is packed when the first of them starts.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing import queues
from typing import Any

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._base.options import Options, read_options
from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._child import late_state, worker
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._ipc.process_stub import Popen, spawn_child
from spawnsafe._ipc.protocol import ChildConfig, ScriptImportError
from spawnsafe._parent import default_loaders, multiprocessing_patches, pool_state, preflight, script_trial, stacks
from spawnsafe._pickling.converter import Call, labelled
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.reducers.processes import sent_connections
from spawnsafe._project import sources
from spawnsafe._project.main_script import surely_guarded
from spawnsafe._project.modules import Project
from spawnsafe._report import findings
from spawnsafe._report.report import warn
from spawnsafe._upstream import mp_internals

_LOADER_PARAMETERS = {"index_queue", "data_queue", "worker_id", "num_workers"}
# What differs between a loader's workers or between its epochs. The last is torchdata's.
_PER_WORKER = {"index_queue", "worker_id", "data_queue", "done_event", "base_seed", "shared_seed", "worker_state"}
# The attribute of an iterator's result queue that holds its _Starter, until the last worker has started.
_STARTER = "_spawnsafe_starter"


def worker_options(warm: Any = None, inherit: Any = None) -> Options:
    """Read the options of a plain start. A bad value of a variable that only launches use does no harm here."""
    if warm is None:
        warm = mp_internals.process_settings(multiprocessing.current_process()).get(worker.WARM)
    keywords: Any = {"warm": warm, "inherit": inherit, "fork": "never", "grace_period": 0, "log": "off"}
    return read_options(keywords, for_workers=True)


@short_traceback
@gc_paused()
def start_worker(process: Any, popen: Popen, method: str, options: Options, ends_with_parent: bool = False) -> Any:
    """Start the child of a Process, through `popen` unless the start is warm. Return its popen object."""
    mp_internals.refuse_start_during_import()
    loader = _loader_arguments(process)
    while True:
        if loader:
            started = _start_loader_worker(process, loader, popen, method, options)
        else:
            with _Starter(process, popen, method, options) as starter:
                started = starter.start(process, {}, ends_with_parent)
        if started is not None:
            return started


def start_early(options: Options) -> None:
    """Start the warm process now, so that its imports overlap the rest of the program's set-up."""
    sources.keep(Project(options.inherit.packages))  # before an editor can save over them
    if options.warm and not mp_internals.is_bootstrapping() and not multiprocessing.current_process().daemon:
        from spawnsafe._warm import client

        client.start_early(lambda: surely_guarded() is not None)


def child_config(file: PayloadFile, packer: Packer, is_trial: bool = False) -> ChildConfig:
    """Return the config for a child, rank or worker, that is to load what this packer has packed."""
    receiver, start = packer.receiver, packer.start
    if not is_trial:
        multiprocessing_patches.children = receiver
    before_import = packer.state.before_import(is_trial) if packer.state else None
    setup = child_setup(our_loaders=start.for_ranks and start.has_parents_state)
    described = start.describe() if packer.destination is Destination.CHILD else ""
    return ChildConfig(
        file, receiver.script_import(), setup, before_import, tuple(receiver.names_to_confirm), described
    )


def child_setup(our_loaders: bool) -> Callable[[], None]:
    """Return the function that gives a child this process's patches, and makes its loaders use `get_context()`."""
    setup = multiprocessing_patches.inherited_setup or patch_multiprocessing
    return functools.partial(default_loaders.set_up_rank, setup) if our_loaders else setup


def patch_multiprocessing() -> None:
    """Give the conversions to this process's plain starts and messages."""
    multiprocessing_patches.install(start_stock_worker)


def start_stock_worker(process: Any, popen: Popen, method: str) -> Any:
    """Start a Process of one of multiprocessing's own contexts."""
    return start_worker(process, popen, method, worker_options())


class _Starter(contextlib.ExitStack):
    """Packs a Process once, and starts `count` children that load it."""

    def __init__(
        self, process: Any, popen: Popen, method: str, options: Options, count: int = 1, loader: Any = None
    ) -> None:
        super().__init__()
        packer, payload, report = _prepare(process, options)
        if not report.ok:
            raise findings.refusal(report)
        self.receiver, self._popen, self._doubts = packer.receiver, popen, script_trial.doubts_of(packer)
        # A fork server imports the script once for all its children, which is worth keeping.
        self._server_imports_main = method == "forkserver" and not options.warm
        with contextlib.ExitStack() as stack:
            stack.callback(payload.close)
            self._forked: PayloadFile | None = None  # what workers that are forked with the project imported still lack
            if options.warm and loader is not None and packer.start.has_parents_state:
                self._fork_loaded(loader, count, packer, payload, stack)
            if self._forked is None:
                if options.warm:
                    from spawnsafe._warm import client

                    will_repeat = not getattr(loader, "persistent_workers", False)
                    reserved = client.reserve(self.receiver, report, count, will_repeat=will_repeat)
                    self._popen = stack.enter_context(reserved)
                file = stack.enter_context(contextlib.closing(PayloadFile(payload, count, method)))
                self._config = child_config(file, packer)
            warn(report)
            self.push(stack.pop_all())

    def _fork_loaded(
        self, loader: Any, count: int, packer: Packer, payload: Payload, stack: contextlib.ExitStack
    ) -> None:
        from spawnsafe._warm import client
        from spawnsafe._warm.source import LoaderStart

        config = child_config(worker.NoPayload(), packer)  # type: ignore[arg-type]
        if reserved := client.reserve_loaded(LoaderStart(loader, count, config, payload, stack), self.receiver):
            self._popen, part = reserved
            self._forked = stack.enter_context(contextlib.closing(PayloadFile(payload, count, "spawn", part=part)))

    def start(self, process: Any, own_arguments: dict[int, Any], ends_with_parent: bool) -> Any:
        """Start a child. Return None if its import has shown that it must be started in another way."""
        script = self.receiver.script
        with script_trial.Trial(None if self._forked else self._doubts) as trial:
            forked = self._forked
            loaded = Call(worker.load_forked, forked) if forked else Call(worker.load, self._config, trial.childs_end)
            own = Call(worker.personalize, loaded, mp_internals.process_identity(process), own_arguments)
            server_imports_main = self._server_imports_main and script is not None and trial.childs_end is None
            call = Call(worker.end_with_parent, own) if ends_with_parent else own
            popen = spawn_child(process.name, stacks.for_child(call), self._popen, server_imports_main)
            return popen if trial.passes(popen) else None


def _prepare(process: Any, options: Options) -> preflight.Prepared:
    is_first, is_pools = functools.partial(worker.has_name, process.name), mp_internals.is_pool_worker(process)
    request = preflight.Request(
        labelled("process", process),
        options,
        0,
        is_first,
        runs_anything=not _loader_arguments(process),
        last_steps=(Call(late_state.remember_import),) * is_pools,
    )
    prepared = script_trial.prepare(request)
    if is_pools and options.inherit.on is None and not prepared.packer.start.has_parents_state:
        receiver = prepared.packer.receiver
        receiver.state_step = receiver.state_step or pool_state.Offer(options)
    return prepared


def _loader_arguments(process: Any) -> dict[str, Any]:
    """Return a DataLoader worker's arguments by name, or nothing for any other process."""
    target, args = mp_internals.process_call(process)
    if not inspect.isfunction(target) or target.__name__ != "_worker_loop":
        return {}
    arguments = dict(zip(target.__code__.co_varnames, args, strict=False))
    is_torchs = target.__module__.startswith("torch") and arguments.keys() >= _LOADER_PARAMETERS
    # The Process that is packed for all workers has None in place of what is each one's own.
    return arguments if is_torchs and isinstance(arguments["data_queue"], queues.Queue | None) else {}


def _forking_ahead(loader: Any, count: int, options: Options) -> contextlib.AbstractContextManager[None]:
    if loader is None or not options.warm:
        return contextlib.nullcontext()
    from spawnsafe._warm import client

    return client.forking_ahead(loader, count)


def _calling_loader() -> Any:
    """Return the DataLoader whose iterator is starting a worker. torch hands it neither to us nor to the worker."""
    from torch.utils.data import DataLoader

    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name in ("_get_iterator", "__iter__"))
    return next((owner for owner in owners if issubclass(type(owner), DataLoader)), None)


def _start_loader_worker(process: Any, loader: dict[str, Any], popen: Popen, method: str, options: Options) -> Any:
    held, remaining = vars(loader["data_queue"]), loader["num_workers"] - loader["worker_id"]
    own = {i: value for i, (name, value) in enumerate(loader.items()) if name in _PER_WORKER}
    if _STARTER not in held:
        common = object.__new__(type(process))
        vars(common).update(vars(process), **dict.fromkeys(mp_internals.process_identity(process)))
        mp_internals.replace_arguments(common, dict.fromkeys(own))
        owner = _calling_loader()
        try:
            with _forking_ahead(owner, remaining, options):
                held[_STARTER] = _Starter(common, popen, method, options, remaining, owner)
        except ScriptImportError:
            script_trial.note_failed_import()
            return None
    starter, started = held[_STARTER], None
    try:
        for queue in (loader["index_queue"], loader["data_queue"]):
            sent_connections[mp_internals.queue_writer(queue)] = starter.receiver
        started = starter.start(process, own, ends_with_parent=True)
    finally:
        if started is None or remaining == 1:
            held.pop(_STARTER).close()
    return started
