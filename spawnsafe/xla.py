"""`xmp.spawn` and `torch_xla.launch` with spawnsafe's conversions, report and supervision."""

from __future__ import annotations

import typing as _typing

if _typing.TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeVar

    from typing_extensions import Unpack

    from spawnsafe._base.options import Keywords

    T = TypeVar("T")

__all__ = ["launch", "run", "spawn"]


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    **options: Unpack[Keywords],
) -> None:
    """Run `fn(ordinal, *args, **kwargs)` on every XLA device, as `xmp.spawn` does.

    As there, `nprocs=1` runs `fn` in this process, and `join` and `daemon` are ignored.
    """
    from spawnsafe._parent import xla_launcher

    xla_launcher.run("xla.spawn", fn, args, nprocs, start_method, options)


def launch(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
    **options: Unpack[Keywords],
) -> None:
    """As `torch_xla.launch`: `spawn`, except that under torchrun `fn` is called in this process."""
    from spawnsafe._parent import xla_launcher

    xla_launcher.run("xla.launch", fn, args, 1 if debug_single_process else None, start_method, options)


def run(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int | None = None,
    *,
    start_method: str = "spawn",
    **options: Unpack[Keywords],
) -> dict[int, T]:
    """`spawn`, returning the return value of each of this host's ranks under its ordinal."""
    from spawnsafe._parent import xla_launcher

    return xla_launcher.run("xla.run", fn, args, nprocs, start_method, options)
