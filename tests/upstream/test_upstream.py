"""Each private name that spawnsafe leans on still does what `_upstream/` takes it to do."""

import abc
import collections
import ctypes
import dataclasses
import enum
import functools
import inspect
import io
import logging
import multiprocessing
import os
import pathlib
import pickle
import queue
import tempfile
import threading
import types
import weakref
from multiprocessing import connection, context, reduction, resource_sharer, resource_tracker

import pytest
import torch
from harness import in_rank

from spawnsafe._upstream import mp_internals, python_internals, settings_internals, torch_internals


def test_types_and_pickle():
    class Slotted:
        __slots__ = ("__a", "b")

    assert python_internals.slot_names(Slotted) == ["_Slotted__a", "b"]
    assert Slotted.__flags__ & python_internals.HEAP_TYPE and not int.__flags__ & python_internals.HEAP_TYPE
    assert int.__flags__ & python_internals.IMMUTABLE_TYPE and not Slotted.__flags__ & python_internals.IMMUTABLE_TYPE
    assert type(iter(())).__flags__ & python_internals.NOT_INSTANTIABLE_TYPE
    assert type(functools.cache(print)) is python_internals.lru_cache_type()
    assert Slotted().__reduce_ex__(4)[0] is python_internals.NEW_OBJECT
    assert all(issubclass(cls, python_internals.ctypes_data_type()) for cls in (ctypes.Structure, ctypes.c_char * 2))
    assert not issubclass(int, python_internals.ctypes_data_type())
    holder = collections.UserDict()
    assert python_internals.weak_method_callback(weakref.WeakMethod(holder.copy, print)) is print
    unpickler = python_internals.PythonUnpickler(io.BytesIO(pickle.dumps(["a"], 4)))
    assert unpickler.load() == unpickler.memo[0] and pickle.REDUCE[0] in unpickler.dispatch and unpickler.stack == []


def test_what_only_the_collector_sees(tmp_path):
    mapping, simple = collections.OrderedDict(), queue.SimpleQueue()
    assert all(
        python_internals.viewed_mapping(view) is mapping for view in (mapping.items(), types.MappingProxyType(mapping))
    )
    assert python_internals.queued_items(simple) == []
    for item in (1, [2], None):
        simple.put(item)
    simple.get()
    assert python_internals.queued_items(simple) == [[2], None]

    class Local(threading.local):
        def __init__(self, *args, **kwargs):
            self.value = 1

    for args, kwargs in [((), {}), ((1,), {}), ((), {"k": 2})]:
        assert python_internals.local_arguments(Local(*args, **kwargs)) == (args, kwargs)
    (tmp_path / "text").write_text("a\nb\n")
    for newline in (None, "", "\n", "\r\n"):
        for mode in "ra":
            with open(tmp_path / "text", mode, newline=newline) as file:
                assert python_internals.newline_argument(file) == newline


def test_temporary_file_closer(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        assert type(file) is python_internals.temporary_file_type()
        assert type(file._closer) is python_internals.temporary_file_closer_type()
        file._closer.delete = False
    assert os.path.exists(file.name)


def test_threads():
    with (lock := threading.RLock()):
        assert python_internals.owns_rlock(lock)
    assert (
        not python_internals.owns_rlock(lock)
        and python_internals.thread_target(threading.Thread(target=print)) is print
    )
    assert python_internals.main_thread_frame().f_back is inspect.currentframe()


def test_exit_handlers(programs):
    program = """
        import atexit, os, weakref
        from spawnsafe._upstream import mp_internals, python_internals, torch_internals
        atexit.register(print, "inherited"), weakref.finalize(os, print, "inherited finalizer")
        python_internals.forget_exit_handlers(), python_internals.disown_finalizers()
        atexit.register(print, "own", flush=True), weakref.finalize(os, print, "own finalizer", flush=True)
        python_internals.run_exit_handlers()
        print("-O" in mp_internals.interpreter_flags(), flush=True)
        os._exit(0)
    """
    assert programs.python("-O", programs.write("main.py", program)).out == "own finalizer\nown\nTrue\n"


def test_multiprocessing_tables():
    assert mp_internals.forking_reducers()[connection.Connection] is connection.reduce_connection
    assert mp_internals.start_methods()["spawn"] is multiprocessing.get_context("spawn")
    assert mp_internals.process_settings(multiprocessing.current_process())["semprefix"] == "/mp"
    with mp_internals.spawning(types.SimpleNamespace(duplicate_for_child=str, DupFd=list)):
        assert mp_internals.is_spawning() and reduction.DupFd(7) == ["7"]
    assert not mp_internals.is_spawning()
    resource_tracker.ensure_running()
    assert mp_internals.tracker_descriptor() == resource_tracker.getfd()


def test_multiprocessing_threads():
    outbox = multiprocessing.get_context("spawn").Queue()
    outbox.put(0)
    os.close(resource_sharer.DupFd(0).detach())
    assert sum(map(mp_internals.is_multiprocessing_thread, threading.enumerate())) >= 2
    assert len(mp_internals.resource_sharer_descriptors()) == 1 and outbox.get() == 0
    resource_sharer.stop()


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 9])
def test_the_calls_in_a_cache(maxsize, typed):
    cached = functools.lru_cache(maxsize, typed)(lambda *args, **kwargs: [args, kwargs])
    calls = [((), {}), ((1,), {}), (((1, 2),), {}), (("a", 2.0), {"b": 2, "c": int}), ((), {"d": None})]
    assert python_internals.cached_calls(cached) == []
    expected = [(args, kwargs, cached(*args, **kwargs)) for args, kwargs in calls]
    assert python_internals.cached_calls(cached) == expected


