"""Results and exceptions that hold device tensors, and processes that die once their work is done."""

import multiprocessing.util
import os

import chips  # noqa: F401
import pytest
import torch
import torch_xla
import torch_xla.debug.metrics

import spawnsafe


def test_a_process_that_dies_after_its_devices_have_returned_loses_nothing(ordinals):
    def train(ordinal):
        multiprocessing.util.Finalize(None, os._exit, (134,), exitpriority=0)
        return ordinal

    assert list(spawnsafe.xla.run(train, start_method="fork").values()) == ordinals


def test_an_exception_with_a_device_tensor_leaves_the_parents_runtime_alone(four_devices):
    def train(ordinal):
        raise ArithmeticError(torch.ones(2, device="xla") * 3)

    with pytest.raises(ArithmeticError) as caught:
        spawnsafe.xla.spawn(train, start_method="fork")
    assert caught.value.args[0].device.type == "cpu" and caught.value.args[0].tolist() == [3, 3]
    assert list(spawnsafe.xla.run(lambda ordinal: ordinal, start_method="fork")) == four_devices


def test_returned_tensors_are_computed_in_one_compilation(monkeypatch, tmp_path):
    def count():
        (tmp_path / "compilations").write_text(str(torch_xla.debug.metrics.metric_data("CompileTime")[0]))

    def train(ordinal):
        multiprocessing.util.Finalize(None, count, exitpriority=0)
        return {size: torch.ones(size, device="xla").cumsum(0) for size in range(1, 9)}

    monkeypatch.setenv("CPU_NUM_DEVICES", "1")
    (result,) = spawnsafe.xla.run(train, start_method="fork").values()
    assert [tensor[-1].item() for tensor in result.values()] == list(range(1, 9))
    assert (tmp_path / "compilations").read_text() == "1"
