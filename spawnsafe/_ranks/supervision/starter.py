"""A start method of our own, through which torch's and torch_xla's launchers start the ranks.

They look the method up by name, so each process that they make passes through here: we can put our orders
ahead of it, and we know of it even if the launcher fails halfway.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._fork import child
from spawnsafe._pickling.converter import Call
from spawnsafe._ranks.inside import below
from spawnsafe._ranks.inside.entry import Rank
from spawnsafe._ranks.inside.preparation import main_script_import
from spawnsafe._upstream import mp_internals

Popen = Callable[[Any], Any]


@contextlib.contextmanager
def start_method(base: str, start: Popen) -> Iterator[str]:
    """Register a context like `base`, whose processes are started by `start(process)`. Yield its name."""
    stock: Any = multiprocessing.get_context(base)

    def make_process(*args: Any, **kwargs: Any) -> BaseProcess:
        process = stock.Process(*args, **kwargs)
        vars(process)[mp_internals.POPEN_HOOK] = start
        return process

    context = type(stock)()
    context.Process = make_process
    name = f"spawnsafe-{id(context)}"
    mp_internals.start_methods()[name] = context
    try:
        yield name
    finally:
        del mp_internals.start_methods()[name]


def start(process: BaseProcess, rank: Rank, arrive: Callable[[Rank], None], base: str, warm: Popen | None) -> Any:
    """Start the process so that `arrive(rank)` runs in it before its target. Return its popen object."""
    del vars(process)[mp_internals.POPEN_HOOK]
    mp_internals.process_settings(process).update(rank.settings)
    if base == "fork":
        vars(process)["run"] = functools.partial(_run_forked, process, rank, arrive)
        try:
            return getattr(process, mp_internals.POPEN_HOOK)(process)
        finally:
            del vars(process)["run"]
    envelope = mp_internals.Envelope(process.name, lambda: (_rebuild.last, (Call(arrive, rank), process)))
    with main_script_import(False):
        return (warm or below.stock_popen(base))(envelope)


def _run_forked(process: BaseProcess, rank: Rank, arrive: Callable[[Rank], None]) -> None:
    tensors = rank.orders.look_spawned
    with contextlib.nullcontext() if tensors is None else child.as_if_spawned(tensors):
        arrive(rank)
        type(process).run(process)
