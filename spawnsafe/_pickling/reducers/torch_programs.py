"""Modules and functions that torch has rewritten: parametrized, scripted, traced or compiled."""

from __future__ import annotations

import sys
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, then
from spawnsafe._pickling.inspection import fields
from spawnsafe._upstream import torch_internals


def _parametrized(module: Any, converter: Converter) -> Reduction:
    """Parametrizing gives a module a class of its own, whose `__getstate__` only raises."""
    converter.note("parametrized", module)
    cls = type(module)
    getstate = getattr(cls.__mro__[1], "__getstate__", fields)
    return _rebuild.blank, (cls, (), {}), converter.ask(module, getstate)


def _script_module(module: Any, converter: Converter) -> Reduction:
    converter.note("torchscript", module)
    # The archive has copies. The real tensors follow, so they stay shared, tied, and known to an optimizer.
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    return then(_rebuild.script_module, (module.save_to_buffer(),), _rebuild.set_script_tensors, tensors)


def _script_function(function: Any, converter: Converter) -> Reduction:
    converter.note("torchscript", function)
    return _rebuild.script_function, (function.save_to_buffer(),)


def _script_method(method: Any, converter: Converter) -> Reduction:
    converter.note("torchscript", method)
    return getattr, (torch_internals.script_method_owner(method), method.name)


def _compile_context(context: Any, converter: Converter) -> Reduction:
    converter.note("compiled", context)
    return _rebuild.compile_context, torch_internals.compile_options(context)


def for_class(cls: type) -> Conversion | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    # torch is removing TorchScript name by name, and every other type passes through here too.
    if issubclass(cls, getattr(torch.jit, "ScriptModule", ())):
        return _script_module
    if cls is getattr(torch, "ScriptFunction", None):
        return _script_function
    if cls is getattr(torch, "ScriptMethod", None):
        return _script_method
    if getattr(vars(cls).get("__getstate__"), "__module__", None) == torch.nn.utils.parametrize.__name__:
        return _parametrized
    return _compile_context if torch_internals.is_compile_context(cls) else None
