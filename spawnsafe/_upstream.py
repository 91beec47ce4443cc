"""Every private name of torch, torch_xla, cloudpickle and the standard library that spawnsafe leans on.

tests/test_upstream.py exercises each one, so that a new release breaks a test and not a user.
Imports are local: this module is loaded by processes that never need torch.
"""

from __future__ import annotations

import contextlib
import copyreg
import gc
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# --- The standard library ---

PythonUnpickler: Any = pickle._Unpickler
NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]
# Bits of `type.__flags__`. A class statement makes a heap type that is not immutable.
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9
NOT_INSTANTIABLE_TYPE = 1 << 7


def thread_target(thread: Any) -> Any:
    return getattr(thread, "_target", None)


def main_thread_frame() -> types.FrameType | None:
    import threading

    return sys._current_frames().get(threading.main_thread().ident or 0)


def ctypes_data_type() -> type:
    """The base of all ctypes data."""
    import ctypes

    return ctypes.c_int.__mro__[2]


def weak_method_callback(reference: Any) -> Any:
    """The callback that a WeakMethod was given, which it keeps inside one of its own."""
    return _closure(reference.__callback__)["callback"].cell_contents


def _closure(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def lru_cache_type() -> type:
    import functools

    return functools._lru_cache_wrapper


def viewed_mapping(view: object) -> Any:
    """The mapping behind a dict view or a mapping proxy, which only the garbage collector is told."""
    return gc.get_referents(view)[0]


def queued_items(simple_queue: Any) -> list[Any]:
    items = [item for item in gc.get_referents(simple_queue) if item is not type(simple_queue)]
    if sys.version_info < (3, 13):  # one list, with the items already taken left as None
        items = items[-1]
    return items[len(items) - simple_queue.qsize() :]


def local_arguments(local: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What a subclass of `threading.local` was constructed with, and calls `__init__` with in each thread."""
    held = gc.get_referents(local)
    args = next((item for item in held if type(item) is tuple), ())
    after = held[next((i for i, item in enumerate(held) if item is args), len(held)) + 1 :]
    keywords = after[0] if after and type(after[0]) is dict else {}
    return args, keywords if keywords is not vars(local) and all(type(k) is str for k in keywords) else {}


def newline_argument(text_file: Any) -> str | None:
    """The `newline` that a text file was opened with."""
    import io

    held = gc.get_referents(text_file)
    texts = [item for item in held if type(item) is str]  # the encoding, this one if given, ..., errors
    universal = any(type(item) is io.IncrementalNewlineDecoder for item in held)
    return texts[1] if texts[1] in (("",) if universal else ("", "\n", "\r", "\r\n")) else None


def temporary_file_closer_type() -> type:
    """The part of a NamedTemporaryFile that removes the file, if its `delete` is true."""
    import tempfile

    return tempfile._TemporaryFileCloser  # type: ignore[attr-defined]


def owns_rlock(lock: Any) -> bool:
    return lock._is_owned()


def forget_exit_handlers() -> None:
    import atexit

    atexit._clear()


def run_exit_handlers() -> None:
    """What a spawned interpreter does on its way out, in the same order, short of freeing its modules."""
    import atexit
    import threading
    from multiprocessing import util

    util._exit_function()  # type: ignore[attr-defined]
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def disown_finalizers() -> None:
    """Leave inherited `weakref.finalize` callbacks, such as a TemporaryDirectory's, to their own process."""
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False


# --- multiprocessing ---


def forking_reducers() -> dict[type, Callable[[Any], Any]]:
    """The reducers that multiprocessing and torch have registered on ForkingPickler."""
    from multiprocessing.reduction import ForkingPickler

    return ForkingPickler._extra_reducers  # type: ignore[attr-defined]


@contextlib.contextmanager
def spawning(popen: Any) -> Iterator[None]:
    """Queues, locks and proxies pickle only while this thread claims to be starting a process."""
    from multiprocessing import context

    before = context.get_spawning_popen()
    context.set_spawning_popen(popen)
    try:
        yield
    finally:
        context.set_spawning_popen(before)


def is_spawning() -> bool:
    from multiprocessing import context

    return context.get_spawning_popen() is not None


def start_methods() -> dict[str, Any]:
    """The table in which `multiprocessing.get_context` looks a start method up."""
    from multiprocessing import context

    return context._concrete_contexts  # type: ignore[attr-defined]


# The static method through which a Process class starts its child, given the object to pickle.
POPEN_HOOK = "_Popen"


class Envelope:
    """Takes a Process's place in `Popen(process)`, which reads its name and pickles it."""

    def __init__(self, name: str, reduction: Callable[[], Any]) -> None:
        self.name = self._name = name
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction()


def process_settings(process: Any) -> dict[str, Any]:
    """What a process hands down to its children, among it "semprefix" and "tempdir"."""
    return process._config


def original_directory() -> str:
    """The working directory when multiprocessing was imported, against which it resolves the script's path."""
    from multiprocessing import process

    return process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]


def is_bootstrapping() -> bool:
    """Whether this is a spawned child that is still importing the script or loading its Process."""
    import multiprocessing

    return getattr(multiprocessing.current_process(), "_inheriting", False)


def refuse_start_during_import() -> None:
    from multiprocessing import spawn

    spawn._check_not_importing_main()  # type: ignore[attr-defined]


def is_start_during_import(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "bootstrapping phase" in str(error)


# The keys of `get_preparation_data` that make a child import the main script.
MAIN_FROM_NAME, MAIN_FROM_PATH = "init_main_from_name", "init_main_from_path"


def run_spawned_child(pipe: int, parent_sentinel: int, tracker: int) -> int:
    """What a spawned interpreter does once it is up: read a Process from the pipe and run it."""
    from multiprocessing import resource_tracker, spawn

    resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
    return spawn._main(pipe, parent_sentinel)


def tracker_descriptor() -> int | None:
    from multiprocessing import resource_tracker

    return resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]


def interpreter_flags() -> list[str]:
    import subprocess

    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]


