"""accelerate's `notebook_launcher` under the opt-in: it spawns where it would refuse, or where its fork would fail."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from spawnsafe._parent import fork_substitute
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction

if TYPE_CHECKING:
    from spawnsafe._optin.patches import Patches

# The instances of each of these classes share one dictionary, which says how many processes there are.
_STATES = ("AcceleratorState", "GradientState", "PartialState")
_PREPARED = "_is_accelerate_prepared"
_ELASTIC = "torch.distributed.launcher.api"
# What `notebook_launcher` must name for the switch below to work.
_NAMES = {"AcceleratorState", "_shared_state", "are_libraries_initialized", "test_launch", _ELASTIC, "elastic_launch"}


def patch(patches: Patches, module: types.ModuleType) -> None:
    stock: Any = getattr(module, "notebook_launcher", None)
    if _NAMES.issubset(getattr(getattr(inspect.unwrap(stock), "__code__", None), "co_names", ())):
        patches.replace_function(module, "notebook_launcher", "function args num_processes", _notebook_launcher)
    else:
        patches.leave_alone("accelerate")


def _notebook_launcher(stock: Any, /, **arguments: Any) -> Any:
    would_refuse = sys.modules["accelerate.state"].AcceleratorState._shared_state or "bitsandbytes" in sys.modules
    if arguments.get("num_processes") in (None, 1) or not (would_refuse or fork_substitute.fork_would_fail()):
        return stock(**arguments)
    from unittest import mock

    from torch.distributed.launcher.api import elastic_launch

    without_fork_checks = mock.patch.multiple(
        "accelerate.launchers",
        AcceleratorState=types.SimpleNamespace(_shared_state={}),
        are_libraries_initialized=lambda *names: [],
        test_launch=lambda: None,
    )
    with without_fork_checks, mock.patch(f"{_ELASTIC}.elastic_launch", functools.partial(_spawning, elastic_launch)):
        return stock(**arguments)


def _spawning(elastic_launch: Any, config: Any, entrypoint: Callable[..., Any]) -> Callable[..., Any]:
    """Change the start method in the config, because elastic makes its queues for that method before it launches."""
    config.start_method = "spawn"

    def launch(*args: Any) -> Any:
        with fork_substitute.spawning_as_fork(), _trial_hidden():
            return elastic_launch(config, entrypoint)(*args)

    return launch


@contextlib.contextmanager
def _trial_hidden() -> Iterator[None]:
    """Keep from the ranks, spawned or forked, what a trial in this process has left."""
    from accelerate import data_loader, state

    kinds = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader, data_loader.DataLoaderStateMixin)
    objects = [vars(obj) for obj in gc.get_objects() if issubclass(type(obj), kinds)]
    # `prepare` returns a marked object as it is, so each rank would train alone, on all of the data.
    hidden = [(fields, {_PREPARED: fields.pop(_PREPARED)}) for fields in objects if _PREPARED in fields]
    for shared in (getattr(state, name)._shared_state for name in _STATES):
        hidden.append((shared, dict(shared)))
        shared.clear()
    try:
        yield
    finally:
        for fields, values in hidden:
            fields.update(values)


def _state(state: Any, converter: Converter) -> Reduction:
    """Send a view of the rank's own state. A copy would stay empty when the rank makes its Accelerator."""
    return (
        (_own_state, (type(state),)) if converter.start.replaces_fork and converter.start.for_ranks else NotImplemented
    )


def _own_state(cls: Any) -> Any:
    state = cls.__new__(cls)
    state.__dict__ = cls._shared_state
    return state


for _name in _STATES:
    registry.register_conversion(f"accelerate.state.{_name}", _state)
