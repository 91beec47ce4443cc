"""Each private name that spawnsafe leans on still does what `_upstream.py` takes it to do."""

import abc
import ast
import collections
import ctypes
import dataclasses
import enum
import functools
import inspect
import io
import multiprocessing
import os
import pickle
import queue
import tempfile
import threading
import types
import weakref
from multiprocessing import connection, context, reduction, resource_sharer, resource_tracker

import pytest
import torch
from harness import REPOSITORY, in_rank

from spawnsafe import _upstream


def test_every_name_has_a_test():
    tests = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*upstream*.py"))
    names = []
    for node in ast.parse(inspect.getsource(_upstream)).body:
        targets = [*getattr(node, "targets", ()), getattr(node, "target", node)]
        names += [getattr(part, "id", None) for target in targets if target is not node for part in ast.walk(target)]
        names.append(getattr(node, "name", None))
    assert [name for name in names if name and name[0] != "_" and f"_upstream.{name}" not in tests] == []


def test_types_and_pickle():
    class Slotted:
        __slots__ = ("__a", "b")

    assert _upstream.slot_names(Slotted) == ["_Slotted__a", "b"]
    assert Slotted.__flags__ & _upstream.HEAP_TYPE and not int.__flags__ & _upstream.HEAP_TYPE
    assert int.__flags__ & _upstream.IMMUTABLE_TYPE and not Slotted.__flags__ & _upstream.IMMUTABLE_TYPE
    assert type(iter(())).__flags__ & _upstream.NOT_INSTANTIABLE_TYPE
    assert type(functools.cache(print)) is _upstream.lru_cache_type()
    assert Slotted().__reduce_ex__(4)[0] is _upstream.NEW_OBJECT
    assert all(issubclass(cls, _upstream.ctypes_data_type()) for cls in (ctypes.Structure, ctypes.c_char * 2))
    assert not issubclass(int, _upstream.ctypes_data_type())
    holder = collections.UserDict()
    assert _upstream.weak_method_callback(weakref.WeakMethod(holder.copy, print)) is print
    unpickler = _upstream.PythonUnpickler(io.BytesIO(pickle.dumps(["a"], 4)))
    assert unpickler.load() == unpickler.memo[0] and pickle.REDUCE[0] in unpickler.dispatch and unpickler.stack == []


def test_what_only_the_collector_sees(tmp_path):
    mapping, simple = collections.OrderedDict(), queue.SimpleQueue()
    assert all(_upstream.viewed_mapping(view) is mapping for view in (mapping.items(), types.MappingProxyType(mapping)))
    assert _upstream.queued_items(simple) == []
    for item in (1, [2], None):
        simple.put(item)
    simple.get()
    assert _upstream.queued_items(simple) == [[2], None]

    class Local(threading.local):
        def __init__(self, *args, **kwargs):
            self.value = 1

    for args, kwargs in [((), {}), ((1,), {}), ((), {"k": 2})]:
        assert _upstream.local_arguments(Local(*args, **kwargs)) == (args, kwargs)
    (tmp_path / "text").write_text("a\nb\n")
    for newline in (None, "", "\n", "\r\n"):
        for mode in "ra":
            with open(tmp_path / "text", mode, newline=newline) as file:
                assert _upstream.newline_argument(file) == newline


