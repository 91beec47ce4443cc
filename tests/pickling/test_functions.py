"""Functions and modules: by name, rebuilt on their module's globals, or by value."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
import types
import xml.dom.minidom

import pytest
import torch
from harness import in_rank
from torch.multiprocessing import ProcessRaisedException

import spawnsafe

CALLS = []
GUARD = threading.Lock()
UNSET = object()


def top_level(x):
    return x + 1


def undeclared_wrapper(function):
    def wrapper(*args):
        return "wrapped", function(*args)

    return wrapper


@undeclared_wrapper
def decorated(x):
    return x * 2


@functools.lru_cache
def cached(x):
    return x


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes an importable module, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = f"library_{tmp_path.name}"

    def write(source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield write
    sys.modules.pop(name, None)


@pytest.fixture
def by_path(tmp_path, monkeypatch):
    """Loads a module from a file that no import would find."""

    def load(source, listed=True):
        (tmp_path / "plugin.py").write_text(source)
        spec = importlib.util.spec_from_file_location("made_up_plugin", tmp_path / "plugin.py")
        module = importlib.util.module_from_spec(spec)
        if listed:
            monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load


def test_importable_functions_go_by_name():
    assert in_rank(lambda f, c: (f is top_level, c is cached), top_level, cached) == (True, True)


def test_local_function_runs_on_its_modules_real_globals():
    def record():
        with GUARD:
            CALLS.append("rank")

    def probe(f):
        f()
        return sys.modules[__name__].CALLS, type(f)

    assert in_rank(probe, record) == (["rank"], types.FunctionType)
    assert CALLS == []


def test_function_keeps_its_attributes():
    def function(a: int, b=2, *, c=3) -> str:
        "Words."
        return a + b + c

    function.tag, function.itself = "tagged", function

    def probe(f):
        return f(1), f.__name__, f.__qualname__, f.__doc__, f.__annotations__, f.tag, f.itself is f

    assert in_rank(probe, function) == probe(function)


def test_shared_cells_stay_shared_and_empty_ones_empty():
    count = 0

    def bump():
        nonlocal count
        count += 1

    def read_late():
        return late

    def probe(bump, read, read_late):
        bump()
        bump()
        with pytest.raises(NameError):
            read_late()
        return read()

    assert in_rank(probe, bump, lambda: count, read_late) == 2
    late = None


def test_recursion_through_closures():
    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        return n != 0 and even(n - 1)

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert in_rank(lambda: (even(10), odd(10), fibonacci(80), fibonacci.cache_info().hits)) == (
        True,
        False,
        23416728348467685,
        78,
    )


def test_sentinel_default_is_still_the_modules_own():
    assert in_rank(lambda f: f(), lambda value=UNSET: value is UNSET)


def test_decorated_functions():
    @contextlib.contextmanager
    def manager():
        yield 5

    @torch.no_grad()
    def without_grad():
        return torch.is_grad_enabled()

    @functools.singledispatch
    def kind(value):
        return "other"

    kind.register(int, lambda value: "int")

    def probe(decorated):
        with manager() as value:
            return decorated(2), value, without_grad(), kind(1), kind("a")

    assert in_rank(probe, decorated) == (("wrapped", 4), 5, False, "int", "other")


def test_partial_keeps_arguments_and_attributes():
    partial = functools.partial(lambda a, b, c: a + b + c, 1, c=3)
    partial.__name__ = "named"
    assert in_rank(lambda p: (p(2), p.__name__), partial) == (6, "named")


def test_patched_method_that_wraps_the_original():
    layer = torch.nn.Identity()
    original = layer.forward
    layer.forward = types.MethodType(functools.wraps(original)(lambda self, x: original(x) + 1), layer)
    assert in_rank(lambda m: (m(1), m.forward.__self__ is m), layer) == (2, True)


class Parent:
    def name(self):
        return "parent"

    def __private(self):
        return "private"

    def private(self):
        return self.__private


class Child(Parent):
    def name(self):
        return "child"


def test_methods_that_their_name_would_not_find():
    child = Child()
    assert in_rank(lambda a, b: (a(), b()), super(Child, child).name, child.private()) == ("parent", "private")


def test_module_objects():
    def probe(package, functional, cudnn):
        return package.dom.minidom.__name__, functional is torch.nn.functional, cudnn is torch.backends.cudnn

    assert in_rank(probe, xml, torch.nn.functional, torch.backends.cudnn) == ("xml.dom.minidom", True, True)


def test_submodule_imported_inside_a_function():
    import wsgiref.util

    assert in_rank(lambda: wsgiref.util.is_hop_by_hop("connection"))


PLUGIN = """
import threading
SEEN, GUARD = [], threading.Lock()
def add(value):
    SEEN.append(value)
def total():
    return sum(SEEN)
class Task:
    def run(self):
        add(10)
"""


@pytest.mark.parametrize("listed", [True, False])
def test_module_loaded_by_path_keeps_one_set_of_globals(by_path, listed):
    plugin = by_path(PLUGIN, listed)
    plugin.add(1)

    def probe(task, total, module):
        task.run()
        return total(), module.SEEN, type(task) is module.Task

    assert in_rank(probe, plugin.Task(), plugin.total, plugin) == (11, [1, 10], True)


def test_module_that_shadows_an_importable_name_goes_by_value(tmp_path, monkeypatch):
    (tmp_path / "impostor.py").write_text("def rgb_to_hls():\n    return 'impostor'\n")
    spec = importlib.util.spec_from_file_location("colorsys", tmp_path / "impostor.py")
    monkeypatch.setitem(sys.modules, "colorsys", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert in_rank(lambda f: f(), module.rgb_to_hls) == "impostor"


def test_reloaded_module(library):
    module = library("OLD = 1\ndef f():\n    return OLD\nclass A:\n    def g(self):\n        return 'old', OLD\n")
    old_function, old_instance = module.f, module.A()
    library("def f():\n    return 2\nclass A:\n    def g(self):\n        return 'new'\n")
    results = in_rank(lambda *calls: [call() for call in calls], old_function, old_instance.g, module.f, module.A().g)
    assert results == [1, ("old", 1), 2, "new"]


def test_module_made_in_memory():
    module = types.ModuleType("made_in_memory")
    exec("import math\nSCALE = 2\ndef f(x):\n    return SCALE * math.isqrt(x)", vars(module))
    assert in_rank(lambda m: m.f(9), module) == 6


def test_failed_assertion_in_a_rewritten_test_module_shows_its_source():
    def fail(rank):
        assert rank == "a line to be found"

    with pytest.raises(ProcessRaisedException, match=r'(?s)assert rank == "a line to be found".*AssertionError'):
        spawnsafe.spawn(fail, warm=True)
