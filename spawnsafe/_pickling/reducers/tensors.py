"""Tensors, storages and NumPy arrays. Their memory is only attached here; the transport shares it after the pass."""

from __future__ import annotations

import functools
import operator
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import is_storage, pickles_itself
from spawnsafe._pickling import mapped_memory
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, Unsendable, then
from spawnsafe._pickling.destination import Destination
from spawnsafe._platform import open_files
from spawnsafe._upstream import device_internals, mp_internals, torch_internals

# From this size an array travels beside the stream, so that ranks can map it and need not copy it.
_LARGE_ARRAY = 1 << 16


def _array(array: Any, converter: Converter) -> Reduction:
    """Send an array laid out as multiprocessing's pickle would leave it, and a large one beside the stream."""
    if not converter.destination.has_attachments:
        return NotImplemented
    is_large = array.nbytes >= _LARGE_ARRAY
    if pickle.DEFAULT_PROTOCOL < 5:  # there an array arrives writable, contiguous and in native byte order
        if not is_large or not array.dtype.isnative or array.dtype.hasobject:
            return NotImplemented
        array = array if array.flags.forc else array.copy("C")

    def place(buffer: pickle.PickleBuffer) -> Any:
        is_read_only = buffer.raw().readonly and pickle.DEFAULT_PROTOCOL >= 5
        if not is_large:
            return (bytes if is_read_only else bytearray)(buffer.raw())
        return Call(_read_only, _attach(buffer, converter)) if is_read_only else _attach(buffer, converter)

    function, args, *rest = array.__reduce_ex__(5)
    return function, tuple(place(arg) if type(arg) is pickle.PickleBuffer else arg for arg in args), *rest


def _read_only(buffer: Any) -> memoryview:
    return memoryview(buffer).toreadonly()


def _buffer_of(storage: Any) -> pickle.PickleBuffer:
    # Python can crash when it collects a memoryview together with a buffer of it.
    return pickle.PickleBuffer(torch_internals.storage_memory(storage).obj)


def _attach(buffer: pickle.PickleBuffer, converter: Converter) -> Call:
    # Under fork, arrays and tensors over the same memory see each other's writes.
    is_by_address = converter.start.has_parents_state and buffer.raw().nbytes
    key = ("memory", open_files.address_of(buffer.raw()), buffer.raw().nbytes) if is_by_address else id(buffer)
    function, args = converter.attach(key, buffer)
    return Call(function, *args)


def _storage(storage: Any, converter: Converter) -> Reduction:
    if storage.device.type == "meta":
        return NotImplemented
    if converter.destination is Destination.NESTED:
        # Only once: the child can be handed a descriptor, or a reference to GPU memory, only once.
        return converter.ask(storage, _share_now)
    if not converter.destination.has_attachments:
        return NotImplemented
    key = ("storage", torch_internals.storage_identity(storage))
    if key not in converter.attachments and storage.device.type != "cpu":
        _check_device_storage(storage, converter)
    elif key not in converter.attachments and (memory := _shared_by_others(storage, converter)):
        return storage_over, (memory,)
    elif key not in converter.attachments and _must_stay_in_place(storage, converter):
        return private_copy(storage, converter)
    return converter.attach(key, storage)


def _check_device_storage(storage: Any, converter: Converter) -> None:
    if converter.speculating:  # opening it would start the device in a child that may have no use for it
        raise Unsendable("live-only")
    if converter.destination is Destination.CHILD:
        try:
            converter.ask(storage, device_internals.try_sharing)
        except Exception as error:
            raise Unsendable("device-tensor") from error


def _shared_by_others(storage: Any, converter: Converter) -> Call | None:
    """Return what loads as a CPU storage's memory, if torch's reducer would part it from other processes, or fail."""
    if storage.resizable() or not converter.destination.is_child:  # torch has allocated a resizable one
        return None
    is_from_file = _is_from_file(storage, converter)
    if storage.is_shared() and not is_from_file:
        return None
    memory = mapped_memory.shared_buffer(storage.data_ptr(), storage.nbytes(), converter)
    if not is_from_file:
        return memory
    # Only Linux finds its map, and so can tell that it is private.
    if memory is None and storage.filename and converter.start.has_parents_state and not open_files.IS_COMPLETE:
        raise Unsendable("shared-memory")
    converter.note("mapped", storage)
    return memory or _attach(_buffer_of(storage), converter)


