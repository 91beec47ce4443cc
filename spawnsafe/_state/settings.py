"""The fixed lists: Python's settings and torch's. Reading them starts no device."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Captured(NamedTuple):
    restore: Callable[[Any], object]
    value: Any


class _Setting(NamedTuple):
    """One of torch's settings. The names are dotted paths below `torch`; without a setter, it is an attribute."""

    getter: str
    setter: str | None
    default: Any


def _flag(name: str, default: Any) -> dict[str, _Setting]:
    return {f"torch.backends.{name}": _Setting(f"backends.{name}", None, default)}


def _attention(kernel: str) -> dict[str, _Setting]:
    setter = f"backends.cuda.enable_{kernel}_sdp"
    return {f"torch.{setter}": _Setting(f"backends.cuda.{kernel}_sdp_enabled", setter, True)}


_DETERMINISM = "torch.use_deterministic_algorithms"
_ANOMALY = "torch.autograd.set_detect_anomaly"
# The default of a setting that is compared with the child's but varies between releases and platforms.
_VARIES = object()
_TORCH = {
    "torch.set_default_dtype": _Setting("get_default_dtype", "set_default_dtype", "torch.float32"),
    _DETERMINISM: _Setting("get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
    "torch.utils.deterministic.fill_uninitialized_memory": _Setting(
        "utils.deterministic.fill_uninitialized_memory", None, True
    ),
    "torch.set_float32_matmul_precision": _Setting(
        "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"
    ),
    **_flag("cudnn.allow_tf32", True),
    **_flag("cudnn.enabled", True),
    **_flag("cudnn.benchmark", False),
    **_flag("cudnn.deterministic", False),
    **_flag("mkldnn.enabled", True),
    **_flag("mkldnn.deterministic", False),
    **_flag("cuda.matmul.allow_fp16_reduced_precision_reduction", True),
    **_flag("cuda.matmul.allow_bf16_reduced_precision_reduction", True),
    **_flag("cuda.matmul.allow_fp16_accumulation", False),
    **_attention("flash"),
    **_attention("mem_efficient"),
    **_attention("math"),
    # From torch 2.9, TF32 can also be set for each backend and operation. The general ones come first.
    **_flag("fp32_precision", "none"),
    **{
        name: setting
        for owner in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
        for name, setting in _flag(f"{owner}.fp32_precision", _VARIES).items()
    },
    "torch.multiprocessing.set_sharing_strategy": _Setting(
        "multiprocessing.get_sharing_strategy", "multiprocessing.set_sharing_strategy", _VARIES
    ),
}


def capture_python() -> dict[str, Captured]:
    """Return Python's settings, by the names that a report gives them."""
    return {
        "sys.setrecursionlimit": Captured(sys.setrecursionlimit, sys.getrecursionlimit()),
        "warnings.filters": Captured(_restore_filters, _capture_filters()),
    }


def capture_torch() -> dict[str, Captured]:
    if (torch := sys.modules.get("torch")) is None:
        return {}
    found = {name: Captured(functools.partial(_set, name), value) for name, value in _values()}
    found[_ANOMALY] = Captured(_set_anomaly, (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()))
    return found


def capture_modes(for_ranks: bool) -> dict[str, Captured]:
    """Return the modes that torch keeps for the calling thread. A worker must not come to make tensors on a device."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    autocast = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return {
        "torch.set_grad_enabled": Captured(_set_grad_mode, torch.is_grad_enabled()),
        "torch.autocast": Captured(_enable_autocast, autocast),
        **({"torch.set_default_device": Captured(_set_default_device, _default_device(torch))} if for_ranks else {}),
    }


def _enable_autocast(devices: list[str]) -> None:
    for device in devices:
        importlib.import_module("torch").set_autocast_enabled(device, True)


def _default_device(torch: Any) -> str | None:
    # `torch.get_default_device` would start the device.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


def _set_default_device(device: str | None) -> None:
    if device != _default_device(torch := importlib.import_module("torch")):
        torch.set_default_device(device)


def _set_grad_mode(enabled: bool) -> None:
    importlib.import_module("torch").set_grad_enabled(enabled)


def _values() -> Iterator[tuple[str, Any]]:
    for name, setting in _TORCH.items() if "torch" in sys.modules else ():
        # This release may lack the setting, and the older TF32 getters raise once the newer setters have been used.
        with contextlib.suppress(AttributeError, RuntimeError, AssertionError):
            yield name, _get(setting)


def _find(path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module("torch"))


@functools.cache
def _discard_tf32_warning() -> None:
    """torch 2.9 warns, once in a process, when an older TF32 setting is read. The program has read none."""
    if (torch := importlib.import_module("torch")).__version__.startswith("2.9."):
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")
            torch.get_float32_matmul_precision()


def _get(setting: _Setting) -> Any:
    _discard_tf32_warning()
    return _find(setting.getter)() if setting.setter else _find(setting.getter)


def _set(name: str, value: Any) -> None:
    setting = _TORCH[name]
    with contextlib.suppress(RuntimeError):
        if _get(setting) == value:  # a setter may warn, or import a large part of torch
            return
    if setting.setter:
        _find(setting.setter)(value)
    else:
        owner, _, attribute = setting.getter.rpartition(".")
        setattr(_find(owner), attribute, value)
    if name == _DETERMINISM and hasattr(config := sys.modules.get("torch._inductor.config"), "deterministic"):
        config.deterministic = bool(value)  # type: ignore[union-attr]


def _set_anomaly(mode: tuple[bool, bool]) -> None:
    importlib.import_module("torch").set_anomaly_enabled(*mode)


def _capture_filters() -> list[tuple[Any, ...]]:
    """Return the warning filters. A category goes as its name, so that no child imports a library for it."""
    return [
        (action, message, _category_name(category), module, line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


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
