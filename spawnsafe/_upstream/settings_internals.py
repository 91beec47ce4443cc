"""Private names of torch, for the settings that have no public getter, or whose public setter does more."""

from __future__ import annotations

import sys
from typing import Any

from spawnsafe._upstream import torch


def nnpack_enabled() -> bool:
    return torch._C._get_nnpack_enabled()


def set_deterministic_mode(mode: int) -> None:
    """Set what `get_deterministic_debug_mode` returns."""
    torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def collate_map() -> dict[Any, Any]:
    """Return the table through which torch's documentation says to extend `default_collate`."""
    return torch.utils.data._utils.collate.default_collate_fn_map


def pytree_nodes() -> dict[type, tuple[Any, Any, Any]]:
    """Return the functions that flatten, rebuild and flatten with keys each class that is a node of a pytree."""
    return {cls: tuple(node[1:4]) for cls, node in list(torch.utils._pytree.SUPPORTED_NODES.items())}


def add_pytree_nodes(nodes: dict[type, tuple[Any, Any, Any]]) -> None:
    for cls, (flatten, unflatten, with_keys) in nodes.items():
        if cls not in torch.utils._pytree.SUPPORTED_NODES:
            torch.utils._pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


def global_hooks() -> dict[tuple[str, str], dict[int, Any]]:
    """Return the tables of hooks for all modules and all optimizers that are in use, by their modules and names."""
    return {
        (module, name): dict(table)
        for module in ("torch.nn.modules.module", "torch.optim.optimizer")
        for name, table in vars(sys.modules[module]).items()
        if name.startswith("_global_") and isinstance(table, dict) and table
    }


def set_global_hooks(tables: dict[tuple[str, str], dict[int, Any]]) -> None:
    for (module, name), hooks in tables.items():
        (table := vars(sys.modules[module])[name]).clear()
        table.update(hooks)


def print_options() -> dict[str, Any]:
    """Return the arguments of `torch.set_printoptions`."""
    options = torch._tensor_str.PRINT_OPTS
    return {name: getattr(options, name) for name in ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")}


def default_device() -> str | None:
    """Return what `torch.set_default_device` was given. `torch.get_default_device` would start the device."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


def changed_configs() -> dict[str, dict[str, Any]]:
    """Return the entries that differ from their defaults, for each imported module like `torch._dynamo.config`."""
    base = getattr(sys.modules.get("torch.utils._config_module"), "ConfigModule", ())
    modules = {name: module for name, module in list(sys.modules.items()) if issubclass(type(module), base)}
    return {name: changed for name, module in modules.items() if (changed := _changed_entries(module))}


def _changed_entries(config: Any) -> dict[str, Any]:
    if "_default" in vars(config):  # before torch 2.6
        defaults = config._default
    else:
        defaults = {name: entry.default for name, entry in config._config.items() if not config._is_default(name)}
    return {name: value for name, default in defaults.items() if (value := getattr(config, name)) != default}
