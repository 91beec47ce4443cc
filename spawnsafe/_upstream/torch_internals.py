"""Private names of torch."""

from __future__ import annotations

import copy
import ctypes
import functools
import importlib
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from spawnsafe._upstream import torch
from spawnsafe._upstream.python_internals import closure_cells

TORCH_LAUNCHER_NEEDS = ("_prctl_pr_set_pdeathsig", "ProcessContext", "ProcessRaisedException", "ProcessExitedException")
# Some releases write modules of this prefix to a temporary folder, and import them from there.
GENERATED_MODULES = "_remote_module_"
# From torch 2.16, a DataLoader's worker gets its dataset as the only item of a list with this name.
DATASET_HOLDER = "dataset_holder"
# The attributes in which a Module keeps what is typed as `module.name`.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
_SCRIPT_FIELDS = ("_c", "_concrete_type", "_initializing", *MODULE_REGISTRIES)


def torch_launcher() -> types.ModuleType:
    """Return the module `torch.multiprocessing.spawn`, which the function of that name hides."""
    return importlib.import_module("torch.multiprocessing.spawn")


def reduce_tensor_data(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return plain pickle's reduction without attributes. Unlike ForkingPickler's it keeps conj and quantization."""
    return tensor._reduce_ex_internal(4)


def gradient_hooks(tensor: Any) -> dict[str, Any]:
    """Return a leaf's tables of hooks, by the attributes that set them. Their handles refer to those very tables.

    One with a hook that is marked as unserializable is left out.
    """
    tables = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    return {
        name: table
        for name, table in tables.items()
        if table and not any(hasattr(hook, "__torch_unserializable__") for hook in table.values())
    }


def runs_step_hooks(optimizer: Any) -> bool:
    """Return whether torch has wrapped the class's `step`, as `Optimizer.__init__` does."""
    return hasattr(type(optimizer).step, "hooked")


def blank_optimizer(cls: type, runs_hooks: bool) -> Any:
    optimizer: Any = object.__new__(cls)
    if runs_hooks:
        optimizer._patch_step_function()
    return optimizer


def rebuild_unlisted(rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Rebuild a sparse tensor, and take it off the list that keeps it alive until the next `torch.load`."""
    tensor, utils = rebuild(*args), vars(torch._utils)
    get_list = utils.get("_get_sparse_tensors_to_validate")  # newer releases keep a list for each thread
    listed = get_list() if get_list else utils["_sparse_tensors_to_validate"]
    listed[:] = [other for other in listed if other is not tensor]
    return tensor


def is_tensor_subclass_rebuild(function: object) -> bool:
    return function is torch._tensor._rebuild_from_type_v2


def is_strided_rebuild(function: object) -> bool:
    return function in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)


def parameter_state(reduction: tuple[Any, ...]) -> Any:
    """Return the attributes in what `Parameter.__reduce_ex__` returned, if it had any."""
    return reduction[1][3] if len(reduction[1]) > 3 else None


def as_tensor_type(cls: type, data: Any, requires_grad: bool) -> Any:
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def typed_storage(storage: Any) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)


def storage_identity(storage: Any) -> int:
    return storage._cdata


def storage_memory(storage: Any) -> memoryview:
    """Return a view of a CPU storage's bytes, which keeps the storage alive. It needs no NumPy."""
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return memoryview(memory if storage.nbytes() else bytearray())


def new_shared_storage(size: int) -> Any:
    return torch.UntypedStorage._new_shared(size)


def wrap_new_shared_storage(allocate: Callable[[Callable[[], Any], int], Any]) -> None:
    """Have `allocate(stock, size)` make the CPU storages into which a worker's collate function stacks a batch."""
    stock = torch.UntypedStorage._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        make = functools.partial(stock, size, device=device)
        if torch.device(device).type != "cpu" or torch.utils.data.get_worker_info() is None:
            return make()
        # New shared memory is all zeros, and a collate function that pads may count on that. torch's own does not.
        caller = sys._getframe(1).f_back
        is_torchs = caller is not None and caller.f_code is torch.utils.data._utils.collate.collate_tensor_fn.__code__
        return allocate(make, size) if is_torchs else allocate(make, size).fill_(0)

    torch.UntypedStorage._new_shared = staticmethod(new_shared)


def storage_in_file(fd: int, size: int) -> Any:
    """Return a storage that torch takes for one of its own shared ones, and that has its own copy of the descriptor."""
    storage = torch.UntypedStorage._new_shared_fd_cpu(fd, size)
    os.set_inheritable(storage_descriptor(storage), False)
    return storage


def weak_storage(storage: Any) -> Callable[[], Any]:
    """Return a weak reference. In torch 2.9 a plain one can give a storage whose memory has been released."""
    plain, native = weakref.ref(storage), torch.multiprocessing.reductions.StorageWeakRef(storage)
    return lambda: None if native.expired() else plain()


def storage_descriptor(storage: Any) -> int:
    return storage._get_shared_fd()


def reduce_by_descriptor(storage: Any) -> tuple[Any, ...]:
    """Reduce a storage from `storage_in_file` as the sharing strategy "file_descriptor" does."""
    from multiprocessing import reduction

    fd, reductions = storage_descriptor(storage), torch.multiprocessing.reductions
    reductions.shared_cache[reductions.fd_id(fd)] = reductions.StorageWeakRef(storage)
    return reductions.rebuild_storage_fd, (type(storage), reduction.DupFd(fd), storage.nbytes())


def move_storage(storage: Any, destination: Any) -> None:
    """Point a storage, and so every tensor that views it, at another storage's memory."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(destination)
        return
    # Before torch 2.13. In each such release, a StorageImpl has its DataPtr of four words after its first 16 bytes.
    ours, theirs = ((ctypes.c_size_t * 4).from_address(each._cdata + 16) for each in (storage, destination))
    if (storage.data_ptr(), destination.data_ptr()) != (ours[0], theirs[0]):
        raise RuntimeError("spawnsafe can't share tensors with this build of torch; upgrade to torch 2.13 or later")
    ours[:], theirs[:] = [*theirs], [*ours]


def worker_error(batch: Any = None) -> Any:
    """Wrap the exception that is being handled, for a DataLoader to raise in place of a batch that is no error yet."""
    if type(batch) is torch._utils.ExceptionWrapper:
        return batch
    worker = torch.utils.data.get_worker_info()
    return torch._utils.ExceptionWrapper(where=f"in DataLoader worker process {worker.id}, while it sent a batch")


def load_script_module(archive: bytes) -> Any:
    """`torch.jit.load`, which would warn the user of a call that they never made, and is gone from torch 2.16."""
    loaded = torch._C.import_ir_module_from_buffer(torch._C.CompilationUnit(), archive, None, {}, False)
    return torch.jit._recursive.wrap_cpp_module(loaded)


def is_scripted_class(cls: type) -> bool:
    """Whether TorchScript has compiled a class, which it then finds by its module and name."""
    state = sys.modules.get("torch.jit._state")
    return state is not None and state._get_script_class(cls) is not None


def compiled_module(script: Any) -> Any:
    """Return the RecursiveScriptModule that a traced module wraps, or the module itself if it is one."""
    return vars(script).get("_actual_script_module", script)


def script_children(script: Any) -> dict[str, Any]:
    return script._modules._python_modules


def python_attributes(script: Any) -> dict[str, Any]:
    """Return the attributes and hooks of a RecursiveScriptModule that its archive does not hold."""
    found = {}
    for name, value in vars(script).items():
        if name.endswith("_hooks") and isinstance(value, dict):
            value = type(value)((key, hook) for key, hook in value.items() if type(hook) is not torch.ScriptFunction)
        is_unset = name in _fresh_module_fields() and not value
        if name not in _SCRIPT_FIELDS and type(value) is not torch.ScriptMethod and not is_unset:
            found[name] = value
    return found


@functools.cache
def _fresh_module_fields() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def archive_without_tensors(script: Any) -> bytes:
    """Save a scripted module with empty parameters and buffers, so that loading it puts none on a device."""

    def stripped(module: Any) -> Any:
        if module._has_method("__getstate__"):  # it may need the values
            return module
        duplicate = copy.copy(module)
        for name, child in torch._C.ModuleDict(module).items():
            duplicate.setattr(name, stripped(child))
        for name, tensor in (*torch._C.ParameterDict(module).items(), *torch._C.BufferDict(module).items()):
            if tensor is not None:
                duplicate.setattr(name, torch.empty(0, device="cpu"))
        return duplicate

    return stripped(script._c).save_to_buffer()


def adopt_script_child(parent: Any, name: str, inner: Any, child: Any) -> None:
    """Make `child` a scripted module's child. Its scripted part, `inner`, moves to the code that the parent calls."""
    _rebind(inner, compiled_module(script_children(parent)[name]))
    script_children(parent)[name] = child


def _rebind(script: Any, like: Any) -> None:
    if script is not like:
        for name, child in script_children(script).items():
            _rebind(compiled_module(child), compiled_module(script_children(like)[name]))
        for name in [name for name, value in vars(script).items() if type(value) is torch.ScriptMethod]:
            del vars(script)[name]
        vars(script).update({name: vars(like)[name] for name in _SCRIPT_FIELDS if name != "_modules"})
        script._modules._c = like._c


def define_script_function(method: Any, name: str, signature: str) -> Any:
    """Return a ScriptFunction with this `def` line, which does what a method that never uses `self` does."""
    graph = method.inlined_graph.copy()
    graph.eraseInput(0)
    body = torch._C._create_function_from_graph(f"__torch__.{name}_body", graph)
    arguments = ", ".join(argument.name for argument in method.schema.arguments[1:])
    unit = torch._C.CompilationUnit()
    unit.define(f"{signature}:\n  return spawnsafe_body({arguments})\n", {"spawnsafe_body": body}.get)
    function = unit.find_function(name)
    function.spawnsafe_parts = body, method  # TorchScript does not keep what a function calls alive
    return function


def script_method_owner(method: Any) -> Any:
    return torch.jit._recursive.wrap_cpp_module(method.owner)


def compiled_parts(function: types.FunctionType) -> tuple[Any, Any] | None:
    """Return the context that `torch.compile` or `torch.compiler.disable` wrapped a callable in, and the callable."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cell = closure_cells(function).get("self")
    original = vars(function).get("_torchdynamo_orig_callable")
    return None if cell is None or original is None else (cell.cell_contents, original)


def is_compile_context(cls: type) -> bool:
    return cls is getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizeContext", None)


def compile_options(context: Any) -> tuple[Any, bool, bool | None]:
    """Return the backend, `fullgraph` and `dynamic` of a `torch.compile` call."""
    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        backend, "_torchdynamo_orig_callable", None
    ):
        backend = inner
    fullgraph = getattr(context, "fullgraph", getattr(context.callback, "_one_graph", False))  # the second in torch 2.4
    return backend, fullgraph, getattr(context, "_dynamic", None)


def compile_context(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return importlib.import_module("torch._dynamo").optimize(backend=backend, nopython=fullgraph, dynamic=dynamic)


def custom_backend_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def drop_worker_info() -> None:
    """Let go of the dataset in a DataLoader worker that has finished."""
    if (worker := sys.modules.get("torch.utils.data._utils.worker")) is not None:
        vars(worker)["_worker_info"] = None


def was_seeded() -> bool:
    """Whether torch has been given a seed. One from the system has 53 bits or more, and asks CUDA for nothing."""
    return torch.initial_seed() < 1 << 32 or torch.cuda._lazy_seed_tracker.manual_seed_all_cb is not None


def set_default_group(group: Any) -> None:
    """Make an object what `torch.distributed` asks for the rank and the size."""
    torch.distributed.distributed_c10d._world.default_pg = group


def list_group(group: Any, backend: str, ranks: tuple[int, ...]) -> Any:
    """Enter a group in the tables from which torch tells its backend and its ranks. Return it, or an equal entry."""
    world = torch.distributed.distributed_c10d._world
    world.pg_map.setdefault(group, (backend, None))
    world.pg_group_ranks.setdefault(group, {member: index for index, member in enumerate(ranks)})
    return next(listed for listed in world.pg_map if listed == group)


def cpu_backends() -> list[Any]:
    """Return what does the CPU's collectives for each process group."""
    groups, cpu = torch.distributed.distributed_c10d._world.pg_map, torch.device("cpu")
    return [group._get_backend(cpu) for group in groups if cpu in group._device_types]


def is_data_pipe_wrapper(cls: type) -> bool:
    """Return whether this is what a DataLoader puts around a DataPipe, in order to pickle that by itself."""
    module = sys.modules.get("torch.utils.data.datapipes.datapipe")
    return issubclass(cls, getattr(module, "_DataPipeSerializationWrapper", ()))