def is_multiprocessing_thread(thread: Any) -> bool:
    """Queue feeders and the resource sharer, both of which multiprocessing resets after a fork."""
    return getattr(thread_target(thread), "__qualname__", None) in ("Queue._feed", "_ResourceSharer._serve")


def popen_descriptors(popen: Any) -> list[int]:
    """The pipe ends that stay open after a child has ended, until its Process is closed."""
    held = getattr(popen.finalizer, "_args", None) or ()
    return [number for number in held if isinstance(number, int)]


def resource_sharer_descriptors() -> list[int]:
    from multiprocessing import resource_sharer

    listener = resource_sharer._resource_sharer._listener  # type: ignore[attr-defined]
    return [listener._listener._socket.fileno()] if listener else []


_script_globals: weakref.WeakKeyDictionary[types.ModuleType, dict[str, Any]] = weakref.WeakKeyDictionary()


def script_globals() -> dict[str, Any]:
    """The globals on which the main script's functions run.

    A spawned child runs the script in a temporary module and makes `__main__` a copy of it, so the real
    dictionary has to be found. It is the other one that holds the same `__file__` object.
    """
    main = sys.modules["__main__"]
    copy = vars(main)
    if copy.get("__name__") != "__mp_main__":
        return copy
    if main not in _script_globals:
        holders = (h for h in gc.get_referrers(copy["__file__"]) if type(h) is dict and h is not copy)
        _script_globals[main] = next((h for h in holders if h.get("__name__") == "__mp_main__"), copy)
    return _script_globals[main]


# --- cloudpickle ---


def take_class_apart(cls: type) -> tuple[Callable[..., type], list[Any], dict[str, Any], list[type]]:
    """Return what makes an empty class, its arguments, the attributes, and an ABC's virtual subclasses.

    The fourth argument is a dictionary: the members of an enum, or else the body of the class statement.
    """
    from cloudpickle import cloudpickle

    make, arguments, (attributes, _), *_ = cloudpickle._dynamic_class_reduce(cls)
    # No tracking id: with one, cloudpickle would hand back a live class for us to overwrite.
    return make, [*arguments[:-2], None, None], attributes, attributes.pop("_abc_impl", [])


def cloudpickle_reducer(cls: type) -> Callable[[Any], Any]:
    from cloudpickle import cloudpickle

    return cloudpickle.Pickler._dispatch_table[cls]


def dataclass_marker_types() -> tuple[type, type]:
    import dataclasses

    return dataclasses._FIELD_BASE, type(dataclasses.MISSING)  # type: ignore[attr-defined]


def global_names(code: types.CodeType) -> Mapping[str, None]:
    """The global names that the code, or code nested in it, reads or writes."""
    from cloudpickle import cloudpickle

    return cloudpickle._extract_code_globals(code)


# --- torch ---


def torch_launcher() -> types.ModuleType:
    """The module `torch.multiprocessing.spawn`, which the function of that name hides."""
    import importlib

    return importlib.import_module("torch.multiprocessing.spawn")


TORCH_LAUNCHER_NEEDS = ("_prctl_pr_set_pdeathsig", "ProcessContext", "ProcessRaisedException", "ProcessExitedException")


# Some releases write modules of this prefix to a temporary folder, and import them from there.
GENERATED_MODULES = "_remote_module_"


def cancel_parent_death_signal() -> None:
    """torch asks for SIGINT when the starting *thread* ends, and takes that interrupt for success."""
    torch_launcher()._prctl_pr_set_pdeathsig(0)


