"""Tensors and their storages. A storage is only noted here; the transport shares it after the pass."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import PROTOCOL, Call, Conversion, Converter, Destination, Reduction, then
from spawnsafe._pickling.inspection import definer, fields, is_storage, pickles_itself
from spawnsafe._upstream import torch_internals


def _storage(storage: Any, converter: Converter) -> Reduction:
    if not converter.destination.has_attachments or storage.device.type == "meta":
        return NotImplemented
    return converter.attach(("storage", torch_internals.storage_identity(storage)), storage)


def _note_lost_history(tensor: Any, converter: Converter) -> None:
    # torch.save detaches too, and always has, so only a launch has something to say.
    if tensor.requires_grad and not tensor.is_leaf and converter.destination.is_child:
        converter.note("non-leaf", tensor)


def _with_typed_storage(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For dtypes such as float8, torch sends an untyped storage and counts on `torch.load` to wrap it."""
    return (torch_internals.typed_storage(args[0]), *args[1:]) if is_storage(args[0]) else args


def _tensor(tensor: Any, converter: Converter) -> Reduction:
    """A plain Tensor or Parameter, whose attributes torch's launcher would drop."""
    torch = sys.modules["torch"]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    _note_lost_history(tensor, converter)
    if type(tensor) is torch.nn.Parameter:
        torch.utils.hooks.warn_if_has_hooks(tensor)
        function, args = _rebuild.parameter, (type(tensor), tensor.data, tensor.requires_grad)
    elif tensor.is_meta and tensor.storage_offset() and converter.destination.has_attachments:
        # Plain pickle forgets the offset, which torch's launcher keeps.
        layout = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        function, args = (
            _rebuild.meta_view,
            (tensor.dtype, tensor.untyped_storage().nbytes(), layout, tensor.requires_grad),
        )
    else:
        function, args = torch_internals.reduce_tensor_data(tensor)
        args = _with_typed_storage(args)
    if (tensor.is_conj() or tensor.is_quantized) and converter.destination.is_child:
        converter.note("tensor-kind", tensor)
    if not vars(tensor):
        return function, args
    if converter.destination is not Destination.FILE:
        converter.note("tensor-attributes", tensor)
    steps = [Call(setattr, tensor, name, value, label=f".{name}") for name, value in vars(tensor).items()]
    return then(function, args, _rebuild.ignore, converter.best_effort(steps))


def _parameter_subclass(parameter: Any, converter: Converter) -> Reduction:
    arguments = (type(parameter), parameter.data, parameter.requires_grad)
    state = parameter.__getstate__() if definer(type(parameter), "__getstate__") else fields(parameter)
    own_setter = pickles_itself(type(parameter), sys.modules["torch"].Tensor, ("__setstate__",))
    return _rebuild.parameter, arguments, state, None, None, None if own_setter else _rebuild.set_fields


def _tensor_subclass(tensor: Any, converter: Converter) -> Reduction:
    """torch passes the attributes to the constructor, where one that leads back to the tensor is lost."""
    _note_lost_history(tensor, converter)
    reduction = tensor.__reduce_ex__(PROTOCOL)
    if not torch_internals.is_tensor_subclass_rebuild(reduction[0]):
        return reduction
    rebuild, cls, args, state = reduction[1]
    return then(_rebuild.tensor_subclass, (cls, rebuild, _with_typed_storage(args)), _rebuild.set_fields, state)


def _generator(generator: Any, converter: Converter) -> Reduction:
    """Its state is a temporary tensor, which torch's launcher frees before the child can open it."""
    if converter.destination.is_child:
        converter.note("generator-state", generator)
    return NotImplemented


def by_shape(cls: type) -> Conversion | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if cls is torch.UntypedStorage:
        return _storage
    if cls is torch.Generator:
        return _generator
    if cls in (torch.Tensor, torch.nn.Parameter):
        return _tensor
    if issubclass(cls, torch.nn.Parameter):
        return None if pickles_itself(cls, torch.nn.Parameter, ("__reduce_ex__",)) else _parameter_subclass
    if issubclass(cls, torch.Tensor) and not pickles_itself(cls, torch.Tensor, ("__reduce_ex__", "__setstate__")):
        return _tensor_subclass
    return None
