"""What the opt-in replaces, and how it is put back."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._base.options import CHECK_VARIABLE
from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._report.report import Report, SpawnSafeWarning
from spawnsafe._upstream import torch_internals, xla_internals

# What has been called unrecognised. It is in the environment so that the ranks don't say it again.
_ALREADY_SAID = "_SPAWNSAFE_UNRECOGNISED"
_START_METHODS = (None, "spawn", "fork", "forkserver")


class Patches:
    """The patches of one `install`."""

    def __init__(self, child_setup: Callable[[], None], moves_workers: bool) -> None:
        self.child_setup, self.moves_workers = child_setup, moves_workers
        self.undo_steps: list[Callable[[], object]] = []
        self._replacements: list[object] = []
        self._is_on = True

    def undo(self) -> None:
        self._is_on = False
        while self.undo_steps:
            self.undo_steps.pop()()

    def replace_function(self, module: types.ModuleType, name: str, leading: str, call: Callable[..., Any]) -> None:
        """Route `module.name` to `call(stock, **arguments)`, if its parameters begin with those that we know."""
        stock: Any = getattr(module, name, None)
        if any(stock is replacement for replacement in self._replacements):
            return
        signature = _recognised(stock, leading.split())
        if signature is None:
            self.leave_alone(f"{module.__name__}.{name}")
            return

        @short_traceback
        @functools.wraps(stock)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError:
                arguments = None
            # Someone may have kept a reference from before `uninstall`. A wrong call gets stock's own error.
            return stock(*args, **kwargs) if not self._is_on or arguments is None else call(stock, **arguments)

        self._replacements.append(replacement)
        self.undo_steps.append(functools.partial(_swap, name, replacement, stock))
        _swap(name, stock, replacement)

    def replace_attribute(self, owner: object, name: str, value: object) -> None:
        self.undo_steps.append(functools.partial(setattr, owner, name, vars(owner)[name]))
        setattr(owner, name, value)

    def leave_alone(self, what: str) -> None:
        """Say, once for this process and its children, that a library's release is not one that we know."""
        from spawnsafe._report import findings

        said = os.environ.get(_ALREADY_SAID, "").split()
        if what in said:
            return
        os.environ[_ALREADY_SAID] = " ".join([*said, what])
        finding = findings.finding_without_path("unrecognised", what)
        warning = SpawnSafeWarning(f"{what}: {finding.reason} {finding.fix}")
        warning.report = Report(warnings=[finding])
        try:
            warnings.warn_explicit(warning, SpawnSafeWarning, "<spawnsafe>", 0)  # no line of the user's is to blame
        except SpawnSafeWarning:  # under `-W error`, this would break the library's import
            say(str(warning))


def say(line: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is missing, full or closed
        sys.stderr.write(f"spawnsafe: {line}\n")


def _swap(name: str, old: Any, new: Any) -> None:
    """Replace a function in every module that has it under its own name, as after `from torch import save`."""
    for namespace in map(namespace_of, list(sys.modules.values())):
        if namespace.get(name) is old:
            namespace[name] = new


def _recognised(function: Any, leading: list[str]) -> inspect.Signature | None:
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function)
        by_name = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in signature.parameters.values())
        if by_name and list(signature.parameters)[: len(leading)] == leading:
            return signature
    return None


def _patch_torch_launcher(patches: Patches, module: types.ModuleType) -> None:
    """`spawn` finds `start_processes` in this module's globals, so it is covered however it was imported."""
    if all(hasattr(module, name) for name in torch_internals.TORCH_LAUNCHER_NEEDS):
        patches.replace_function(module, "start_processes", "fn args nprocs join daemon start_method", _start_processes)
    else:
        patches.leave_alone(module.__name__)


def _start_processes(stock: Any, /, **arguments: Any) -> Any:
    import spawnsafe

    return (spawnsafe.start_processes if _has_standard_method(arguments) else stock)(**arguments)


def _has_standard_method(arguments: dict[str, Any]) -> bool:
    """False for a mistake, for another library's method, and for the one through which we call the launcher."""
    return arguments.get("start_method") in _START_METHODS


def _patch_xla_launcher(patches: Patches, package: types.ModuleType) -> None:
    """`xmp.spawn` looks up the runtime's own `spawn` at each call, so it is covered however it was imported."""
    if (launcher := xla_internals.xla_launcher()) is not None:
        patches.replace_function(launcher, "spawn", "fn nprocs start_method args", _xla_spawn)
    else:
        patches.leave_alone(package.__name__)


def _xla_spawn(stock: Any, /, **arguments: Any) -> Any:
    import spawnsafe
    from spawnsafe._ipc import check_file

    if arguments.get("nprocs") is None and _has_standard_method(arguments):
        return spawnsafe.xla.spawn(**arguments)
    if arguments.get("nprocs") == 1:
        check_file.exit_if_checking()
    return stock(**arguments)


def _patch_torch_save(patches: Patches, module: types.ModuleType) -> None:
    patches.replace_function(module, "save", "obj f pickle_module", _save)


def _save(stock: Any, /, obj: object, f: Any, **options: Any) -> None:
    from spawnsafe._saving import checkpoint

    if "pickle_module" in options:
        return stock(obj, f, **options)
    return checkpoint.save_or_rescue(stock, obj, f, options)


def _patch_process_starts(patches: Patches, module: types.ModuleType) -> None:
    from spawnsafe._parent import multiprocessing_patches

    if multiprocessing_patches.install(_start_worker):  # a rank has them without the opt-in, and keeps them
        patches.undo_steps.append(multiprocessing_patches.uninstall)
    patches.replace_attribute(multiprocessing_patches, "inherited_setup", patches.child_setup)


def _start_worker(*args: Any) -> Any:
    from spawnsafe._parent import workers  # few programs that import multiprocessing start a process

    return workers.start_stock_worker(*args)


def _patch_loaders(patches: Patches, module: types.ModuleType) -> None:
    if patches.moves_workers:
        from spawnsafe._parent import default_loaders

        patches.undo_steps.append(default_loaders.patch(module))
    if path := os.environ.get(CHECK_VARIABLE):
        from spawnsafe._parent import loader_check

        for name, method in loader_check.methods(module.DataLoader, path).items():
            patches.replace_attribute(module.DataLoader, name, method)


def _integration(name: str) -> Callable[[Patches, types.ModuleType], None]:
    return lambda patches, module: importlib.import_module(f"spawnsafe._integrations.{name}").patch(patches, module)


BY_MODULE: dict[str, Callable[[Patches, types.ModuleType], None]] = {
    "multiprocessing": _patch_process_starts,
    "torch.multiprocessing.spawn": _patch_torch_launcher,
    "torch.serialization": _patch_torch_save,
    "torch.utils.data.dataloader": _patch_loaders,
    "torch_xla": _patch_xla_launcher,
    "accelerate.launchers": _integration("accelerate"),
    **{
        f"{package}.strategies.launchers.multiprocessing": _integration("lightning")
        for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
    },
}
