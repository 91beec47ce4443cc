"""`spawnsafe.xla`: launches through `xmp.spawn`, a pool with a process for each chip and a thread for each device."""

from __future__ import annotations

import contextlib
import importlib.util
import pickle
import threading
import types
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._child.xla import load_xla_process, run_device
from spawnsafe._ipc import check_file
from spawnsafe._ipc.protocol import Job, RankFailure, Stage, Status
from spawnsafe._ipc.status_dir import StatusDir
from spawnsafe._parent import arguments, diagnosis, start
from spawnsafe._parent.fork_substitute import launch_options
from spawnsafe._parent.launch import Launch
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._platform import system
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._upstream import xla_internals


@short_traceback
def run(name: str, fn: Any, args: Any, nprocs: Any, start_method: Any, keywords: Any) -> dict[int, Any]:
    """Run a call of the launcher `name`, and return the results by ordinal."""
    if importlib.util.find_spec("torch_xla") is None:
        raise ModuleNotFoundError(
            "spawnsafe.xla needs torch_xla. Install the extra spawnsafe[tpu] on a TPU host, or else spawnsafe[xla].",
            name="torch_xla",
        )
    import torch_xla

    arguments.refuse_unknown_keywords(name, keywords)
    if keywords.get("backend") is not None:
        raise TypeError(f'{name}() takes no backend. In fn, call init_process_group("xla", init_method="xla://").')
    options = launch_options(keywords)
    job = arguments.job(name, fn, args, keywords.get("kwargs"))
    job = job._replace(args=tuple(job.args))  # as torch_xla does, so any iterable will do
    if name == "xla.launch" and torch_xla.runtime.is_spmd():  # torch_xla raises its own error
        return _run_here(torch_xla.launch, job)
    if name == "xla.launch" and torch.distributed.is_torchelastic_launched():
        check_file.exit_if_checking()
        return _run_here(torch_xla.launch, job)
    if nprocs == 1:
        check_file.exit_if_checking()
    if nprocs is not None:  # torch_xla raises its own error for any number but 1
        return _run_here(_stock_spawn, job, nprocs=nprocs)
    if xla_internals.xla_runtime_started():
        raise RuntimeError(
            "Runtime is already initialized. Do not use the XLA device before calling xmp.spawn. Move every call "
            "that needs a device, such as torch_xla.device(), tensor.to('xla') or runtime.world_size(), inside fn."
        )
    method, keeps = arguments.start_method(start_method), name == "xla.run"
    launch = Launch(job, options, XlaSupervisor, count_processes(), method, keep_results=keeps, pickles_under_fork=True)
    if options.check_into:
        check_file.write_report_and_exit(_check(launch), options.check_into)
    return launch.run()


def _stock_spawn(fn: Any, **options: Any) -> None:
    import torch_xla.distributed.xla_multiprocessing as xmp

    xmp.spawn(fn, **options)


def _run_here(launcher: Any, job: Job, **options: Any) -> dict[int, Any]:
    """Have a launcher of torch_xla's call `fn` in this process, and return the results by ordinal."""
    results = {}
    launcher(lambda ordinal: results.update({ordinal: job.fn(ordinal, *job.args, **job.kwargs)}), **options)
    return results


def _check(launch: Launch) -> Report:
    report = launch.check()
    if not report.culprits and _holds_process_primitive(launch.job):
        what = "a multiprocessing queue, lock or event"
        report.conversions.append(findings.finding_without_path("process-primitive", what))
    return report


def _holds_process_primitive(job: Job) -> bool:
    """True if the job holds something that pickles only during a process start, which stock `xmp.spawn` refuses."""
    try:
        pickle.Pickler(types.SimpleNamespace(write=id), pickle.HIGHEST_PROTOCOL).dump(job)
    except Exception as error:
        return isinstance(error, RuntimeError) and "through inheritance" in str(error)
    return False


