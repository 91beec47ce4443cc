"""Starts a process so that our bootstrap runs in it first.

multiprocessing starts a child by pickling the Process object into a pipe. We pickle a stub in its place. The stub
unpickles as a call of our bootstrap, which imports the script and loads the payload, and only then gives the Process.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._child import ddp
from spawnsafe._child.rank import Rank
from spawnsafe._ipc.protocol import ForkConfig
from spawnsafe._ipc.status_dir import multiprocessing_settings
from spawnsafe._pickling.converter import Call
from spawnsafe._platform import system
from spawnsafe._upstream import mp_internals

# Takes a Process, starts its child, and returns multiprocessing's handle on the child.
Popen = Callable[[Any], Any]

_preparation_lock = threading.RLock()


def _new_lock() -> None:
    global _preparation_lock
    _preparation_lock = threading.RLock()


system.after_fork_in_child(_new_lock)


@contextlib.contextmanager
def temporary_start_method(base: str, popen: Popen) -> Iterator[str]:
    """Register a start method like `base` whose processes are started by `popen`, and yield its name.

    torch's and torch_xla's launchers look their start method up by name. So each process that they make passes through
    `popen`, and we know of it even if the launcher fails halfway.
    """
    stock: Any = multiprocessing.get_context(base)

    def make_process(*args: Any, **kwargs: Any) -> BaseProcess:
        process = stock.Process(*args, **kwargs)
        vars(process)[mp_internals.POPEN_HOOK] = popen
        return process

    context = type(stock)()
    context.Process = make_process
    name = f"spawnsafe-{id(context)}"
    mp_internals.start_methods()[name] = context
    try:
        yield name
    finally:
        del mp_internals.start_methods()[name]


def start_rank(process: BaseProcess, rank: Rank, load: Callable[[Rank], None], method: str, warm: Popen | None) -> Any:
    """Start the process so that `load(rank)` runs in it before its target. Return its popen object."""
    del vars(process)[mp_internals.POPEN_HOOK]
    mp_internals.process_settings(process).update(multiprocessing_settings(rank.status.folder))
    if method != "fork":
        loaded = Call(_rebuild.last, Call(load, rank), process)
        return spawn_child(process.name, loaded, warm or mp_internals.stock_popen(method))
    vars(process)["run"] = functools.partial(_run_forked, process, rank, load)
    try:
        return mp_internals.stock_popen(method)(process)
    finally:
        del vars(process)["run"]


def spawn_child(name: str, make_process: Call, popen: Popen, multiprocessing_imports_main: bool = False) -> Any:
    """Start a child that gets its Process object from `make_process`. Return its popen object."""
    with _main_script_import(multiprocessing_imports_main):
        return popen(mp_internals.ProcessStub(name, make_process.__reduce__))


def _run_forked(process: BaseProcess, rank: Rank, load: Callable[[Rank], None]) -> None:
    source = rank.config.source
    with contextlib.ExitStack() as stack:
        if isinstance(source, ForkConfig) and source.fallback is not None:
            ddp.install(rank.index, is_forked=True)
            stack.enter_context(source.fallback.as_if_spawned(rank.index))
        load(rank)
        type(process).run(process)


@contextlib.contextmanager
def _main_script_import(wanted: bool) -> Iterator[None]:
    """Say whether multiprocessing imports the script in the children that this thread starts.

    Usually it must not: our bootstrap does the import, in order to report a failure and to leave it out if need be.
    """
    thread = threading.get_ident()

    def preparation(name: str) -> dict[str, Any]:
        unset = multiprocessing.get_start_method(allow_none=True) is None
        data = stock(name)
        if threading.get_ident() == thread and not wanted:
            data.pop(mp_internals.MAIN_FROM_NAME, None)
            data.pop(mp_internals.MAIN_FROM_PATH, None)
            if unset:  # asking for the default has fixed it, and `set_start_method` would now raise
                multiprocessing.set_start_method(None, force=True)
        return data

    vars(sys.modules["__main__"]).setdefault("__spec__", None)  # pdb removes it
    with _preparation_lock:
        stock, spawn.get_preparation_data = spawn.get_preparation_data, preparation
        try:
            yield
        finally:
            spawn.get_preparation_data = stock
