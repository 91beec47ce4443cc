import pickle
import sqlite3
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.utils.prune
from harness import in_rank, with_torchs_start
from torch import nn
from torch.jit._script import script  # no longer public in torch 2.16
from torch.jit._trace import trace

import spawnsafe
from spawnsafe import SpawnSafeWarning
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports


class Subclass(torch.Tensor): ...


class ParameterSubclass(nn.Parameter): ...


class FailsToLoad:
    def __init__(self):
        self.parts = ["something", "to", "memoize"]

    def __setstate__(self, state):
        raise ValueError("no")


def test_tensors_are_shared_and_views_stay_views():
    base = torch.zeros(2, 3)
    parts = (base[1], base.t(), base.view(torch.int32), base.untyped_storage(), torch.empty(0))

    def probe(row, flipped, bits, storage, empty):
        row.fill_(1)
        return flipped.tolist(), row.is_shared(), storage.data_ptr() == bits.data_ptr(), empty.shape

    assert in_rank(probe, *parts) == ([[0, 1]] * 3, True, True, (0,))
    assert base.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_kinds_of_tensor():
    values = torch.tensor([[1.0, 0.0], [0.0, 2.0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kinds = {
            "conj": torch.tensor([1 + 2j]).conj(),
            "neg": torch.tensor([1 + 2j]).conj().imag,
            "per tensor": torch.quantize_per_tensor(values, 0.5, 0, torch.qint8),
            "per channel": torch.quantize_per_channel(
                values, torch.tensor([0.5, 1.0]), torch.tensor([0, 1]), 0, torch.qint8
            ),
            "coo": values.to_sparse(),
            "csr": values.to_sparse_csr(),
            "nested": torch.nested.nested_tensor([values[0], values[1, :1]]),
            "bfloat": values.bfloat16(),
            "float8": values.to(torch.float8_e5m2),
        }

    def plain(tensor):
        if tensor.is_nested:
            return [part.tolist() for part in tensor.unbind()]
        dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        return tensor.dtype, (dense + 0 if dense.is_complex() else dense.float() + 0).resolve_conj().tolist()

    described = lambda kinds: {name: plain(tensor) for name, tensor in kinds.items()}
    there, back = in_rank(lambda kinds: (described(kinds), kinds), kinds)
    assert there == described(kinds) == described(back)


def test_meta_tensors():
    layer = nn.Linear(2, 2, device="meta")
    probe = lambda layer, view: (layer.weight.is_meta, type(layer.weight), view.storage_offset(), view.requires_grad)
    assert in_rank(probe, layer, torch.empty(4, device="meta")[1:]) == (True, nn.Parameter, 1, False)


@pytest.mark.parametrize(
    "make", [torch.clone, nn.Parameter, ParameterSubclass, lambda data: data.as_subclass(Subclass)]
)
def test_attributes_travel_with_their_cycles(make):
    tensor = make(torch.zeros(1))
    tensor.itself, tensor.weak, tensor.scale = tensor, weakref.ref(tensor), lambda: 3

    def probe(tensor):
        tensor.data += 1
        return type(tensor), tensor.itself is tensor, tensor.weak() is tensor, tensor.scale()

    assert in_rank(probe, tensor) == (type(tensor), True, True, 3)
    assert tensor.item() == 1


def test_attribute_that_cannot_go_is_left_out_with_one_warning():
    first, second, stays, broken = torch.zeros(1), torch.zeros(1), nn.ReLU(), FailsToLoad()
    first.source = second.source = {"data": torch.ones(1), "link": sqlite3.connect(":memory:")}
    first.owner, first.broken, first.good = weakref.ref(stays), broken, ["kept"]
    second.also_broken, second.good, second.last = [broken], first.good, "last"
    with pytest.warns(SpawnSafeWarning) as caught:
        result = with_torchs_start(lambda a, b: (list(vars(a)), vars(b), a.good is b.good), first, second)
    assert result == (["good"], {"good": ["kept"], "last": "last"}, True)
    (warning,) = caught
    for name in ("args[0].source", "args[0].owner", "broken", "also_broken"):
        assert name in str(warning.message)
    assert not first.source["data"].is_shared()


def test_an_attribute_that_fails_to_load_is_named_by_join():
    tensor = torch.zeros(1)
    tensor.broken = FailsToLoad()
    context = spawnsafe.spawn(lambda rank, tensor: None, (tensor,), join=False, warm=True)
    with pytest.warns(SpawnSafeWarning, match="broken") as caught:
        assert context.join(60) and context.join()
    assert len(caught) == 1


def test_attributes_that_a_result_loses_are_named():
    def make():
        tensor = torch.zeros(1)
        tensor.feed, tensor.broken, tensor.good = (n for n in ()), FailsToLoad(), 1
        return tensor

    with pytest.warns(SpawnSafeWarning, match=r"(?s)result\.feed.*broken"):
        assert vars(in_rank(make)) == {"good": 1}


def test_non_leaf_keeps_its_value_and_refuses_a_backward_pass():
    result = torch.ones(1, requires_grad=True) * 2

    def probe(tensor):
        with pytest.raises(RuntimeError, match="computed in the parent process"):
            tensor.sum().backward()
        return tensor.item(), tensor.requires_grad

    assert in_rank(probe, result) == (2, True)
    assert result.grad_fn is not None


REWRITES = {
    "weight norm hook": nn.utils.weight_norm,
    "weight norm": nn.utils.parametrizations.weight_norm,
    "spectral norm": lambda layer: nn.utils.parametrizations.spectral_norm(layer).eval(),
    "orthogonal": nn.utils.parametrizations.orthogonal,
    "pruned": lambda layer: nn.utils.prune.l1_unstructured(layer, "weight", 0.5),
    "scripted": script,
    "traced": lambda layer: trace(layer, torch.ones(3)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", REWRITES)
def test_rewritten_modules_train_their_shared_weights(kind):
    model = nn.Sequential(REWRITES[kind](nn.Linear(3, 3)), nn.Tanh())
    before = model(torch.ones(3)).sum().item()

    def step(model, parameters):
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        loss = model(torch.ones(3)).sum()
        loss.backward()
        for parameter in parameters:
            parameter.data -= 0.1 * parameter.grad
        return loss.item(), model(torch.ones(3)).sum().item()

    seen, after = in_rank(step, model, list(model.parameters()))
    assert seen == pytest.approx(before) and after < before
    assert model(torch.ones(3)).sum().item() == pytest.approx(after)


def test_local_autograd_function_and_module():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return -gradient

    class Net(nn.Linear):
        def forward(self, x):
            return Reverse.apply(super().forward(x))

    assert in_rank(lambda net: torch.autograd.grad(net(torch.ones(1)), net.bias)[0].item(), Net(1, 1)) == -1


def test_parametrization_can_be_removed_in_the_rank():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert in_rank(lambda m: type(nn.utils.parametrize.remove_parametrizations(m, "weight")), layer) is nn.Linear


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_traced_functions_and_methods():
    def double(x):
        return x * 2

    calls = script(double), trace(double, torch.ones(1)), script(nn.ReLU()).forward
    assert in_rank(lambda *calls: [call(torch.ones(1)).item() for call in calls], *calls) == [2, 2, 1]


def test_a_scripted_module_travels_without_a_deprecation_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = script(nn.ReLU())
        warnings.simplefilter("error")
        assert in_rank(lambda module: module, scripted)(-torch.ones(1)) == 0


def test_compiled_things_are_compiled_again_with_their_options(programs):
    programs.script("""
        import torch, spawnsafe

        def main():
            graphs = []

            def backend(graph, inputs):
                graphs.append(graph)
                return graph

            layer = torch.nn.Linear(1, 1)
            module = torch.compile(layer, backend=backend)
            function = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)
            function(torch.ones(1))
            graphs.clear()
            default = torch.compile(layer, mode="reduce-overhead")
            disabled = torch.compiler.disable(lambda x: x + 2)

            def work(rank):
                assert module.weight is layer.weight is default.weight
                values = [call(torch.ones(1)).item() for call in (module, function, disabled)]
                return values, len(graphs)

            assert spawnsafe.run(work, fork="never") == [([layer(torch.ones(1)).item(), 2, 3], 2)]

        if __name__ == "__main__":
            main()
    """)


def test_generator_continues_its_stream():
    generator = torch.Generator().manual_seed(3)
    torch.rand(2, generator=generator)
    assert (
        in_rank(lambda g: torch.rand(2, generator=g).tolist(), generator) == torch.rand(2, generator=generator).tolist()
    )


@pytest.mark.parametrize("size", [8, 1 << 17])
def test_arrays_arrive_private_and_writable(size):
    frozen = np.arange(size, dtype=np.int64)
    frozen.flags.writeable = pickle.DEFAULT_PROTOCOL >= 5  # there, torch keeps an array read-only too
    arrays = [frozen, frozen, np.asfortranarray(frozen.reshape(2, -1)), frozen[::2], frozen.astype("M8[s]")]

    def probe(rank, arrays):
        sums = [int(array.view("int64").sum()) for array in arrays]
        for array in arrays:
            array[0] = rank + 5
        return sums, arrays[0] is arrays[1], arrays[2].flags.f_contiguous, arrays[0].flags.aligned, arrays[0]

    for rank, (sums, *flags, written) in enumerate(spawnsafe.run(probe, (arrays,), 2, warm=True)):
        assert sums == [int(array.view("int64").sum()) for array in arrays] and flags == [True] * 3
        assert written[0] == rank + 5 and written.flags.writeable
    assert frozen[0] == 0


def test_thousands_of_tensors_stay_shared_under_a_hard_limit(programs):
    programs.script("""
        import resource, torch, spawnsafe

        def work(rank, tensors):
            assert all(tensor.is_shared() for tensor in tensors)
            for tensor in tensors:
                tensor[rank] += 1

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            tensors = [torch.zeros(2) for _ in range(3000)]
            unsent_view = tensors[7][1:]
            for launches in (1, 2):
                spawnsafe.spawn(work, (tensors,), 2, warm=True)
                assert all(tensor.tolist() == [launches] * 2 for tensor in tensors)
            assert unsent_view.item() == 2
    """)


def test_file_system_strategy(programs):
    programs.script("""
        import torch, spawnsafe

        if __name__ == "__main__":
            torch.multiprocessing.set_sharing_strategy("file_system")
            seen = torch.zeros(2)
            spawnsafe.spawn(lambda rank, seen: seen[rank].add_(1), (seen,), nprocs=2, warm=True)
            assert seen.tolist() == [1, 1]
    """)


def scaled(x, times: int = 2, shift: float | None = None):
    return x * times if shift is None else x * times + shift


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_function_keeps_its_defaults():
    def probe(function):
        one = torch.ones(1)
        return [function(one).item(), function(one, 3).item(), function(one, shift=1.0).item()], function

    values, returned = in_rank(probe, script(scaled))
    assert values == [2, 3, 3] and type(returned) is torch.ScriptFunction and returned(torch.ones(1)) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_traced_module_keeps_its_hooks_and_attributes():
    traced = trace(nn.Sequential(nn.Linear(1, 1)), torch.ones(1))
    traced.register_forward_hook(lambda module, inputs, output: output * 0 + module.offset)
    traced.offset, getattr(traced, "0").labels = 7, ["cat"]
    seen = in_rank(lambda module: (module(torch.ones(1)).item(), getattr(module, "0").labels, type(module)), traced)
    assert seen == (7, ["cat"], type(traced))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_a_scripted_child_stays_its_parents_child(kind):
    def make():
        model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)))
        model = script(model) if kind == "scripted" else trace(model, torch.ones(3), check_trace=False)
        return model, getattr(model, "0")

    def probe(*pairs):
        for parent, child in (pairs[0], pairs[1][::-1]):
            layer = getattr(child, "0")
            assert getattr(parent, "0") is child and next(parent.parameters()) is layer.weight
            layer.weight, layer.bias = nn.Parameter(torch.zeros(3, 3)), nn.Parameter(torch.ones(3))
            child.eval()
            yield parent(torch.ones(3)).tolist()

    expected = list(probe(make(), make()[::-1]))
    assert in_rank(lambda *pairs: list(probe(*pairs)), make(), make()[::-1]) == expected


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_modules_weights_are_not_in_its_archive():
    module = script(nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500)))
    payload = Packer(module, Destination.CHILD, ReceiverImports(None)).pack()
    assert payload.stream.tell() < 50_000 and getattr(module, "0").weight.shape == (500, 500)


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch can't define a device in Python",
)
def test_a_tensor_on_a_device_that_torch_cannot_share():
    def launch_from_here():  # in a rank, because a device can't be removed again
        torch.utils.backend_registration._setup_privateuseone_for_python_backend()
        on_device, plain = torch._C._acc.create_empty_tensor((4,), torch.float32), torch.ones(1)
        plain.source = on_device
        with pytest.raises(RuntimeError) as caught:
            spawnsafe.spawn(print, ({"weights": on_device},), fork="never")
        report = spawnsafe.check(print, (plain,), load=False)
        return caught.value.report.culprits, report

    (culprit,), report = in_rank(launch_from_here)
    assert (culprit.kind, culprit.path, report.way) == ("device-tensor", "args[0]['weights']", "spawn")
    assert [found.kind for found in report.warnings if found.path.startswith("args[0].source")] == ["left-out"]
