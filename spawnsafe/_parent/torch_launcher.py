"""`spawn`, `start_processes`, `run` and `check`: from their arguments to a Launch, and on to their return value."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.multiprocessing.spawn import ProcessContext

from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._parent import arguments, process_group
from spawnsafe._parent.fork_substitute import launch_options
from spawnsafe._parent.launch import Launch
from spawnsafe._parent.torch_supervisor import TorchSupervisor
from spawnsafe._report.report import Report
from spawnsafe._upstream import torch_internals


@short_traceback
def start_processes(
    name: str, fn: Any, args: Any, nprocs: Any, join: bool, daemon: bool, start_method: Any, keywords: Any
) -> ProcessContext | None:
    launch = _prepare(name, fn, args, nprocs, keywords, join, daemon, start_method)
    if launch is None:
        return None if join else ProcessContext([], [])
    outcome = launch.run()
    return None if join else outcome.context()


@short_traceback
def run(fn: Any, args: Any, nprocs: Any, keywords: Any) -> list[Any]:
    """Return the results in rank order. A rank that left through `sys.exit(0)` has None."""
    launch = _prepare("run", fn, args, nprocs, keywords)
    return [] if launch is None else list(map(launch.run().get, range(launch.nprocs)))


@short_traceback
def check(fn: Any, args: Any, load: bool, keywords: Any) -> Report:
    launch = _prepare("check", fn, args, 1, keywords)
    assert launch is not None
    return launch.check(load)


def _prepare(
    name: str,
    fn: Any,
    args: Any,
    nprocs: Any,
    keywords: Any,
    join: bool = True,
    daemon: bool = False,
    start_method: Any = "spawn",
) -> Launch | None:
    """Check a call of the launcher `name`. Return None if there are no ranks: torch then looks at nothing else."""
    newer = list(inspect.signature(torch_internals.torch_launcher().start_processes).parameters)[6:]
    arguments.refuse_unknown_keywords(name, keywords, newer)
    options = launch_options(keywords)
    start_method = arguments.start_method(start_method)
    if not (nprocs := arguments.process_count(nprocs)):
        return None
    job = arguments.job(name, fn, args, keywords.get("kwargs"))
    group = process_group.plan(keywords.get("backend"), nprocs)
    passed_on = {keyword: keywords[keyword] for keyword in newer if keyword in keywords}
    supervisor = functools.partial(TorchSupervisor, daemon=daemon, **passed_on)
    return Launch(job, options, supervisor, nprocs, start_method, bool(join), name == "run", group)
