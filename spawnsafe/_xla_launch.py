"""The launchers that wrap torch_xla's: which calls start processes at all, and the Launch for those that do."""

from __future__ import annotations

import importlib.util
import pickle
import types
from typing import Any

from spawnsafe import _arguments, _options
from spawnsafe._launch import Launch
from spawnsafe._ranks.inside.orders import Job
from spawnsafe._report import checked, findings
from spawnsafe._report.report import Report
from spawnsafe._upstream import xla_internals

# torch_xla decides the number of processes. This is for judging the room, and is the most chips on a host.
_MOST_PROCESSES = 8


def run(launcher: str, fn: Any, args: Any, nprocs: Any, start_method: Any, keywords: Any) -> dict[int, Any]:
    if importlib.util.find_spec("torch_xla") is None:
        raise ModuleNotFoundError(
            "spawnsafe.xla needs torch_xla. Install the extra spawnsafe[tpu] on a TPU host, or else spawnsafe[xla].",
            name="torch_xla",
        )
    import torch
    import torch_xla
    import torch_xla.distributed.xla_multiprocessing as xmp

    from spawnsafe._ranks.xla_ranks import XlaRanks

    _arguments.unknown_keywords(launcher, keywords)
    options = _options.read(keywords)
    job = _arguments.job(launcher, fn, args, keywords.get("kwargs"))
    job = job._replace(args=tuple(job.args))  # as torch_xla does, so any iterable will do
    results = {}

    def in_place(ordinal: int) -> None:
        results[ordinal] = job.fn(ordinal, *job.args, **job.kwargs)

    if launcher == "xla.launch" and torch_xla.runtime.is_spmd():
        torch_xla.launch(in_place)  # which has its own words for that
    elif launcher == "xla.launch" and torch.distributed.is_torchelastic_launched():
        checked.nothing_to_send()
        torch_xla.launch(in_place)
    elif nprocs is not None:  # 1 runs here, and torch_xla has its own words for any other number
        if nprocs == 1:
            checked.nothing_to_send()
        xmp.spawn(in_place, nprocs=nprocs)
    elif xla_internals.xla_runtime_started():
        raise RuntimeError(
            "Runtime is already initialized. Do not use the XLA device before calling xmp.spawn. Move every call "
            "that needs a device, such as torch_xla.device(), tensor.to('xla') or runtime.world_size(), inside fn."
        )
    else:
        method, keep = _arguments.start_method(start_method), launcher == "xla.run"
        launch = Launch(job, options, XlaRanks, _MOST_PROCESSES, method, keep_results=keep, pickles_under_fork=True)
        if options.check_into:
            checked.hand_in(_check(launch), options.check_into)
        return launch.run()
    return results


def _check(launch: Launch) -> Report:
    report = launch.check()
    if not report.culprits and _needs_inheritance(launch.job):
        report.conversions.append(
            findings.finding_without_path("process-primitive", "a multiprocessing queue, lock or event")
        )
    return report


def _needs_inheritance(job: Job) -> bool:
    """Whether it holds something that pickles only during a process start, which torch has and `xmp.spawn` lacks."""
    try:
        pickle.Pickler(types.SimpleNamespace(write=id), pickle.HIGHEST_PROTOCOL).dump(job)
    except Exception as error:
        return isinstance(error, RuntimeError) and "through inheritance" in str(error)
    return False
