"""Under `spawnsafe check`: reports on the program's DataLoaders, when it first starts workers or reaches a launch."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._ipc import check_file
from spawnsafe._pickling.converter import labelled
from spawnsafe._project.origin import is_project
from spawnsafe._upstream import mp_internals

_SENT_TO_WORKERS = ("dataset", "collate_fn", "worker_init_fn")
_LAUNCH = re.compile(
    rb"\b(spawn|start_processes|notebook_launcher|spawnsafe\.run)\s*\(|from spawnsafe import .*\brun\b"
)


def methods(loader_class: Any, path: str) -> dict[str, Any]:
    """Return the replacements for DataLoader's methods. `path` is that of the check's file."""
    stock_init, stock_iter = loader_class.__init__, loader_class.__iter__
    unchecked: list[tuple[str, Any]] = []
    reports: list[check_file.LoaderReport] = []

    def check_all(load: bool = True) -> None:
        while unchecked:
            reports.append(_check(*unchecked.pop(0), load))
            check_file.write_loader_reports(reports, path)

    @functools.wraps(stock_init)
    def init(loader: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(loader, *args, **kwargs)
        if loader.num_workers and multiprocessing.parent_process() is None and not mp_internals.is_bootstrapping():
            unchecked.append((_users_line(), loader))

    def iterate(loader: Any) -> Any:
        if loader.num_workers and unchecked:
            check_all()
            if not (all(report.ok for report in reports) and _may_launch_later()):
                check_file.write_report_and_exit(None, path)
        return stock_iter(loader)

    check_file.before_report.append(check_all)
    atexit.register(check_all, load=False)  # no process can be started by then
    return {"__init__": init, "__iter__": iterate}


def _check(place: str, loader: Any, load: bool) -> check_file.LoaderReport:
    # Not at the top, because this module is loaded in the middle of torch's import.
    from spawnsafe._child import rank
    from spawnsafe._parent import dry_run, preflight, workers

    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    ours = getattr(context.Process, "_spawnsafe_options", ())
    options = dataclasses.replace(workers.worker_options(*ours), replaces_fork=bool(ours))
    root = tuple(labelled(name, getattr(loader, name)) for name in _SENT_TO_WORKERS)
    report = dry_run.check(preflight.Request(root, options, 0, rank.is_first, runs_anything=False), load)
    return check_file.LoaderReport(place, "get_context()" if ours else method, report)


def _users_line() -> str:
    lines = ((frame, line) for frame, line in traceback.walk_stack(sys._getframe()) if is_project(frame.f_globals))
    return next((f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in lines), "a library's code")


def _may_launch_later() -> bool:
    """Whether the project's source calls a launcher. A loader before it, say for statistics, must not end the check."""
    files = (namespace_of(module).get("__file__") for name, module in list(sys.modules.items()) if is_project(name))
    return any(_LAUNCH.search(Path(file).read_bytes()) for file in files if file and os.path.isfile(file))
