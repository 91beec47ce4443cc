"""What runs in a worker, that is, in any child that is not a rank."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any

from spawnsafe._child.bootstrap import bootstrap
from spawnsafe._ipc.payload_file import MappedPayload, PayloadFile, PayloadHandle
from spawnsafe._ipc.protocol import ChildConfig, ScriptImportError
from spawnsafe._platform import running_child, system
from spawnsafe._report import findings
from spawnsafe._report.placeholder import raise_if_used
from spawnsafe._report.report import Report, warn
from spawnsafe._state import fork_hooks
from spawnsafe._upstream import mp_internals

# Among a process's settings, this says that its workers start warm unless they are told otherwise.
WARM = "spawnsafe_warm"


def load(config: ChildConfig, answer: Any) -> Any:
    """Return the Process that a plain start has sent. `answer` is a pipe, if the parent waits for the import."""
    running_child.hide_from_programs()
    try:
        payload = bootstrap(config)
    except Exception as error:
        if answer is None or (config.before_import and not isinstance(error, ScriptImportError)):
            raise
        answer.send(False)
        raise SystemExit(1) from None
    if answer is not None:
        with answer:
            answer.send(True)
    return _with_warnings(*payload.load())


class NoPayload:
    """Takes the place of a config's payload in a process that only imports the project."""

    def open(self) -> None:
        pass


# In a template and its workers: what finishes the load that the template has begun.
_load_rest: list[Callable[[MappedPayload], tuple[Any, list[Any]]]] = []


def load_template(payload: PayloadFile | PayloadHandle) -> None:
    """Load the parent's state and the Process, in a process that has imported the project."""
    _load_rest.append(payload.open().load_through_root())


def load_forked(payload: PayloadHandle) -> Any:
    """Return the Process, in a fork of a template or of a process that has imported the project."""
    return _with_warnings(*(_load_rest[0] if _load_rest else MappedPayload.load)(payload.open()))


def _with_warnings(process: Any, left_out: list[Any]) -> Any:
    warn(Report(warnings=findings.left_out(left_out)))
    return process


def with_warm_workers(process: Any) -> Any:
    mp_internals.process_settings(process)[WARM] = True
    return process


def has_name(name: str) -> bool:
    return multiprocessing.current_process().name == name


def personalize(process: Any, identity: dict[str, Any], arguments: dict[int, Any]) -> Any:
    """Turn the Process that all workers of a DataLoader have loaded into this worker's own."""
    vars(process).update(identity)
    mp_internals.replace_arguments(process, arguments)
    # Not any earlier, because a hook may ask for `current_process()`.
    return _begin_with(process, fork_hooks.run)


def end_with_parent(process: Any) -> Any:
    """Make the Process end when its parent does. A worker that waits on a queue would otherwise wait for ever."""
    return _begin_with(process, functools.partial(_start_watching, process))


def _begin_with(process: Any, first: Callable[[], None]) -> Any:
    def run(rest: Callable[[], None]) -> None:
        vars(process).pop("run", None)
        first()
        rest()
        raise_if_used()

    vars(process)["run"] = functools.partial(run, process.run)
    return process


def _start_watching(process: Any) -> None:
    settings = mp_internals.process_settings(process)
    remove_folder = functools.partial(_remove_own_folder, settings, settings.get("tempdir"))
    atexit.register(remove_folder)
    threading.Thread(target=_watch_parent, args=[remove_folder], name="spawnsafe-parent-watch", daemon=True).start()


def _watch_parent(before_exit: Callable[[], None]) -> None:
    if (parent := multiprocessing.parent_process()) is not None and parent.pid is not None:
        # A child that the parent has forked keeps the sentinel open.
        while parent.is_alive() and (os.getppid() == parent.pid or system.is_alive(parent.pid)):
            parent.join(1)
        before_exit()
        os._exit(1)


def _remove_own_folder(settings: dict[str, Any], parents_folder: str | None) -> None:
    """Remove multiprocessing's temporary folder, and keep a queue's thread that is still at work from making one."""
    folder, settings["tempdir"] = settings.get("tempdir"), os.devnull
    if folder not in (None, os.devnull, parents_folder):
        shutil.rmtree(folder, ignore_errors=True)