def _is_from_file(storage: Any, converter: Converter) -> bool:
    """`torch.from_file` keeps no descriptor. torch's reducer fails on that or, under the other strategy, copies."""
    torch = sys.modules["torch"]
    if not torch.UntypedStorage.is_shared(storage):
        return False
    if not converter.start.has_parents_state and torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        return False
    try:
        return torch_internals.storage_descriptor(storage) < 0
    except RuntimeError:  # it is shared by name
        return False


def _must_stay_in_place(storage: Any, converter: Converter) -> bool:
    """Return whether sharing a CPU storage could change the parent, where torch would have left it alone."""
    if not converter.destination.is_child or not storage.nbytes() or storage.is_shared():
        return False
    # torch fixes the size of a storage whose memory another library uses too. Moving it would part the two.
    return converter.speculating or (converter.in_optional_step and not storage.resizable())


def _share_now(storage: Any) -> Reduction:
    torch, reducers = sys.modules["torch"], mp_internals.forking_reducers()
    if storage.device.type == "cpu":
        return reducers[torch.UntypedStorage](storage)
    function, args = reducers[torch.Tensor](device_internals.whole_tensor(storage))
    return torch.Tensor.untyped_storage, (Call(function, *args),)


def private_copy(storage: Any, converter: Converter) -> Reduction:
    """Send a copy of a storage, which stays where it is."""

    def make() -> Call:
        return Call(_private_storage, _attach(_buffer_of(storage.cpu()), converter), str(storage.device))

    return _rebuild.last, (converter.once((private_copy, torch_internals.storage_identity(storage)), make),)


def _private_storage(buffer: Any, device: str) -> Any:
    """Return a storage on a copy-on-write buffer. A small one is copied, so that it can be resized."""
    import torch

    if not len(buffer):
        return torch.UntypedStorage(0, device=device)
    data = torch.frombuffer(buffer, dtype=torch.uint8)
    return (data.clone() if len(buffer) < 1 << 20 else data).to(device).untyped_storage()


def storage_over(memory: memoryview) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _without_history(tensor: Any, function: Any, args: tuple[Any, ...], converter: Converter) -> Reduction:
    """Return the reduction for a tensor. If its history stays behind, no gradient may end there without a word."""
    # torch.save detaches too, and always has.
    if not tensor.requires_grad or tensor.is_leaf or not converter.destination.is_child:
        return function, args
    converter.note("non-leaf", tensor)
    return _refusing_backward, (Call(function, *args),)


def _refusing_backward(tensor: Any) -> Any:
    import torch

    def refuse(gradient: Any) -> None:
        raise RuntimeError(
            "backward has reached a tensor that was computed in the parent process, whose autograd history can't be "
            "sent; compute it in this process, or send its detach()"
        )

    tensor.register_hook(torch.utils.hooks.unserializable_hook(refuse))
    return tensor


