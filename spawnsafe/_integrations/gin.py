"""gin: with `inherit`, a child has the parent's configurables, constants and bindings."""

from __future__ import annotations

from typing import Any

from gin import config

from spawnsafe._integrations import set_entry
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call
from spawnsafe._project.receiver_imports import resolves
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    parts = providers.Parts()
    for selector, entry in config._REGISTRY.items():
        if not selector.startswith("gin.") and not entry.is_method:
            # A decorator has put the wrapper under the function's name, and loading that name registers it.
            target = entry.wrapper if resolves(entry.wrapper) else entry.wrapped
            options = entry.name, entry.module, entry.allowlist, entry.denylist
            parts[f"configurable {selector}"] = Call(_register, selector, target, options)
    for name, value in config._CONSTANTS.items():
        if value is not config.REQUIRED:
            parts[f"constant {name}"] = Call(set_entry, "gin.config:_CONSTANTS", name, value)
    parts["bindings"] = Call(_clear)
    for key, bindings in config._CONFIG.items():
        parts[f"bindings of {'/'.join(filter(None, key))}"] = Call(_bind, "_CONFIG", *key, bindings)
    for key, value in config._SINGLETONS.items():
        parts[f"singleton {key}"] = Call(set_entry, "gin.config:_SINGLETONS", key, value)
    for key, used in config._OPERATIVE_CONFIG.items():
        parts[f"operative config of {'/'.join(filter(None, key))}"] = Call(_bind, "_OPERATIVE_CONFIG", *key, used)
    parts["modes"] = Call(_set_modes, config.config_is_locked(), config._INTERACTIVE_MODE, config._IMPORTS)
    return parts


def _register(selector: str, target: Any, options: tuple[Any, ...]) -> None:
    if _here(selector) not in config._REGISTRY:
        with config.unlock_config():
            config.external_configurable(target, *options)


def _here(selector: str) -> str:
    """Return a selector as this process has it. A child imports the script under another name."""
    module, _, rest = selector.partition(".")
    renamed = (f"{name}.{rest}" for name in MAIN_NAMES if module in MAIN_NAMES)
    return next((each for each in renamed if each in config._REGISTRY), selector)


def _bind(table: str, scope: str, selector: str, bindings: dict[str, Any]) -> None:
    getattr(config, table)[scope, _here(selector)] = bindings


def _reference(scopes: list[str], selector: str, evaluate: bool) -> Any:
    return config.ConfigurableReference("/".join([*scopes, _here(selector)]), evaluate)


def _clear() -> None:
    config._CONFIG.clear()


def _set_modes(locked: bool, interactive: bool, imports: set[Any]) -> None:
    config._CONFIG_IS_LOCKED, config._INTERACTIVE_MODE = locked, interactive
    config._IMPORTS.update(imports)


def _reduce_reference(reference: Any) -> tuple[Any, ...]:
    return _reference, (reference.scopes, reference.configurable.selector, reference.evaluate)


registry.register(config.ConfigurableReference, _reduce_reference)
providers.register_parts("gin", _capture)
