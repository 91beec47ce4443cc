"""Takes the CPU tensors out of a message's pickle, and works out which bytes of their storages must travel."""

from __future__ import annotations

import bisect
import functools
import itertools
import sys
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling import load
from spawnsafe._pickling.converter import Converter, Reduction
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.reducers import find_code_conversion, tensors
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals, torch_internals

_LARGEST_ITEM = 16

# A tensor: its number in the message, its dtype, and its offset, shape and strides in its storage.
View = tuple[int, Any, int, tuple[int, ...], tuple[int, ...]]


class MessageTensors:
    """The storages that one message uses, each with its views. The pickle has only each view's number."""

    def __init__(self, with_attributes: bool = True) -> None:
        self.storages: dict[int, tuple[Any, list[View]]] = {}
        self.count = 0
        # Whether to send the attributes of plain tensors, which torch drops, and whether any has some.
        self._with_attributes, self.met_attributes = with_attributes, False

    def reduce(self, obj: Any) -> Reduction:
        torch, cls = sys.modules.get("torch"), type(obj)
        if torch is None:
            return NotImplemented
        if cls is not torch.Tensor and cls is not torch.nn.Parameter:
            if cls is torch.UntypedStorage and obj.device.type == "cpu":
                return torch.Tensor.untyped_storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(obj),)
            is_ours = issubclass(cls, torch.Tensor) and cls not in mp_internals.forking_reducers()
            return self._convert(obj) if is_ours else NotImplemented
        if not obj.is_cpu or obj.layout is not torch.strided or obj.is_nested or not obj.is_leaf:
            return NotImplemented  # torch's reducer refuses it, or takes it apart into storages
        if obj.__dict__:
            self.met_attributes = True
            return self._convert(obj) if self._with_attributes else NotImplemented
        if cls is not torch.Tensor or obj.requires_grad or obj.is_quantized or obj.is_conj() or obj.is_neg():
            return self._convert(obj)
        storage, number = obj.untyped_storage(), self.count
        views = self.storages.setdefault(torch_internals.storage_identity(storage), (storage, []))[1]
        views.append((number, obj.dtype, obj.storage_offset(), tuple(obj.shape), obj.stride()))
        self.count += 1
        return load.attached, (number,)

    def _convert(self, tensor: Any) -> Reduction:
        """Reduce a tensor that is more than a view of a storage, as a launch does."""
        conversion = tensors.for_class(type(tensor))
        reduction = conversion(tensor, self._converter) if conversion else NotImplemented
        if reduction is not NotImplemented and reduction[0] is _rebuild.tensor_subclass:
            cls, rebuild, args = reduction[1]
            if torch_internals.is_strided_rebuild(rebuild) and not tensor.requires_grad:
                # As a plain view it takes along only the part of its storage that it uses.
                return reduction[0], (cls, _rebuild.last, (rebuild(*args),)), *reduction[2:]
        return reduction

    @functools.cached_property
    def _converter(self) -> Converter:
        return Converter(Destination.MESSAGE, ReceiverImports.with_all_names(), find_code_conversion)


def used_parts(address: int, size: int, views: list[View]) -> tuple[int, list[tuple[int, int]], list[View]]:
    """Leave out most of a storage that is mostly unused: a sample is often one row of a whole dataset.

    Return the size of what is left, the address and length of each part, and the views as they lie in the joined parts.
    """
    spans = list(map(_span, views))
    starts: list[int] = []
    stops: list[int] = []
    for start, stop in sorted(spans):
        if stops and start <= stops[-1]:
            stops[-1] = max(stops[-1], stop)
        else:
            starts.append(start)
            stops.append(stop)
    lengths = [min(stop, size) - start for start, stop in zip(starts, stops, strict=True)]
    *new_starts, used = itertools.accumulate(lengths, initial=0)
    if 2 * used >= size:
        return size, [(address, size)], views
    moved = []
    for (number, dtype, offset, shape, strides), (start, stop) in zip(views, spans, strict=True):
        part = bisect.bisect_right(starts, start) - 1
        offset -= (starts[part] - new_starts[part]) // dtype.itemsize if stop else offset
        moved.append((number, dtype, offset, shape, strides))
    return used, [(address + start, length) for start, length in zip(starts, lengths, strict=True)], moved


def _span(view: View) -> tuple[int, int]:
    """Return the bytes from a view's first element to its last, widened so that any dtype can start at either end."""
    _, dtype, offset, shape, strides = view
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    start, stop = offset * dtype.itemsize, (last + 1) * dtype.itemsize
    return (start - start % _LARGEST_ITEM, stop + -stop % _LARGEST_ITEM) if all(shape) else (0, 0)