def test_hooks_and_collate_functions():
    tensor = torch.ones(1, requires_grad=True)
    assert torch_internals.gradient_hooks(tensor) == {}
    tensor.register_hook(torch.utils.hooks.unserializable_hook(lambda gradient: None))
    tensor.register_post_accumulate_grad_hook(len)
    ((name, table),) = torch_internals.gradient_hooks(tensor).items()
    assert getattr(tensor, name) is table and list(table.values()) == [len]
    with torch.nn.modules.module.register_module_forward_hook(print) as handle:
        tables = settings_internals.global_hooks()
    assert list(tables.values()) == [{handle.id: print}] and settings_internals.global_hooks() == {}
    settings_internals.set_global_hooks(tables)
    assert settings_internals.global_hooks() == tables
    handle.remove()
    own = type("Own", (torch.optim.Optimizer,), {"step": lambda self: None})
    assert not torch_internals.runs_step_hooks(torch_internals.blank_optimizer(own, False))
    assert torch_internals.runs_step_hooks(torch_internals.blank_optimizer(own, True))
    assert settings_internals.collate_map()[int]([1, 2]).tolist() == [1, 2]
    for mode in (2, 1, 0):
        settings_internals.set_deterministic_mode(mode)
        assert torch.get_deterministic_debug_mode() == mode


def test_an_executor_starts_all_its_workers_and_the_script_is_set(programs):
    programs.script("""
        import multiprocessing, sys, types
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import context
        from spawnsafe._upstream import mp_internals

        class Process(context.SpawnProcess):
            def start(self):
                mp_internals.start_all_executor_workers()
                super().start()

        class Context(context.SpawnContext):
            Process = Process

        if __name__ == "__main__":
            with ProcessPoolExecutor(2, Context()) as executor:
                executor.submit(int).result()
                assert len(multiprocessing.active_children()) == 2
            script = types.ModuleType("__mp_main__")
            script.__file__ = __file__
            copy = vars(script).copy()
            assert not mp_internals.is_imported_script(sys.modules["__main__"])
            mp_internals.set_script(script)
            script.__name__ = "__main__"
            assert mp_internals.is_imported_script(script)
            assert mp_internals.script_globals() is vars(script)
    """)


def test_pathlib_calls_what_can_be_replaced(monkeypatch, tmp_path):
    removed = []
    for owner in filter(None, (os, getattr(pathlib, python_internals.PATH_ACCESSOR, None))):
        monkeypatch.setattr(owner, "rmdir", removed.append)
    tmp_path.rmdir()
    assert removed == [tmp_path]


def test_a_weak_storage_ends_with_its_memory():
    reference = torch_internals.weak_storage(storage := torch.UntypedStorage(8))
    assert reference() is storage
    del storage
    assert reference() is None


def test_log_handlers():
    handler = logging.NullHandler()
    assert handler in python_internals.log_handlers()


def test_starting_a_process(programs):
    assert isinstance(vars(context.SpawnProcess)[mp_internals.POPEN_HOOK], staticmethod)
    programs.script("""
        import multiprocessing, os, sys
        from multiprocessing import context, spawn
        from spawnsafe._upstream import mp_internals, python_internals, torch_internals

        assert mp_internals.is_bootstrapping() == (__name__ == "__mp_main__")
        try:
            mp_internals.refuse_start_during_import()
        except RuntimeError as error:
            refused = mp_internals.is_start_during_import(error)

        def child():
            assert refused and mp_internals.script_globals() is globals() is not vars(sys.modules["__main__"])

        if __name__ == "__main__":
            assert mp_internals.MAIN_FROM_PATH in spawn.get_preparation_data("name")
            __spec__ = multiprocessing.__spec__
            assert mp_internals.MAIN_FROM_NAME in spawn.get_preparation_data("name")
            __spec__ = None
            assert mp_internals.original_directory() == os.getcwd()
            process = context.SpawnProcess(target=child)
            envelope = mp_internals.ProcessStub("name", lambda: (next, (iter([process]),)))
            popen = getattr(context.SpawnProcess, mp_internals.POPEN_HOOK)(envelope)
            assert popen.wait() == 0 and popen.sentinel in mp_internals.popen_descriptors(popen)
    """)


