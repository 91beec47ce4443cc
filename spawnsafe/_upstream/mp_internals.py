"""Private names of multiprocessing."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import subprocess
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import context, current_process, reduction, resource_sharer, resource_tracker, spawn, util
from typing import Any

from spawnsafe._upstream.python_internals import gc_unfrozen, thread_target

# The static method through which a Process class starts its child, given the object to pickle.
POPEN_HOOK = "_Popen"
# The static method of Pool that sends each task. Its first parameters are the tasks, `put` and the queue of results.
TASK_LOOP = "_handle_tasks"
# The keys of `get_preparation_data` that make a child import the main script.
MAIN_FROM_NAME, MAIN_FROM_PATH = "init_main_from_name", "init_main_from_path"
_script_globals: weakref.WeakKeyDictionary[types.ModuleType, dict[str, Any]] = weakref.WeakKeyDictionary()
_sharer = resource_sharer._resource_sharer  # type: ignore[attr-defined]
_tracker: Any = resource_tracker._resource_tracker


def forking_reducers() -> dict[type, Callable[[Any], Any]]:
    """The reducers that multiprocessing and torch have registered on ForkingPickler."""
    return reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]


@contextlib.contextmanager
def spawning(popen: Any) -> Iterator[None]:
    """Queues, locks and proxies pickle only while this thread claims to be starting a process."""
    before = context.get_spawning_popen()
    context.set_spawning_popen(popen)
    try:
        yield
    finally:
        context.set_spawning_popen(before)


def is_spawning() -> bool:
    return context.get_spawning_popen() is not None


def start_methods() -> dict[str, Any]:
    """The table in which `multiprocessing.get_context` looks a start method up."""
    return context._concrete_contexts  # type: ignore[attr-defined]


def pickling_process_types() -> dict[str, type]:
    """Return the Process class of each start method that pickles it."""
    return {name: start_methods()[name].Process for name in ("spawn", "forkserver") if name in start_methods()}


def stock_popen(method: str) -> Callable[[Any], Any]:
    """Return the function that starts a child for a start method. If it is patched, it passes a stub on to stock's."""
    return getattr(start_methods()[method].Process, POPEN_HOOK)


class ProcessStub:
    """Takes a Process's place in `Popen(process)`, which reads its name and pickles it."""

    def __init__(self, name: str, reduction: Callable[[], Any]) -> None:
        self.name = self._name = name
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction()


def process_settings(process: Any) -> dict[str, Any]:
    """What a process hands down to its children, among it "semprefix" and "tempdir"."""
    return process._config


def process_call(process: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the target of a Process that has not started, and its positional arguments."""
    return vars(process).get("_target"), vars(process).get("_args", ())


def replace_arguments(process: Any, by_position: dict[int, Any]) -> None:
    process._args = tuple(by_position.get(position, value) for position, value in enumerate(process._args))


def process_identity(process: Any) -> dict[str, Any]:
    """Return the attributes in which two Process objects differ although they were made by the same call."""
    return {"_name": process._name, "_identity": process._identity}


def executor_queue(process: Any) -> Any:
    """Return the queue of tasks if this Process is a ProcessPoolExecutor's worker, and otherwise None."""
    target, args = process_call(process)
    return args[0] if getattr(target, "__module__", None) == "concurrent.futures.process" and args else None


def start_all_executor_workers() -> None:
    """Have the executor for which this thread is starting a worker start the others at once, as it would for fork."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("concurrent.futures.process", "_spawn_process"):
            executor = frame.f_locals["self"]
            # Fork can't replace workers, and an executor that does relies on starting them later.
            executor._safe_to_dynamically_spawn_children = bool(getattr(executor, "_max_tasks_per_child", None))


def executor_queue_type() -> type:
    from concurrent.futures import process

    return process._SafeQueue


def queue_ends(queue: Any) -> tuple[Any, Any]:
    return queue._reader, queue._writer


def queue_writer(queue: Any) -> Any:
    return queue._writer


def original_directory() -> str:
    """The working directory when multiprocessing was imported, against which it resolves the script's path."""
    return multiprocessing.process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]


def is_bootstrapping() -> bool:
    """Whether this is a spawned child that is still importing the script or loading its Process."""
    return getattr(current_process(), "_inheriting", False)


def refuse_start_during_import() -> None:
    spawn._check_not_importing_main()  # type: ignore[attr-defined]