def reduce_tensor_data(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Plain pickle's reduction without attributes. Unlike ForkingPickler's it keeps conj and quantization."""
    return tensor._reduce_ex_internal(4)


def is_tensor_subclass_rebuild(function: object) -> bool:
    import torch

    return function is torch._tensor._rebuild_from_type_v2


def as_tensor_type(cls: type, data: Any, requires_grad: bool) -> Any:
    import torch

    return torch.Tensor._make_subclass(cls, data, requires_grad)


def typed_storage(storage: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)


def storage_identity(storage: Any) -> int:
    return storage._cdata


def new_shared_storage(size: int) -> Any:
    import torch

    return torch.UntypedStorage._new_shared(size)


def can_move_storage() -> bool:
    import torch

    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def move_storage(storage: Any, destination: Any) -> None:
    """Point a storage, and so every tensor that views it, at another storage's memory."""
    storage._swap_data_ptr_(destination)


# The attributes in which a Module keeps what is typed as `module.name`.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


def load_script_module(archive: bytes) -> Any:
    """`torch.jit.load`, which would warn the user of a call that they never made, and is gone from torch 2.16."""
    import torch

    loaded = torch._C.import_ir_module_from_buffer(torch._C.CompilationUnit(), archive, None, {}, False)  # type: ignore[arg-type, call-arg]
    return torch.jit._recursive.wrap_cpp_module(loaded)


def script_method_owner(method: Any) -> Any:
    import torch

    return torch.jit._recursive.wrap_cpp_module(method.owner)


def compiled_parts(function: types.FunctionType) -> tuple[Any, Any] | None:
    """The context that `torch.compile` or `torch.compiler.disable` wrapped a callable in, and the callable."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cell = _closure(function).get("self")
    original = vars(function).get("_torchdynamo_orig_callable")
    return None if cell is None or original is None else (cell.cell_contents, original)


def is_compile_context(cls: type) -> bool:
    module = sys.modules.get("torch._dynamo.eval_frame")
    return module is not None and cls is module.OptimizeContext


def compile_options(context: Any) -> tuple[Any, bool, bool | None]:
    """The backend, `fullgraph` and `dynamic` of a `torch.compile` call."""
    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        backend, "_torchdynamo_orig_callable", None
    ):
        backend = inner
    fullgraph = getattr(context, "fullgraph", getattr(context.callback, "_one_graph", False))  # the second in torch 2.4
    return backend, fullgraph, getattr(context, "_dynamic", None)


def compile_context(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    import torch._dynamo

    return torch._dynamo.optimize(backend=backend, nopython=fullgraph, dynamic=dynamic)


def leave_inference_mode() -> object:
    """Switch inference mode off for as long as the result is kept."""
    import torch

    guard = torch._C._InferenceMode(False)
    guard.__enter__()
    return guard


def custom_backend_name() -> str:
    import torch

    return torch._C._get_privateuse1_backend_name()


# --- torch_xla ---

# `xmp.spawn` looks `spawn(fn, nprocs, start_method, args)` up in this module at each call.
XLA_LAUNCHER = "torch_xla._internal.pjrt"


def xla_launcher() -> types.ModuleType | None:
    """That module, if it is loaded and starts its processes in the way that we know."""
    module = sys.modules.get(XLA_LAUNCHER)
    uses = getattr(getattr(getattr(module, "run_multiprocess", None), "__code__", None), "co_names", ())
    needs = {"ProcessPoolExecutor", "get_context", "initialize_multiprocess", "_xla_runtime_is_initialized"}
    return module if needs.issubset(uses) else None


def wrap_xla_runtime_start(around: Callable[[Callable[[], None]], None]) -> None:
    """In a worker: have `around(start)` start the runtime. The task names that function, so it finds ours."""
    import importlib

    module: Any = importlib.import_module(XLA_LAUNCHER)
    start = module.initialize_multiprocess
    module.initialize_multiprocess = lambda *args: around(lambda: start(*args))


def pool_size(worker: Any) -> int:
    """How many workers the ProcessPoolExecutor of this one has, going by the length of its queue of calls."""
    from concurrent.futures import process

    return worker._args[0]._maxsize - process.EXTRA_QUEUED_CALLS


def map_xla_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert the XLA tensors in nested lists, tuples and dictionaries. A value that has none is left as it is."""
    import torch
    from torch.utils import _pytree

    def on_device(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.device.type == "xla"

    with contextlib.suppress(RecursionError):  # a cycle
        if _pytree.tree_any(on_device, value):
            return _pytree.tree_map(lambda leaf: convert(leaf) if on_device(leaf) else leaf, value)
    return value


def xla_runtime_started() -> bool:
    xla = sys.modules.get("torch_xla")
    return xla is not None and xla._XLAC._xla_runtime_is_initialized()
