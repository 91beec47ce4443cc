"""`spawnsafe.xla`: which calls start processes at all, and the Launch for those that do."""

from __future__ import annotations

import importlib.util
import pickle
import types
from typing import Any

from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._ipc import check_file
from spawnsafe._ipc.protocol import Job
from spawnsafe._parent import arguments
from spawnsafe._parent.fork_substitute import launch_options
from spawnsafe._parent.launch import Launch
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
    import torch
    import torch_xla
    import torch_xla.distributed.xla_multiprocessing as xmp

    from spawnsafe._parent.xla_supervisor import XlaSupervisor, count_processes

    arguments.refuse_unknown_keywords(name, keywords)
    if keywords.get("backend") is not None:
        raise TypeError(f'{name}() takes no backend. In fn, call init_process_group("xla", init_method="xla://").')
    options = launch_options(keywords)
    job = arguments.job(name, fn, args, keywords.get("kwargs"))
    job = job._replace(args=tuple(job.args))  # as torch_xla does, so any iterable will do
    results = {}

    def run_here(ordinal: int) -> None:
        results[ordinal] = job.fn(ordinal, *job.args, **job.kwargs)

    if name == "xla.launch" and torch_xla.runtime.is_spmd():
        torch_xla.launch(run_here)  # this raises torch_xla's own error
    elif name == "xla.launch" and torch.distributed.is_torchelastic_launched():
        check_file.exit_if_checking()
        torch_xla.launch(run_here)
    elif nprocs is not None:  # 1 runs here, and torch_xla raises its own error for any other number
        if nprocs == 1:
            check_file.exit_if_checking()
        xmp.spawn(run_here, nprocs=nprocs)
    elif xla_internals.xla_runtime_started():
        raise RuntimeError(
            "Runtime is already initialized. Do not use the XLA device before calling xmp.spawn. Move every call "
            "that needs a device, such as torch_xla.device(), tensor.to('xla') or runtime.world_size(), inside fn."
        )
    else:
        launch = Launch(
            job,
            options,
            XlaSupervisor,
            count_processes(),
            arguments.start_method(start_method),
            keep_results=name == "xla.run",
            pickles_under_fork=True,
        )
        if options.check_into:
            check_file.write_report_and_exit(_check(launch), options.check_into)
        return launch.run()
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
