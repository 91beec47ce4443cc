"""The table of Python's and torch's settings. Reading one starts no device, and a child sets only what differs."""

from __future__ import annotations

import contextlib
import csv
import functools
import importlib
import pkgutil
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from spawnsafe._pickling.converter import Call
from spawnsafe._project.modules import when_imported
from spawnsafe._project.origin import is_project
from spawnsafe._upstream import settings_internals

# This release may lack a setting, and the older TF32 getters raise once the newer setters have been used.
_UNREADABLE = (AttributeError, RuntimeError, AssertionError)


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _find(path: str) -> Any:
    """Return what a dotted path below `torch` names. That raises AttributeError if this release lacks it."""
    return functools.reduce(getattr, path.split("."), sys.modules["torch"])


def _functions(setter: str, getter: str | Callable[[], Any]) -> dict[str, _Setting]:
    read = (lambda: _find(getter)()) if isinstance(getter, str) else getter
    return {f"torch.{setter}": _Setting(read, lambda value: _find(setter)(value))}


def _attributes(owner: str, *names: str) -> dict[str, _Setting]:
    return {
        f"torch.{owner}.{name}": _Setting(
            functools.partial(_find, f"{owner}.{name}"), functools.partial(_assign, owner, name)
        )
        for name in names
    }


def _assign(owner: str, name: str, value: Any) -> None:
    setattr(pkgutil.resolve_name(f"torch.{owner}"), name, value)


def _reduced_precision(dtype: str) -> dict[str, _Setting]:
    """Newer releases take a pair, whose second half allows split-K and has a getter of its own."""
    owner, name = "backends.cuda.matmul", f"allow_{dtype}_reduced_precision_reduction"

    def read() -> Any:
        allowed = getattr(_find(owner), name)
        return allowed if getattr(_find(owner), f"{name}_split_k", True) else (allowed, False)

    return {f"torch.{owner}.{name}": _Setting(read, functools.partial(_assign, owner, name))}


def _for_devices(setter: str, getter: str) -> dict[str, _Setting]:
    def setting(device: str) -> _Setting:
        return _Setting(lambda: _find(getter)(device), lambda value: _find(setter)(device, value))

    return {f"torch.{setter}({device!r})": setting(device) for device in ("cpu", "cuda")}


def _set_determinism(mode: int) -> None:
    """Do what `use_deterministic_algorithms` does, without importing the compiler as it would."""
    settings_internals.set_deterministic_mode(mode)
    if hasattr(config := sys.modules.get("torch._inductor.config"), "deterministic"):
        config.deterministic = bool(mode)  # type: ignore[union-attr]


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0  # it is a mode of the processor, which torch can only set


def _safe_globals() -> list[Any]:
    """Leave out what torch's own packages add when they are imported, since a child would import them for it."""
    own = ("torch._", "torch.distributed.", "torch.nested.")
    listed = _find("serialization.get_safe_globals")()
    return sorted((entry for entry in listed if not str(getattr(entry, "__module__", "")).startswith(own)), key=str)


def _own_collate_functions() -> dict[Any, Any]:
    entries = settings_internals.collate_map().items()
    return {cls: each for cls, each in entries if not str(getattr(each, "__module__", "")).startswith("torch.")}


def _own_pytree_nodes() -> dict[type, Any]:
    return {cls: each for cls, each in settings_internals.pytree_nodes().items() if is_project(str(cls.__module__))}


def _skip_hook_keys(taken: int) -> None:
    _find(_HANDLE).next_id = max(taken, _find(_HANDLE).next_id)