def test_warm_rank_runs_as_a_spawned_child():
    def callers():
        return [frame.frame.f_code for frame in inspect.stack(0)].count(mp_internals.run_as_spawned_child.__code__)

    assert in_rank(callers) == 1


def test_classes_and_code():
    class Shape(abc.ABC):  # noqa: B024
        sides, corners = 3, 3

    Shape.register(int)
    assert python_internals.virtual_subclasses(Shape) == [int]
    python_internals.order_class_attributes(Shape, ["corners", "sides"])
    assert list(vars(Shape))[-2:] == ["corners", "sides"]
    known = {*vars(Shape), *vars(enum.Enum("Mode", "FAST")), "__slotnames__", "__annotate_func__"}
    assert known >= python_internals.CLASS_MACHINERY
    assert list(python_internals.global_uses((lambda: lambda: os.sep).__code__).read) == ["os"]
    (field,) = dataclasses.fields(dataclasses.make_dataclass("Row", ["a"]))
    assert python_internals.dataclass_marker_types() == (type(field._field_type), type(field.default))


def test_torch_launcher():
    launcher = torch_internals.torch_launcher()
    assert launcher.start_processes is torch.multiprocessing.start_processes
    assert all(hasattr(launcher, name) for name in torch_internals.TORCH_LAUNCHER_NEEDS)


def test_tensors_and_storages():
    class Subclass(torch.Tensor): ...

    function, args = torch_internals.reduce_tensor_data(torch.tensor([1j]).conj())
    assert function(*args).item() == -1j
    tensor = torch_internals.as_tensor_type(Subclass, torch.ones(2), True)
    assert type(tensor) is Subclass and tensor.requires_grad
    assert torch_internals.is_tensor_subclass_rebuild(tensor.__reduce_ex__(4)[0])
    storage = tensor.untyped_storage()
    assert torch_internals.storage_identity(storage) == torch_internals.storage_identity(tensor[1:].untyped_storage())
    assert type(torch_internals.typed_storage(storage)) is torch.TypedStorage
    shared = torch_internals.new_shared_storage(16)
    assert shared.is_shared()
    torch_internals.move_storage(storage, shared[8:])
    assert tensor.data_ptr() == shared.data_ptr() + 8
    assert torch_internals.is_strided_rebuild(torch_internals.reduce_tensor_data(torch.ones(1))[0])


@pytest.mark.linux
def test_a_storage_in_a_file():
    with tempfile.TemporaryFile() as file:
        file.write(b"abc"), file.flush()
        storage = torch_internals.storage_in_file(file.fileno(), 3)
    assert storage.is_shared() and os.pread(torch_internals.storage_descriptor(storage), 3, 0) == b"abc"
    rebuild, args = torch_internals.reduce_by_descriptor(storage)
    assert rebuild(*args).data_ptr() == storage.data_ptr()


@pytest.mark.filterwarnings("ignore")
def test_modules_and_modes():
    assert set(torch_internals.MODULE_REGISTRIES) <= set(vars(torch.nn.Module()))
    scripted = torch.jit._script.script(torch.nn.ReLU())
    assert torch_internals.script_method_owner(scripted.forward)(-torch.ones(1)) == 0
    assert torch_internals.load_script_module(scripted.save_to_buffer())(-torch.ones(1)) == 0
    assert torch_internals.custom_backend_name() == "privateuseone"


def test_compiler(programs):
    programs.script("""
        import torch
        from spawnsafe._upstream import mp_internals, python_internals, torch_internals

        function = lambda x: x + 1
        context, original = torch_internals.compiled_parts(torch.compile(function, backend="eager", dynamic=True))
        assert original is function and torch_internals.is_compile_context(type(context))
        backend, fullgraph, dynamic = torch_internals.compile_options(context)
        assert (backend.compiler_name, fullgraph, dynamic) == ("eager", False, True)
        context = torch_internals.compile_context(backend, True, None)
        assert torch_internals.compile_options(context) == (backend, True, None)
    """)
