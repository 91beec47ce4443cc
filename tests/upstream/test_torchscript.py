"""What `torch_internals` takes TorchScript's modules and functions to be made of."""

import pytest
import torch

from spawnsafe._upstream import torch_internals

pytestmark = pytest.mark.filterwarnings("ignore")
script = torch.jit._script.script


class Twice(torch.nn.Module):
    def forward(self, x: torch.Tensor, times: int) -> torch.Tensor:
        return x * times


class Box:
    def __init__(self, size: int):
        self.size = size


def test_a_compiled_class_is_known():
    assert not torch_internals.is_scripted_class(Box)
    assert torch_internals.is_scripted_class(script(Box))


def test_a_traced_module_wraps_a_scripted_one():
    scripted = script(torch.nn.Sequential(torch.nn.ReLU()))
    traced = torch.jit._trace.trace(torch.nn.ReLU(), torch.ones(1))
    assert torch_internals.compiled_module(scripted) is scripted
    assert type(torch_internals.compiled_module(traced)) is type(scripted) is not type(traced)
    assert torch_internals.script_children(scripted) == {"0": getattr(scripted, "0")}


def test_what_an_archive_lacks():
    scripted = script(torch.nn.Linear(100, 100))
    assert torch_internals.python_attributes(scripted).keys().isdisjoint({"_c", "forward", "weight", "note"})
    scripted.note = "kept"
    assert torch_internals.python_attributes(scripted)["note"] == "kept"
    loaded = torch_internals.load_script_module(torch_internals.archive_without_tensors(scripted))
    assert (loaded.weight.numel(), scripted.weight.numel()) == (0, 10_000)


def test_an_adopted_child_is_the_one_that_its_parent_calls():
    parent, child = script(torch.nn.Sequential(torch.nn.Linear(1, 1))), script(torch.nn.Linear(1, 1))
    torch_internals.adopt_script_child(parent, "0", child, child)
    child.bias = torch.nn.Parameter(torch.tensor([7.0]))
    assert getattr(parent, "0") is child and parent(torch.zeros(1)).item() == 7


def test_a_function_made_from_a_method_has_defaults():
    signature = "def twice(x: Tensor, times: int = 2)"
    function = torch_internals.define_script_function(script(Twice()).forward, "twice", signature)
    assert (function(torch.ones(1)).item(), function(torch.ones(1), 3).item()) == (2, 3)
