"""What runs in a worker, that is, in any child that is not a rank."""

from __future__ import annotations

import functools
import multiprocessing
import os
import shutil
import threading
from typing import Any

from spawnsafe._child.bootstrap import bootstrap
from spawnsafe._ipc.protocol import ChildConfig
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._upstream import mp_internals


def load(config: ChildConfig, answer: Any) -> Any:
    """Return the Process that a plain start has sent. `answer` is a pipe, if the parent waits for the import."""
    try:
        payload = bootstrap(config)
    except Exception:
        if answer is None:
            raise
        answer.send(False)
        raise SystemExit(1) from None
    if answer is not None:
        with answer:
            answer.send(True)
    process, left_out = payload.load()
    warn(Report(warnings=findings.left_out(left_out)))
    return process


def personalize(process: Any, identity: dict[str, Any], arguments: dict[int, Any]) -> Any:
    """Turn the Process that all workers of a DataLoader have loaded into this worker's own."""
    vars(process).update(identity)
    mp_internals.replace_arguments(process, arguments)
    return process


def end_with_parent(process: Any) -> Any:
    """Make the Process end when its parent does. A worker that waits on a queue would otherwise wait for ever."""
    vars(process)["run"] = functools.partial(_run_watched, process, process.run)
    return process


def _run_watched(process: Any, run: Any) -> None:
    del vars(process)["run"]
    settings = mp_internals.process_settings(process)
    arguments = (settings, settings.get("tempdir"))
    threading.Thread(target=_watch_parent, args=arguments, name="spawnsafe-parent-watch", daemon=True).start()
    run()


def _watch_parent(settings: dict[str, Any], parents_folder: str | None) -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        if settings.get("tempdir") != parents_folder:
            shutil.rmtree(settings["tempdir"], ignore_errors=True)
        os._exit(1)
