"""`torch.multiprocessing.spawn` for lambdas, closures and notebook code.

Everything public is here and in `spawnsafe.xla`. Each function imports what it needs when it is called,
so that importing spawnsafe is quick and imports no torch.
"""

from __future__ import annotations

import typing as _typing
import warnings as _warnings

from spawnsafe._base.gc_pause import gc_paused as _gc_paused
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import PreflightError, Report, SpawnSafeWarning

if _typing.TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable, Mapping
    from multiprocessing.context import SpawnContext
    from typing import IO, Any, ParamSpec, TypeVar

    from torch.multiprocessing.spawn import ProcessContext
    from typing_extensions import Unpack

    from spawnsafe._base.options import Keywords

    P = ParamSpec("P")
    T = TypeVar("T")

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "PreflightError",
    "Report",
    "SpawnSafeWarning",
    "check",
    "get_context",
    "install",
    "per_process",
    "portable",
    "register",
    "register_state",
    "run",
    "save",
    "spawn",
    "start_processes",
    "uninstall",
    "xla",
]


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    **options: Unpack[Keywords],
) -> ProcessContext | None:
    """Run `fn(rank, *args, **kwargs)` in `nprocs` new processes, as `torch.multiprocessing.spawn` does.

    The options are `kwargs`, `backend`, `inherit`, `fork`, `warm`, `grace_period`, `timeout` and `log_dir`.

    Raises:
        PreflightError: something can't be sent, and fork is not safe. No rank has entered `fn`.
        ProcessRaisedException, ProcessExitedException: torch's, for the rank that failed first.
        TimeoutError: `timeout` has passed. The message has each rank's stack.
    """
    with _gc_paused():  # a collection during these few imports would scan all that torch has made
        from spawnsafe._parent import arguments, torch_launcher

    if arguments.start_method(start_method) != "spawn":
        message = f"spawn() always spawns; for start_method={start_method!r}, call start_processes()"
        _warnings.warn(message, FutureWarning, stacklevel=2)
    context = torch_launcher.launch("spawn", fn, args, nprocs, options, join, daemon, "spawn")
    return None if join else context


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    **options: Unpack[Keywords],
) -> ProcessContext | None:
    """`spawn` with a choice of start method. An explicit "fork" sends nothing and keeps fork's meaning."""
    from spawnsafe._parent import torch_launcher

    context = torch_launcher.launch("start_processes", fn, args, nprocs, options, join, daemon, start_method)
    return None if join else context


def run(fn: Callable[..., T], args: Iterable[Any] = (), nprocs: int = 1, **options: Unpack[Keywords]) -> list[T]:
    """`spawn`, returning each rank's return value in rank order. The values are copies."""
    from spawnsafe._parent import torch_launcher

    return torch_launcher.launch("run", fn, args, nprocs, options, join=True, daemon=False, method="spawn")


def check(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    *,
    load: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    inherit: bool | str | Iterable[str] | None = None,
) -> Report:
    """Say which way `spawn(fn, args)` would go, without running `fn` or changing anything here.

    With `load`, copies of the objects are loaded in a fresh process, which finds what fails only there.
    """
    from spawnsafe._parent import torch_launcher

    return torch_launcher.check(fn, args, kwargs, inherit, load)


def get_context(*, warm: bool = True, inherit: bool | str | Iterable[str] | None = None) -> SpawnContext:
    """Return a multiprocessing context for `DataLoader`, `Pool`, `ProcessPoolExecutor` and `Process`.

    Its children are spawned, and have this process's state as forked ones would, unless `inherit` is off. With `warm`
    they have imported the libraries ahead of need. Other contexts are not affected.
    """
    with _gc_paused():
        from spawnsafe._parent import context

    return context.Context(warm, inherit)


def portable(fn: Callable[P, T]) -> Callable[P, T]:
    """Wrap a callable, such as a lambda or a closure, so that plain `pickle` accepts it. Also a decorator."""
    from spawnsafe._portable import Portable

    if not callable(fn):
        raise TypeError(f"portable() takes a callable, not {type(fn).__name__}")
    return fn if isinstance(fn, Portable) else Portable(fn)


def per_process(factory: Callable[[], T]) -> T:
    """Return a stand-in for `factory()`. Each process calls the factory on first use, so the object never travels."""
    from spawnsafe import _per_process

    return _per_process.per_process(factory)


def register(cls: type[T], reducer: Callable[[T], Any], *, subclasses: bool = False) -> None:
    """Send instances of this class as `reducer(obj)` says; it returns what `__reduce__` would.

    With `subclasses`, that holds for instances of its subclasses too.
    """
    from spawnsafe._pickling import registry

    if not isinstance(cls, type) or not callable(reducer):
        raise TypeError("register() takes a class and a function: register(Client, lambda c: (Client, (c.url,)))")
    registry.register(cls, reducer, subclasses)


def register_state(name: str, capture: Callable[[], T], restore: Callable[[T], object]) -> None:
    """Add to the parent's state: `capture()` runs in the parent, and `restore` gets its result in each child."""
    from spawnsafe._state import providers

    providers.register_state(name, capture, restore)


def save(obj: object, f: str | os.PathLike[str] | IO[bytes]) -> None:
    """`torch.save` with spawnsafe's conversions. Read it with `torch.load(f, weights_only=False)`.

    A path is replaced only once the new file is whole. If nothing needs converting, the file is torch's own.
    """
    from spawnsafe._saving import checkpoint

    checkpoint.save(obj, f)


def install(*, workers: bool = False) -> None:
    """Patch torch's and torch_xla's launchers, plain process starts and `torch.save`, as SPAWNSAFE=1 does.

    With `workers`, every DataLoader with no context of its own uses `get_context()`, as with SPAWNSAFE=workers.
    """
    from spawnsafe import _optin

    _optin.install(workers)


def uninstall() -> None:
    """Undo `install`."""
    from spawnsafe import _optin

    _optin.uninstall()


from spawnsafe import xla  # noqa: E402