def _meta_view(dtype: Any, size: int, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    import torch

    whole = torch.empty(size // dtype.itemsize, dtype=dtype, device="meta")
    return whole.as_strided(*layout).detach().requires_grad_(requires_grad)


def _with_typed_storage(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap the untyped storage that torch sends for dtypes such as float8, as `torch.load` would."""
    return (torch_internals.typed_storage(args[0]), *args[1:]) if is_storage(args[0]) else args


def _tensor(tensor: Any, converter: Converter) -> Reduction:
    """Send a plain Tensor or Parameter with its attributes, which torch's launcher would drop."""
    torch = sys.modules["torch"]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    if type(tensor) is torch.nn.Parameter:
        torch.utils.hooks.warn_if_has_hooks(tensor)
        function, args = _rebuild.parameter, (type(tensor), tensor.data, tensor.requires_grad)
    elif tensor.device.type == "xla" and converter.destination is Destination.PARENT:
        # Reading one computes it, so the transport reads them all together.
        function, args = converter.attach(id(tensor), tensor)
        function, args = torch.Tensor.requires_grad_, (Call(function, *args), tensor.requires_grad)
    elif tensor.is_meta and tensor.storage_offset() and converter.destination.has_attachments:
        # Plain pickle forgets the offset, which torch's launcher keeps.
        layout = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        function, args = _meta_view, (tensor.dtype, tensor.untyped_storage().nbytes(), layout, tensor.requires_grad)
    else:
        function, args = torch_internals.reduce_tensor_data(tensor)
        args = _with_typed_storage(args)
        if tensor.layout is not torch.strided and converter.destination.has_attachments:
            function, args = torch_internals.rebuild_unlisted, (function, args)
    if (tensor.is_conj() or tensor.is_quantized) and converter.destination.is_child:
        converter.note("tensor-kind", tensor)
    function, args = _without_history(tensor, function, args, converter)
    if not vars(tensor):
        return function, args
    if converter.destination is not Destination.FILE:
        converter.note("tensor-attributes", tensor)
    steps = [Call(setattr, tensor, name, value, label=f".{name}") for name, value in vars(tensor).items()]
    return then(function, args, _rebuild.ignore, converter.add_optional(steps))


def _with_autograd(conversion: Conversion, tensor: Any, converter: Converter) -> Reduction:
    """Give a child with the parent's state a tensor's gradient hooks, and a rank its gradient. torch drops both."""
    start, is_child = converter.start, converter.destination.is_child
    if not (start.has_parents_state and is_child and tensor.requires_grad and tensor.is_leaf):
        return conversion(tensor, converter)
    attributes = torch_internals.gradient_hooks(tensor)
    if start.for_ranks and tensor.grad is not None:
        attributes["grad"] = Call(operator.methodcaller("clone"), tensor.grad.detach())  # each rank adds to its own
    if not attributes:
        return conversion(tensor, converter)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook")
        function, args, *rest = conversion(tensor, converter)
    state, _, _, set_state = [*rest, None, None, None, None][:4]
    steps = [Call(setattr, tensor, name, value, label=f".{name}") for name, value in attributes.items()]
    return then(function, args, _set_state, (set_state, state, steps))


def _set_state(tensor: Any, parts: tuple[Any, Any, object]) -> None:
    set_state, state, _ = parts
    if state is not None:
        set_state(tensor, state) if set_state else tensor.__setstate__(state)


def _parameter_subclass(parameter: Any, converter: Converter) -> Reduction:
    arguments = (type(parameter), parameter.data, parameter.requires_grad)
    state = torch_internals.parameter_state(converter.ask(parameter))
    own_setter = pickles_itself(type(parameter), sys.modules["torch"].Tensor, ("__setstate__",))
    return _rebuild.parameter, arguments, state, None, None, None if own_setter else _rebuild.set_fields


def _tensor_subclass(tensor: Any, converter: Converter) -> Reduction:
    """Send a subclass's attributes after the tensor. torch's way loses one that leads back to the tensor."""
    reduction = converter.ask(tensor)
    if not torch_internals.is_tensor_subclass_rebuild(reduction[0]):
        return *_without_history(tensor, reduction[0], reduction[1], converter), *reduction[2:]
    rebuild, cls, args, state = reduction[1]
    args = cls, rebuild, _with_typed_storage(args)
    function, args = _without_history(tensor, _rebuild.tensor_subclass, args, converter)
    return then(function, args, _rebuild.set_fields, state)


def _generator(generator: Any, converter: Converter) -> Reduction:
    """Note a generator. Its state is a temporary tensor, which our attachment keeps alive and torch's way does not."""
    if converter.destination.is_child:
        converter.note("generator-state", generator)
    return NotImplemented


def for_class(cls: type) -> Conversion | None:
    torch = sys.modules.get("torch")
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _array
    if torch is None:
        return None
    if cls is torch.UntypedStorage:
        return _storage
    if cls is torch.Generator:
        return _generator
    if cls in (torch.Tensor, torch.nn.Parameter):
        return functools.partial(_with_autograd, _tensor)
    if issubclass(cls, torch.nn.Parameter):
        is_plain = not pickles_itself(cls, torch.nn.Parameter, ("__reduce_ex__",))
        return functools.partial(_with_autograd, _parameter_subclass) if is_plain else None
    if issubclass(cls, torch.Tensor) and not pickles_itself(cls, torch.Tensor, ("__reduce_ex__", "__setstate__")):
        return functools.partial(_with_autograd, _tensor_subclass)
    return None
