"""Starts the ranks that torch's or torch_xla's launcher asks for, so that our bootstrap runs in them first."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._child import ddp
from spawnsafe._child.rank import Rank
from spawnsafe._ipc.process_stub import Popen, spawn_child
from spawnsafe._ipc.protocol import ForkConfig
from spawnsafe._ipc.status_dir import multiprocessing_settings
from spawnsafe._pickling.converter import Call
from spawnsafe._upstream import mp_internals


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


def _run_forked(process: BaseProcess, rank: Rank, load: Callable[[Rank], None]) -> None:
    source = rank.config.source
    with contextlib.ExitStack() as stack:
        if isinstance(source, ForkConfig) and source.fallback is not None:
            ddp.install(rank.index, is_forked=True)
            stack.enter_context(source.fallback.running())
        load(rank)
        type(process).run(process)