_HANDLE = "utils.hooks.RemovableHandle"
_SPARSE_CHECKS = "sparse.check_sparse_tensor_invariants"
_SETTINGS = {
    **_functions("set_default_dtype", "get_default_dtype"),
    "torch.use_deterministic_algorithms": _Setting(lambda: _find("get_deterministic_debug_mode")(), _set_determinism),
    **_attributes("utils.deterministic", "fill_uninitialized_memory"),
    **_functions("set_float32_matmul_precision", "get_float32_matmul_precision"),
    **_attributes("backends.cudnn", "allow_tf32", "enabled", "benchmark", "benchmark_limit", "deterministic"),
    **_attributes("backends.mkldnn", "enabled", "deterministic"),
    **_reduced_precision("fp16"),
    **_reduced_precision("bf16"),
    **_attributes("backends.cuda.matmul", "allow_fp16_accumulation"),
    **_functions("backends.cuda.enable_flash_sdp", "backends.cuda.flash_sdp_enabled"),
    **_functions("backends.cuda.enable_mem_efficient_sdp", "backends.cuda.mem_efficient_sdp_enabled"),
    **_functions("backends.cuda.enable_math_sdp", "backends.cuda.math_sdp_enabled"),
    **_functions("backends.cuda.enable_cudnn_sdp", "backends.cuda.cudnn_sdp_enabled"),
    **_functions(
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp", "backends.cuda.fp16_bf16_reduction_math_sdp_allowed"
    ),
    **_functions("backends.cuda.preferred_linalg_library", "backends.cuda.preferred_linalg_library"),
    **_functions("backends.mha.set_fastpath_enabled", "backends.mha.get_fastpath_enabled"),
    **_functions("backends.nnpack.set_flags", settings_internals.nnpack_enabled),
    **_attributes("backends.quantized", "engine"),
    **_attributes("backends.opt_einsum", "enabled", "strategy"),
    # From torch 2.9, TF32 can also be set for each backend and operation. The general ones come first.
    **_attributes("backends", "fp32_precision"),
    **{
        name: setting
        for owner in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
        for name, setting in _attributes(f"backends.{owner}", "fp32_precision").items()
    },
    **_functions("set_flush_denormal", _flushes_denormals),
    **_for_devices("set_autocast_dtype", "get_autocast_dtype"),
    **_functions(
        "__future__.set_overwrite_module_params_on_conversion", "__future__.get_overwrite_module_params_on_conversion"
    ),
    **_functions("__future__.set_swap_module_params_on_conversion", "__future__.get_swap_module_params_on_conversion"),
    **_functions("serialization.add_safe_globals", _safe_globals),
    **_functions("serialization.set_crc32_options", "serialization.get_crc32_options"),
    **_functions("hub.set_dir", "hub.get_dir"),
    **_functions("distributions.Distribution.set_default_validate_args", settings_internals.distributions_validate),
    **_functions("set_warn_always", "is_warn_always_enabled"),
    **_functions("multiprocessing.set_sharing_strategy", "multiprocessing.get_sharing_strategy"),
    f"torch.{_SPARSE_CHECKS}": _Setting(
        lambda: _find(_SPARSE_CHECKS).is_enabled(),
        lambda enabled: _find(f"{_SPARSE_CHECKS}.{'enable' if enabled else 'disable'}")(),
    ),
    "default_collate_fn_map": _Setting(
        _own_collate_functions, lambda own: settings_internals.collate_map().update(own)
    ),
    "register_pytree_node": _Setting(_own_pytree_nodes, settings_internals.add_pytree_nodes),
    "torch.set_printoptions": _Setting(
        settings_internals.print_options, lambda options: _find("set_printoptions")(**options)
    ),
    "torch.autograd.set_detect_anomaly": _Setting(
        lambda: (_find("is_anomaly_enabled")(), _find("is_anomaly_check_nan_enabled")()),
        lambda mode: _find("set_anomaly_enabled")(*mode),
    ),
}
_MODES = {
    **_functions("set_grad_enabled", "is_grad_enabled"),
    **_for_devices("set_autocast_enabled", "is_autocast_enabled"),
    "torch's global hooks": _Setting(settings_internals.global_hooks, settings_internals.set_global_hooks),
    # A hook that a child adds must not get the key of one from the parent.
    "torch's next hook": _Setting(lambda: _find(_HANDLE).next_id, _skip_hook_keys),
    **_functions("set_default_device", settings_internals.default_device),
}


def capture_python() -> dict[str, Call]:
    """Return the calls that give a child Python's settings, by the names that a report gives them."""
    # A category goes as its name, so that no child imports a library for it.
    filters = [
        (action, message, _category_name(category), module, line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]
    return {
        "sys.setrecursionlimit": Call(sys.setrecursionlimit, sys.getrecursionlimit()),
        "warnings.filters": Call(_restore_filters, filters),
        "csv.field_size_limit": Call(csv.field_size_limit, csv.field_size_limit()),
        "socket.setdefaulttimeout": Call(socket.setdefaulttimeout, socket.getdefaulttimeout()),
    }


def capture_torch() -> dict[str, Call]:
    configs = settings_internals.changed_configs()
    return _capture(_SETTINGS) | {name: Call(_configure, name, entries) for name, entries in configs.items()}


def capture_modes(for_ranks: bool) -> dict[str, Call]:
    """Return the modes that torch keeps for the calling thread. A worker must not come to make tensors on a device."""
    return {name: mode for name, mode in _capture(_MODES).items() if for_ranks or name != "torch.set_default_device"}


def _capture(table: dict[str, _Setting]) -> dict[str, Call]:
    found = {}
    for name in table if "torch" in sys.modules else ():
        with contextlib.suppress(*_UNREADABLE):
            found[name] = Call(_restore, name, _read(table[name]))
    return found


def _read(setting: _Setting) -> Any:
    _discard_tf32_warning()
    return setting.read()


@functools.cache
def _discard_tf32_warning() -> None:
    """torch 2.9 warns, once in a process, when an older TF32 setting is read. The program has read none."""
    if _find("__version__").startswith("2.9."):
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")
            _find("get_float32_matmul_precision")()


def _restore(name: str, value: Any) -> None:
    importlib.import_module("torch")
    setting = _SETTINGS.get(name) or _MODES[name]
    with contextlib.suppress(*_UNREADABLE):
        if _read(setting) == value:  # a setter may warn, or import a large part of torch
            return
    setting.write(value)


def _configure(module: str, entries: dict[str, Any]) -> None:
    """Change a module like `torch._dynamo.config` once it is imported, which takes a second and may never happen."""

    def apply(name: str) -> None:
        for key, value in entries.items():
            setattr(sys.modules[name], key, value)

    when_imported([module], apply)


class _NamedCategory(type):
    """The class of a stand-in for a warning category that this process has not imported."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_category_name(base) == _category_name(cls) for base in subclass.__mro__)


def _category_name(category: type) -> tuple[str, str]:
    return category.__module__.replace("__mp_main__", "__main__"), category.__qualname__


def _category(module: str, qualname: str) -> type:
    found = vars(sys.modules[module]).get(qualname) if module in sys.modules else None
    names = {"__module__": module, "__qualname__": qualname}
    return found if isinstance(found, type) else _NamedCategory(qualname.rpartition(".")[2], (Warning,), names)


def _restore_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(  # type: ignore[attr-defined]
        (action, message, _category(*category), module, line) for action, message, category, module, line in filters
    )
