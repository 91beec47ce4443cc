"""Modules and functions that torch has rewritten (parametrized, scripted, traced or compiled), DDP and optimizers."""

from __future__ import annotations

import functools
import sys
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import definer, fields, pickles_itself
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, by_fields, labelled, then
from spawnsafe._pickling.destination import Destination
from spawnsafe._upstream import torch_internals


def _parametrized(module: Any, converter: Converter) -> Reduction:
    """Send a parametrized module with the state of its original class. Its own `__getstate__` only raises."""
    converter.note("parametrized", module)
    cls = type(module)
    getstate = getattr(cls.__mro__[1], "__getstate__", fields)
    return _rebuild.blank, (cls, (), {}), converter.ask(module, getstate)


def _script_module(module: Any, converter: Converter) -> Reduction:
    """Send a scripted module as an archive of its code, followed by its real tensors, children and Python attributes.

    That keeps the tensors shared, tied and known to an optimizer, and a child the same object wherever else it is.
    """
    converter.note("torchscript", module)
    if torch_internals.compiled_module(module) is not module:  # a traced module only wraps the scripted one
        return by_fields(module, fields(module))
    make, *args = converter.once((_script_module, id(module)), lambda: (_rebuild.script_module,))
    steps = []
    if not args:
        args = [torch_internals.archive_without_tensors(module)]
        tensors = dict(module.named_parameters(remove_duplicate=False))
        tensors.update(module.named_buffers(remove_duplicate=False))
        steps.append(Call(_rebuild.set_script_tensors, module, tensors))
    for name, child in torch_internals.script_children(module).items():
        inner = torch_internals.compiled_module(child)
        converter.once((_script_module, id(inner)), functools.partial(tuple, (getattr, module, name)))
        steps.append(Call(_rebuild.set_script_child, module, name, labelled(f".{name}", (inner, child))))
    attributes = torch_internals.python_attributes(module).items()
    optional = [
        Call(_rebuild.add_script_attribute, module, name, value, label=f".{name}") for name, value in attributes
    ]
    return then(make, tuple(args), _rebuild.ignore, steps + converter.add_optional(optional))


def _script_function(function: Any, converter: Converter) -> Reduction:
    converter.note("torchscript", function)
    if not any(argument.has_default_value() for argument in function.schema.arguments):
        return _rebuild.script_function, (function.save_to_buffer(),)
    # An archive does not keep a function's defaults.
    signature = function.code.partition(") -> ")[0] + ")"
    return _rebuild.script_function_with_defaults, (function.save_to_buffer(), function.name, signature)


def _script_method(method: Any, converter: Converter) -> Reduction:
    converter.note("torchscript", method)
    return getattr, (torch_internals.script_method_owner(method), method.name)


def _compile_context(context: Any, converter: Converter) -> Reduction:
    converter.note("compiled", context)
    return _rebuild.compile_context, torch_internals.compile_options(context)


def _data_pipe_wrapper(wrapper: Any, converter: Converter) -> Reduction:
    """Send a DataLoader's wrapper as a plain object. Its own pickle would unshare what the DataPipe shares."""
    if not converter.is_like_fork:
        return converter.ask(wrapper)
    return by_fields(wrapper, vars(wrapper))


def _optimizer(optimizer: Any, converter: Converter) -> Reduction:
    """Send all of an optimizer. Its `__getstate__` drops hooks, a scheduler's patch and a subclass's attributes."""
    if not converter.is_like_fork:
        return converter.ask(optimizer)
    arguments = type(optimizer), torch_internals.runs_step_hooks(optimizer)
    return then(torch_internals.blank_optimizer, arguments, _rebuild.set_fields, fields(optimizer))


def _distributed_model(model: Any, converter: Converter) -> Reduction:
    """Send a DDP wrapper in a result without its process group, which the parent lacks. It just calls its module."""
    if converter.destination is not Destination.PARENT:
        return converter.ask(model)
    state = {**vars(model), **dict.fromkeys(("process_group", "reducer", "logger"))}
    if type(model).forward is sys.modules["torch"].nn.parallel.DistributedDataParallel.forward:
        state["forward"] = model.module
    return by_fields(model, state)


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
    if torch_internals.is_data_pipe_wrapper(cls):
        return _data_pipe_wrapper
    if issubclass(cls, ddp := torch.nn.parallel.DistributedDataParallel) and not pickles_itself(cls, ddp):
        return _distributed_model
    is_optimizer = issubclass(cls, torch.optim.Optimizer) and not definer(cls, "__getattr__")  # or it is a wrapper
    if is_optimizer and not pickles_itself(cls, torch.optim.Optimizer, ("__reduce_ex__", "__reduce__", "__getstate__")):
        return _optimizer
    if getattr(vars(cls).get("__getstate__"), "__module__", None) == torch.nn.utils.parametrize.__name__:
        return _parametrized
    return _compile_context if torch_internals.is_compile_context(cls) else None