class XlaSupervisor(Supervisor):
    load_in_child = staticmethod(load_xla_process)
    failed_rank_exits = False  # a process stays when one of its devices fails

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._caller: threading.Thread | None = None
        self._starting = threading.Lock()
        self._pool_size: int | None = None
        self._stock_error: BaseException | None = None
        self._returned = self._over = False

    def is_over(self) -> bool:
        return self._over

    def has_loaded(self) -> bool:
        return self._over or len(self.status.ranks_with(Status.LOADED)) == self._pool_size

    def release(self) -> None:
        if self._caller is not None and self._caller.is_alive():
            self._caller.join(5)
        super().release()

    def _call_launcher(self, start_method: str, nprocs: int) -> None:
        # `xmp.spawn` blocks until every device returns, even after a failure, so it gets a thread.
        # It is not a daemon, because the threads of a forked rank would inherit that.
        self._caller = threading.Thread(
            target=self._call_stock, args=(start_method,), name="spawnsafe-xla", daemon=False
        )
        self._caller.start()
        while len(self.monitor.popens) != self._pool_size and self._caller.is_alive():
            self._caller.join(0.005)

    def _call_stock(self, start_method: str) -> None:
        try:
            _stock_spawn(run_device, start_method=start_method)
        except BaseException as error:
            self._stock_error = error
        finally:
            self._returned = True
            self.status.wake_parent()

    def _start_process(self, process: BaseProcess) -> Any:
        with self._starting:
            self._pool_size = xla_internals.pool_size(process)
            return super()._start_process(process)

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        with self._starting:  # a process that is being started now must be among those stopped
            self._config = None
        super()._stop(grace_period, interrupted)

    def _poll(self) -> None:
        returned = self._returned
        super()._poll()
        if returned and self._stock_error is not None and not self.monitor.failures():
            # Such as a pool that would not start, or a rank's `sys.exit(0)`.
            self.pending_error, self._stock_error = self._stock_error, None
        self._over = returned

    @staticmethod
    def _is_harmless_exit(status: StatusDir, index: int) -> bool:
        """True once all of a process's devices have returned. If the pool does mind, `xmp.spawn` raises by itself."""
        ordinals = _ordinals(status, index)
        return bool(ordinals) and status.ranks_with(Status.DEVICE_DONE).issuperset(ordinals)

    def _error_for(self, cause: RankFailure, original: BaseException | None) -> BaseException:
        if original is not None:
            error = original
        elif cause.text:
            error = RuntimeError(f"an exception that can't be sent was raised:\n{cause.text}")
        else:
            return BrokenProcessPool(self._describe_death(cause))
        where = f"the rank with ordinal {cause.rank}" if cause.stage is Stage.RUN else f"XLA process {cause.process}"
        diagnosis.add_notes(error, [f"Raised in {where}."])
        return error

    def _describe_death(self, cause: RankFailure) -> str:
        process, code = cause.process, self.monitor.exit_code(cause)
        if code == system.TERMINATED:  # the pool's answer to another process that has left, even with exit code 0
            by_itself = (pair for pair in self.monitor.exit_codes.items() if pair[1] not in (code, system.KILLED))
            process, code = next(by_itself, (process, code))
        ordinals = _ordinals(self.status, process)
        ranks = f" (ordinal{'s' * (len(ordinals) > 1)} {', '.join(map(str, ordinals))})" if ordinals else ""
        return f"XLA process {process}{ranks} {diagnosis.ending(code)}"


def count_processes() -> int:
    """Return how many processes `xmp.spawn` would start, by calling it and stopping it before the first one."""
    sizes = []

    def stop(process: BaseProcess) -> None:
        sizes.append(xla_internals.pool_size(process))
        raise _Counted

    with start.temporary_start_method("fork", stop) as method, contextlib.suppress(_Counted):
        _stock_spawn(run_device, start_method=method)
    return sizes[0]


class _Counted(Exception):
    """Ends the call of `xmp.spawn` that `count_processes` makes."""


def _ordinals(status: StatusDir, process: int) -> list[int]:
    return [ordinal for ordinal, owner in status.read_all(Status.DEVICE_STARTED).items() if owner == process]
