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
from spawnsafe._parent.unjoined import UnjoinedContext
from spawnsafe._report.report import Report
from spawnsafe._upstream import torch_internals


@short_traceback
def launch(name: str, fn: Any, args: Any, nprocs: Any, keywords: Any, join: bool, daemon: bool, method: Any) -> Any:
    """Run a call of the launcher `name`. Return the results in rank order or, without `join`, a ProcessContext."""
    newer = list(inspect.signature(torch_internals.torch_launcher().start_processes).parameters)[6:]
    arguments.refuse_unknown_keywords(name, keywords, newer)
    options, method = launch_options(keywords), arguments.start_method(method)
    if not (nprocs := arguments.process_count(nprocs)):  # torch then looks at nothing else
        return [] if join else ProcessContext([], [])
    job = arguments.job(name, fn, args, keywords.get("kwargs"))
    group = process_group.plan(keywords.get("backend"), nprocs)
    passed_on = {keyword: keywords[keyword] for keyword in newer if keyword in keywords}
    supervisor = functools.partial(TorchSupervisor, daemon=daemon, **passed_on)
    outcome = Launch(job, options, supervisor, nprocs, method, bool(join), name == "run", group).run()
    # A rank that left through `sys.exit(0)` has no result.
    return list(map(outcome.get, range(nprocs))) if join else UnjoinedContext(outcome)


@short_traceback
def check(fn: Any, args: Any, kwargs: Any, inherit: Any, load: bool) -> Report:
    options = launch_options({"inherit": inherit})
    return Launch(arguments.job("check", fn, args, kwargs), options, TorchSupervisor, 1).check(load)
