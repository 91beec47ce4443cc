"""The launchers that wrap torch's: from their arguments to a Launch, and from its outcome to their result."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.multiprocessing.spawn import ProcessContext

from spawnsafe import _arguments, _options
from spawnsafe._launch import Launch
from spawnsafe._ranks.torch_ranks import TorchRanks
from spawnsafe._upstream import torch_internals


def prepare(
    launcher: str,
    fn: Any,
    args: Any,
    nprocs: Any,
    keywords: Any,
    join: bool = True,
    daemon: bool = False,
    start_method: Any = "spawn",
) -> Launch | None:
    """Return None if there are no ranks to start; torch then looks at nothing else, so neither do we."""
    newer = list(inspect.signature(torch_internals.torch_launcher().start_processes).parameters)[6:]
    _arguments.unknown_keywords(launcher, keywords, newer)
    options, start_method = _options.read(keywords), _arguments.start_method(start_method)
    if not (nprocs := _arguments.process_count(nprocs)):
        return None
    job = _arguments.job(launcher, fn, args, keywords.get("kwargs"))
    passed_on = {name: keywords[name] for name in newer if name in keywords}
    ranks = functools.partial(TorchRanks, nprocs=nprocs, join=bool(join), daemon=daemon, **passed_on)
    return Launch(job, options, ranks, nprocs, start_method, bool(join), keep_results=launcher == "run")


def start(launch: Launch | None, join: bool) -> ProcessContext | None:
    if launch is None:
        return None if join else ProcessContext([], [])
    outcome = launch.run()
    return None if join else outcome.context()


def results(launch: Launch | None) -> list[Any]:
    """A rank that left through `sys.exit(0)` has None."""
    return [] if launch is None else list(map(launch.run().get, range(launch.nprocs)))
