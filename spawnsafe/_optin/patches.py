"""What the opt-in replaces, and how it is put back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from spawnsafe._pickling.inspection import namespace_of
from spawnsafe._report.report import Report, SpawnSafeWarning, warn
from spawnsafe._upstream import torch_internals, xla_internals

# What has been called unrecognised. It is in the environment so that the ranks don't say it again.
_ALREADY_SAID = "_SPAWNSAFE_UNRECOGNISED"
_START_METHODS = (None, "spawn", "fork", "forkserver")

# For each replacement in force: its name, and the function that it stands for.
_replaced: list[tuple[str, Any, Any]] = []
_setup: list[Callable[[], None]] = []  # not empty while the opt-in is on
_below_was_on: list[bool] = []


def switch_on(setup: Callable[[], None]) -> None:
    _setup.append(setup)


def switch_off() -> None:
    _setup.clear()
    while _replaced:
        _swap(*_replaced.pop())
    if _below_was_on:
        from spawnsafe._parent import multiprocessing_patches

        multiprocessing_patches.inherited_setup = None
        if not _below_was_on.pop():  # a rank keeps what it had without the opt-in
            multiprocessing_patches.uninstall()


@contextlib.contextmanager
def after_import(name: str, module: types.ModuleType) -> Iterator[None]:
    yield
    apply(name, module)


def apply(name: str, module: types.ModuleType) -> None:
    if _setup:  # a lazy import may finish after `uninstall`
        BY_MODULE[name](module)


def _swap(name: str, old: Any, new: Any) -> None:
    """In every module that has it under its own name, as after `from torch import save`."""
    for namespace in map(namespace_of, list(sys.modules.values())):
        if namespace.get(name) is old:
            namespace[name] = new


def _replace(module: types.ModuleType, name: str, leading: str, call: Callable[..., Any]) -> None:
    """Route `module.name` to `call(stock, **arguments)`, if its parameters begin with those that we know."""
    stock: Any = getattr(module, name, None)
    if any(stock is replacement for _, replacement, _ in _replaced):
        return None
    signature = _recognised(stock, leading.split())
    if signature is None:
        return _leave_alone(f"{module.__name__}.{name}")

    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            arguments = None
        # Someone may have kept a reference from before `uninstall`. A wrong call gets stock's own error.
        return stock(*args, **kwargs) if not _setup or arguments is None else call(stock, **arguments)

    _replaced.append((name, replacement, stock))
    return _swap(name, stock, replacement)


def _recognised(function: Any, leading: list[str]) -> inspect.Signature | None:
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function)
        by_name = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in signature.parameters.values())
        if by_name and list(signature.parameters)[: len(leading)] == leading:
            return signature
    return None


def _leave_alone(what: str) -> None:
    from spawnsafe._report import findings

    said = os.environ.get(_ALREADY_SAID, "").split()
    if what in said:
        return
    os.environ[_ALREADY_SAID] = " ".join([*said, what])
    try:
        warn(Report(warnings=[findings.finding_without_path("unrecognised", what)]))
    except SpawnSafeWarning as warning:  # under `-W error`, this would break the import of torch
        print(f"spawnsafe: {warning}", file=sys.stderr)


def _patch_torch_launcher(module: types.ModuleType) -> None:
    """`spawn` finds `start_processes` in this module's globals, so it is covered however it was imported."""
    if not all(hasattr(module, name) for name in torch_internals.TORCH_LAUNCHER_NEEDS):
        return _leave_alone(module.__name__)
    return _replace(module, "start_processes", "fn args nprocs join daemon start_method", _start_processes)


def _start_processes(stock: Any, /, **arguments: Any) -> Any:
    import spawnsafe

    return (spawnsafe.start_processes if _has_standard_method(arguments) else stock)(**arguments)


def _has_standard_method(arguments: dict[str, Any]) -> bool:
    """Any other is a mistake, another library's, or the one through which we ourselves call the launcher."""
    return arguments.get("start_method") in _START_METHODS


def _patch_xla_launcher(package: types.ModuleType) -> None:
    """`xmp.spawn` finds the function below it at each call, so it is covered however it was imported."""
    launcher = xla_internals.xla_launcher()
    if launcher is None:
        return _leave_alone(package.__name__)
    return _replace(launcher, "spawn", "fn nprocs start_method args", _xla_spawn)


def _xla_spawn(stock: Any, /, **arguments: Any) -> Any:
    import spawnsafe
    from spawnsafe._ipc import check_file

    if arguments.get("nprocs") is None and _has_standard_method(arguments):
        return spawnsafe.xla.spawn(**arguments)
    if arguments.get("nprocs") == 1:
        check_file.exit_if_checking()
    return stock(**arguments)


def _patch_torch_save(module: types.ModuleType) -> None:
    _replace(module, "save", "obj f pickle_module", _save)


def _save(stock: Any, /, obj: object, f: Any, **options: Any) -> None:
    from spawnsafe import _checkpoint

    if "pickle_module" in options:
        return stock(obj, f, **options)
    return _checkpoint.save_or_rescue(stock, obj, f, options)


def _patch_process_starts(module: types.ModuleType) -> None:
    from spawnsafe._parent import multiprocessing_patches

    if not _below_was_on:
        _below_was_on.append(multiprocessing_patches.is_installed())
    multiprocessing_patches.install()
    multiprocessing_patches.inherited_setup = _setup[0]


BY_MODULE: dict[str, Callable[[types.ModuleType], None]] = {
    "multiprocessing": _patch_process_starts,
    "torch.multiprocessing.spawn": _patch_torch_launcher,
    "torch.serialization": _patch_torch_save,
    "torch_xla": _patch_xla_launcher,
}