def test_temporary_file_closer(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        assert type(file._closer) is _upstream.temporary_file_closer_type()
        file._closer.delete = False
    assert os.path.exists(file.name)


def test_threads():
    with (lock := threading.RLock()):
        assert _upstream.owns_rlock(lock)
    assert not _upstream.owns_rlock(lock) and _upstream.thread_target(threading.Thread(target=print)) is print
    assert _upstream.main_thread_frame().f_back is inspect.currentframe()


def test_exit_handlers(programs):
    program = """
        import atexit, os, weakref
        from spawnsafe import _upstream
        atexit.register(print, "inherited"), weakref.finalize(os, print, "inherited finalizer")
        _upstream.forget_exit_handlers(), _upstream.disown_finalizers()
        atexit.register(print, "own", flush=True), weakref.finalize(os, print, "own finalizer", flush=True)
        _upstream.run_exit_handlers()
        print(_upstream.interpreter_flags(), flush=True)
        os._exit(0)
    """
    assert programs.python("-O", programs.write("main.py", program)).out == "own finalizer\nown\n['-O']\n"


def test_multiprocessing_tables():
    assert _upstream.forking_reducers()[connection.Connection] is connection.reduce_connection
    assert _upstream.start_methods()["spawn"] is multiprocessing.get_context("spawn")
    assert _upstream.process_settings(multiprocessing.current_process())["semprefix"] == "/mp"
    with _upstream.spawning(types.SimpleNamespace(duplicate_for_child=str, DupFd=list)):
        assert _upstream.is_spawning() and reduction.DupFd(7) == ["7"]
    assert not _upstream.is_spawning()
    resource_tracker.ensure_running()
    assert _upstream.tracker_descriptor() == resource_tracker.getfd()


def test_multiprocessing_threads():
    outbox = multiprocessing.get_context("spawn").Queue()
    outbox.put(0)
    os.close(resource_sharer.DupFd(0).detach())
    assert sum(map(_upstream.is_multiprocessing_thread, threading.enumerate())) >= 2
    assert len(_upstream.resource_sharer_descriptors()) == 1 and outbox.get() == 0
    resource_sharer.stop()


def test_starting_a_process(programs):
    assert isinstance(vars(context.SpawnProcess)[_upstream.POPEN_HOOK], staticmethod)
    programs.script("""
        import multiprocessing, os, sys
        from multiprocessing import context, spawn
        from spawnsafe import _upstream

        assert _upstream.is_bootstrapping() == (__name__ == "__mp_main__")
        try:
            _upstream.refuse_start_during_import()
        except RuntimeError as error:
            refused = _upstream.is_start_during_import(error)

        def child():
            assert refused and _upstream.script_globals() is globals() is not vars(sys.modules["__main__"])

        if __name__ == "__main__":
            assert _upstream.MAIN_FROM_PATH in spawn.get_preparation_data("name")
            __spec__ = multiprocessing.__spec__
            assert _upstream.MAIN_FROM_NAME in spawn.get_preparation_data("name")
            __spec__ = None
            assert _upstream.original_directory() == os.getcwd()
            process = context.SpawnProcess(target=child)
            envelope = _upstream.Envelope("name", lambda: (next, (iter([process]),)))
            popen = getattr(context.SpawnProcess, _upstream.POPEN_HOOK)(envelope)
            assert popen.wait() == 0 and popen.sentinel in _upstream.popen_descriptors(popen)
    """)


def test_warm_rank_runs_as_a_spawned_child():
    def callers():
        return [frame.frame.f_code for frame in inspect.stack(0)].count(_upstream.run_spawned_child.__code__)

    assert in_rank(callers) == 1


def test_cloudpickle():
    class Shape(abc.ABC):  # noqa: B024
        sides = 3

    Shape.register(int)
    make, arguments, attributes, virtual = _upstream.take_class_apart(Shape)
    assert make(*arguments) is not Shape and arguments[2] == (abc.ABC,) and isinstance(arguments[3], dict)
    assert attributes["sides"] == 3 and virtual == [int]
    assert _upstream.take_class_apart(enum.Enum("Mode", "FAST"))[1][3] == {"FAST": 1}
    assert _upstream.cloudpickle_reducer(staticmethod)(staticmethod(print)) == (staticmethod, (print,))
    assert list(_upstream.global_names((lambda: lambda: os.sep).__code__)) == ["os"]
    (field,) = dataclasses.fields(dataclasses.make_dataclass("Row", ["a"]))
    assert _upstream.dataclass_marker_types() == (type(field._field_type), type(field.default))


def test_torch_launcher():
    launcher = _upstream.torch_launcher()
    assert launcher.start_processes is torch.multiprocessing.start_processes
    assert all(hasattr(launcher, name) for name in _upstream.TORCH_LAUNCHER_NEEDS)
    assert _upstream.cancel_parent_death_signal() is None


def test_tensors_and_storages():
    class Subclass(torch.Tensor): ...

    function, args = _upstream.reduce_tensor_data(torch.tensor([1j]).conj())
    assert function(*args).item() == -1j
    tensor = _upstream.as_tensor_type(Subclass, torch.ones(2), True)
    assert type(tensor) is Subclass and tensor.requires_grad
    assert _upstream.is_tensor_subclass_rebuild(tensor.__reduce_ex__(4)[0])
    storage = tensor.untyped_storage()
    assert _upstream.storage_identity(storage) == _upstream.storage_identity(tensor[1:].untyped_storage())
    assert type(_upstream.typed_storage(storage)) is torch.TypedStorage
    shared = _upstream.new_shared_storage(16)
    assert shared.is_shared() and _upstream.can_move_storage() >= (torch.__version__ >= "2.13")
    if _upstream.can_move_storage():
        _upstream.move_storage(storage, shared[8:])
        assert tensor.data_ptr() == shared.data_ptr() + 8


@pytest.mark.filterwarnings("ignore")
def test_modules_and_modes():
    assert set(_upstream.MODULE_REGISTRIES) <= set(vars(torch.nn.Module()))
    scripted = torch.jit._script.script(torch.nn.ReLU())
    assert _upstream.script_method_owner(scripted.forward)(-torch.ones(1)) == 0
    assert _upstream.load_script_module(scripted.save_to_buffer())(-torch.ones(1)) == 0
    assert _upstream.custom_backend_name() == "privateuseone"

    def leave():
        torch.inference_mode().__enter__()
        guard = _upstream.leave_inference_mode()
        return guard is not None and not torch.is_inference_mode_enabled()

    assert in_rank(leave)


def test_compiler(programs):
    programs.script("""
        import torch
        from spawnsafe import _upstream

        function = lambda x: x + 1
        context, original = _upstream.compiled_parts(torch.compile(function, backend="eager", dynamic=True))
        assert original is function and _upstream.is_compile_context(type(context))
        backend, fullgraph, dynamic = _upstream.compile_options(context)
        assert (backend.compiler_name, fullgraph, dynamic) == ("eager", False, True)
        assert _upstream.compile_options(_upstream.compile_context(backend, True, None)) == (backend, True, None)
    """)
