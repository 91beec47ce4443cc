"""Files that any release has saved keep opening: the names that they hold, and samples that use each name."""

import collections
import dataclasses
import inspect
import io
import pickle
import pickletools
import pkgutil
import re
import sys
import types
import weakref
import zipfile
from pathlib import Path

import pytest
import torch

from spawnsafe import _rebuild

HERE = Path(__file__).parent
FORMATS = range(1, _rebuild.FORMAT + 1)
Name = collections.namedtuple("Name", "written_in name parameters")
PINNED = [
    Name(*line.split(maxsplit=2)) for line in (HERE / "names.txt").read_text().splitlines() if not line.startswith("#")
]


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return re.sub(r"<.*?>", "...", str(inspect.Signature(bare)))


def private_names_in(data):
    """The names of spawnsafe and cloudpickle in a pickle, and in the pickles that it holds."""
    memo, pushed, found = [], [], set()
    for op, argument, _ in pickletools.genops(data):
        if op.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif op.name != "FRAME":
            if op.name == "STACK_GLOBAL" and pushed[-2].startswith(("spawnsafe", "cloudpickle")):
                found.add(":".join(pushed[-2:]))
            if isinstance(argument, bytes) and argument.startswith(pickle.PROTO):
                found |= private_names_in(argument)
            pushed.append(memo[argument] if op.name.endswith("BINGET") else argument)
    return found


def names_in_samples(folder, version):
    found = set()
    for path in folder.glob(f"format{version}-*"):
        if path.suffix == ".pkl":
            found |= private_names_in(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                found |= private_names_in(archive.read("archive/data.pkl"))
    return found


def pinned_for(version):
    return {pin.name for pin in PINNED if str(version) in pin.written_in.split(",")}


def test_every_pinned_name_keeps_its_parameters():
    assert {pin.name: parameters(pkgutil.resolve_name(pin.name)) for pin in PINNED} == {
        pin.name: pin.parameters for pin in PINNED
    }


def test_every_rebuild_function_is_pinned():
    functions = [value for value in vars(_rebuild).values() if getattr(value, "__module__", "") == _rebuild.__name__]
    public = {f"{_rebuild.__name__}:{value.__name__}" for value in functions if not value.__name__.startswith("_")}
    assert public - {pin.name for pin in PINNED} == set()


@pytest.mark.parametrize("version", FORMATS)
def test_samples_use_exactly_the_names_of_their_format(version):
    assert names_in_samples(HERE, version) == pinned_for(version)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="the samples include TorchScript")
def test_new_files_hold_no_name_beyond_the_current_format(programs):
    programs.python(HERE / "write.py", programs.folder).succeeded()
    written = names_in_samples(programs.folder, _rebuild.FORMAT)
    assert len(written) > 30 and written - pinned_for(_rebuild.FORMAT) == set()


def load(version, name):
    return torch.load(HERE / f"format{version}-{name}.pt", weights_only=False)


def load_code(version, name):
    """Load this Python's sample, having checked that the other Pythons' samples say who wrote them."""
    loaded = None
    for path in HERE.glob(f"format{version}-{name}-cpython-*"):
        read = pickle.load if path.suffix == ".pkl" else lambda file: torch.load(file, weights_only=False)
        if path.stem.endswith(sys.implementation.cache_tag):
            loaded = read(io.BytesIO(path.read_bytes()))
        else:
            with pytest.raises(pickle.UnpicklingError, match=f"saved by Python 3.{path.stem[-2:]}"):
                read(io.BytesIO(path.read_bytes()))
    return pytest.skip("no sample was written by this Python") if loaded is None else loaded


@pytest.mark.parametrize("version", FORMATS)
class TestSamples:
    def test_data(self, version):
        saved = load(version, "data")
        layer, (proxy, method, keys) = saved["layer"], saved["weak"]
        assert layer.weight.owner() is layer and saved["tied"].data_ptr() == layer.weight.data_ptr()
        assert proxy(torch.ones(1)) == method()(torch.ones(1)) == 2 and keys[layer] == 1 and saved["dead"]() is None
        mapping, view, frozen = saved["views"]
        mapping["b"] = 2
        assert list(view) == list(frozen) == ["a", "b"]
        lock, rlock, waiting, local = saved["threads"]
        assert lock.acquire(False) and rlock.acquire(False) and (waiting.get(), local.value) == ("item", 3)
        assert saved["module"] is collections and saved["stream"] is sys.stderr and len(saved["deep"][0][0]) == 1

    def test_more_data(self, version):
        saved = load(version, "more-data")
        assert saved["closed"].closed and saved["builtin type"] is types.FunctionType
        assert saved["cells"] == [types.CellType(1), types.CellType()] and saved["type variable"].__bound__ is int

    @pytest.mark.skipif(torch.__version__ < "2.13" or not hasattr(torch.jit, "script"), reason="written by torch 2.13")
    def test_scripts(self, version):
        saved = load(version, "scripts")
        assert saved["module"](torch.ones(1)) == 2 and saved["module"].weight is saved["weight"]
        assert saved["function"](torch.ones(1), 3) == 3
        if version >= 2:
            assert saved["function"](torch.ones(1)) == saved["without defaults"](torch.ones(1)) == 2
            assert getattr(saved["traced"], "0") is saved["child"] and saved["traced"].label == "kept"

    def test_code(self, version):
        saved = load_code(version, "code")
        assert (saved["closure"](1), saved["cached"](2), saved["portable"]()) == (2, 4, "portable")
        assert (saved["wrapper"].upper(), str(saved["error"])) == ("TEXT", "1/2")

    def test_more_code(self, version):
        saved = load_code(version, "more-code")
        assert saved["enum"].mass == 6 and saved["enum"] is type(saved["enum"])(6)
        assert dataclasses.asdict(saved["dataclass"]) == {"rate": 0.5}
        assert (saved["keyed"].key, saved["keyed"].size) == ("k", 1)
        assert vars(saved["options"]) is saved["options"] and saved["options"].rate == 1
        assert type(saved["tensor"]).__name__ == "Tagged" and saved["tensor"].item() == 1
        assert saved["module"].VALUE == 4 and saved["globals"]() == (3, True, "xml.dom")
        assert saved["pair"]._replace(a=0) == (0, 2)
        assert version < 2 or saved["per process"][0] == 3

    @pytest.mark.slow
    def test_compiled(self, version):
        assert load_code(version, "compiled")(torch.ones(1)) == 2

    @pytest.mark.skipif(sys.platform == "win32", reason="it names /dev/null")
    def test_portable(self, version):
        assert load_code(version, "portable")() == ("", weakref.ProxyType)
