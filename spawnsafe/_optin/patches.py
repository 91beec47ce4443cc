"""What the opt-in replaces, and how it is put back."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from spawnsafe import _upstream
from spawnsafe._preflight.report import Finding, Report, warn

# For each replacement in force: the function that it stands for, and the modules that may hold it.
_replaced: list[tuple[Any, Any, str, tuple[str, ...]]] = []
_setup: list[Callable[[], None]] = []  # not empty while the opt-in is on
_unrecognised: set[str] = set()
_below_was_on: list[bool] = []


def switch_on(setup: Callable[[], None]) -> None:
    _setup.append(setup)


def switch_off() -> None:
    _setup.clear()
    while _replaced:
        replacement, stock, name, holders = _replaced.pop()
        _swap(name, holders, replacement, stock)
    if _below_was_on:
        from spawnsafe._ranks import below

        below.inherited_setup = None
        if not _below_was_on.pop():  # a rank keeps what it had without the opt-in
            below.uninstall()


def _swap(name: str, holders: tuple[str, ...], old: Any, new: Any) -> None:
    for holder in filter(None, map(sys.modules.get, holders)):
        if vars(holder).get(name) is old:
            setattr(holder, name, new)


def _replace(module: types.ModuleType, name: str, leading: str, call: Callable[..., Any], *others: str) -> None:
    """Route `module.name` to `call(stock, **arguments)`, if its parameters begin with those that we know."""
    stock = getattr(module, name, None)
    signature = inspect.signature(stock) if callable(stock) else inspect.Signature()
    if list(signature.parameters)[: len(leading.split())] != leading.split():
        return _leave_alone(f"{module.__name__}.{name}")
    assert stock is not None

    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            arguments = None
        # Someone may have kept a reference from before `uninstall`. A wrong call gets stock's own error.
        return stock(*args, **kwargs) if not _setup or arguments is None else call(stock, **arguments)

    holders = (module.__name__, *others)
    _replaced.append((replacement, stock, name, holders))
    return _swap(name, holders, stock, replacement)


def _leave_alone(what: str) -> None:
    if what not in _unrecognised:
        _unrecognised.add(what)
        reason = "spawnsafe does not recognise the internals of this release, and leaves it as it is."
        warn(Report(warnings=[Finding("unrecognised", what, reason=reason, fix="Upgrade spawnsafe.")]))


def _patch_torch_launcher(module: types.ModuleType) -> None:
    """`spawn` finds `start_processes` in this module's globals, so it is covered however it was imported."""
    if not all(hasattr(module, name) for name in _upstream.TORCH_LAUNCHER_NEEDS):
        return _leave_alone(module.__name__)
    leading = "fn args nprocs join daemon start_method"
    return _replace(module, "start_processes", leading, _start_processes, "torch.multiprocessing")


def _start_processes(stock: Any, /, **arguments: Any) -> Any:
    import spawnsafe
    from spawnsafe._ranks import starter

    return (stock if starter.is_ours(arguments.get("start_method")) else spawnsafe.start_processes)(**arguments)


def _patch_xla_launcher(module: types.ModuleType) -> None:
    _replace(module, "spawn", "fn nprocs start_method args", _xla_spawn)


def _xla_spawn(stock: Any, /, **arguments: Any) -> Any:
    import spawnsafe
    from spawnsafe._ranks import starter

    if starter.is_ours(arguments.get("start_method")) or arguments.get("nprocs") is not None:
        return stock(**arguments)
    return spawnsafe.xla.spawn(**arguments)


def _patch_torch_save(module: types.ModuleType) -> None:
    _replace(module, "save", "obj f pickle_module", _save, "torch")


def _save(stock: Any, /, obj: object, f: Any, **options: Any) -> None:
    from spawnsafe import _checkpoint

    if "pickle_module" in options:
        return stock(obj, f, **options)
    return _checkpoint.save_or_rescue(stock, obj, f, options)


def _patch_process_starts(module: types.ModuleType) -> None:
    from spawnsafe._ranks import below

    if not _below_was_on:
        _below_was_on.append(below.is_installed())
    below.install()
    below.inherited_setup = _setup[0]


BY_MODULE: dict[str, Callable[[types.ModuleType], None]] = {
    "multiprocessing": _patch_process_starts,
    "torch.multiprocessing.spawn": _patch_torch_launcher,
    "torch.serialization": _patch_torch_save,
    _upstream.XLA_LAUNCHER: _patch_xla_launcher,
}