def is_start_during_import(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "bootstrapping phase" in str(error)


@contextlib.contextmanager
def bootstrapping() -> Iterator[None]:
    """Mark this process as a child that is importing the script or loading its Process, and so may start none."""
    vars(current_process())["_inheriting"] = True
    try:
        yield
    finally:
        del vars(current_process())["_inheriting"]


def run_as_spawned_child(load_process: Callable[[], Any], parent_sentinel: int) -> int:
    """Do what a spawned interpreter does once it is up: load a Process and run it. Return its exit code."""
    with bootstrapping():
        process = load_process()
    return process._bootstrap(parent_sentinel)


def after_fork_hooks() -> list[tuple[Any, Callable[[Any], object]]]:
    """Return the live objects and the functions that `util.register_after_fork` was given, in their order."""
    return [(obj, function) for (_, _, function), obj in util._afterfork_registry.copy().items()]  # type: ignore[attr-defined]


def use_tracker(descriptor: int) -> None:
    """Give a forked child its parent's resource tracker."""
    _tracker._fd = descriptor


def forget_exit_handlers() -> None:
    """Drop the exit handlers that a forked child has inherited, except the one that flushes its logs."""
    import logging

    atexit._clear()
    atexit.register(logging.shutdown)


def drop_current_call() -> None:
    """Let go of the target and the arguments of this process, once it has run."""
    vars(current_process()).update(_target=None, _args=(), _kwargs={})


def is_pool_worker(process: Any) -> bool:
    target, _ = process_call(process)
    return getattr(target, "__module__", None) in ("multiprocessing.pool", "concurrent.futures.process")


def popen_of(process: Any) -> Any:
    return process._popen


def serve_repeatedly(send: Callable[[Any, int], None]) -> tuple[Any, Callable[[], object]]:
    """Call `send(connection, pid)` for each child that connects. Return the address, and what ends this."""

    def send_and_stay(connection: Any, pid: int) -> None:
        _sharer._cache[address[1]] = send_and_stay, int  # the sharer has just dropped the entry
        send(connection, pid)

    address = _sharer.register(send_and_stay, int)
    return address, lambda: _sharer._cache.pop(address[1], None)


def connect_to_parent(address: Any) -> Any:
    return _sharer.get_connection(address)


def let_worker_loops_catch(error_class: type[BaseException]) -> None:
    """Have a Pool's and a DataLoader's `except Exception` pass this error on to the parent, which would else hang."""
    for name in ("multiprocessing.pool", "torch.utils.data._utils.worker"):
        if name in sys.modules:
            vars(sys.modules[name])["Exception"] = (Exception, error_class)


def failed_task(result: Any, error: BaseException) -> Any:
    """Return what a Pool's or an executor's worker would have sent for a task that raised, in place of a result."""
    process, pool = map(importlib.import_module, ("concurrent.futures.process", "multiprocessing.pool"))
    if type(result) is tuple:
        return *result[:2], (False, pool.ExceptionWithTraceback(error, error.__traceback__))
    vars(result).update(result=None, exception=process._ExceptionWithTraceback(error, error.__traceback__))
    return result


def is_shared_ctype(data: Any) -> bool:
    return "_wrapper" in getattr(data, "__dict__", ())


def tracker_descriptor() -> int | None:
    return _tracker._fd


def interpreter_flags() -> list[str]:
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]


def is_multiprocessing_thread(thread: Any) -> bool:
    """Queue feeders and the resource sharer, both of which multiprocessing resets after a fork."""
    return getattr(thread_target(thread), "__qualname__", None) in ("Queue._feed", "_ResourceSharer._serve")


def popen_descriptors(popen: Any) -> list[int]:
    """The pipe ends that stay open after a child has ended, until its Process is closed."""
    held = getattr(popen.finalizer, "_args", None) or ()
    return [number for number in held if isinstance(number, int)]


def resource_sharer_descriptors() -> list[int]:
    listener = _sharer._listener
    return [listener._listener._socket.fileno()] if listener else []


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
        found = _other_holder(copy)
        if found is None:
            with gc_unfrozen():  # a script that calls `gc.freeze` on import has hidden its globals
                found = _other_holder(copy)
        _script_globals[main] = copy if found is None else found
    return _script_globals[main]


def set_script(script: types.ModuleType) -> None:
    """Make a module `__main__` itself, where multiprocessing would make a copy of it."""
    sys.modules["__main__"], _script_globals[script] = script, vars(script)


def is_imported_script(main: types.ModuleType) -> bool:
    """Whether a `__main__` is a child's import of the script, and so has not run what is under its guard."""
    return main.__name__ != "__main__" or main in _script_globals


def _other_holder(copy: dict[str, Any]) -> dict[str, Any] | None:
    others = (h for h in gc.get_referrers(copy["__file__"]) if type(h) is dict and h is not copy)
    holders = [h for h in others if h.get("__name__") == "__mp_main__"]
    if len(holders) > 1:  # a kept traceback keeps multiprocessing's own copy alive too, but no function runs on that
        used = {id(f.__globals__) for f in gc.get_referrers(*holders) if type(f) is types.FunctionType}
        holders = [h for h in holders if id(h) in used]
    return next(iter(holders), None)
