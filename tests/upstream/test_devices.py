"""What `device_internals` takes torch to do, as far as the CPU can show it. tests/test_cuda.py has the rest."""

import platform
import sys
import types

import pytest
import torch

from spawnsafe._upstream import device_internals


def test_only_the_cpu_counts_as_started():
    assert device_internals.is_started("cpu") and not device_internals.is_started("meta")
    assert device_internals.is_started("cuda:0") == torch.cuda.is_initialized()


@pytest.mark.skipif(torch.backends.cuda.is_built() or sys.platform == "darwin", reason="needs a CPU build")
def test_a_cpu_build_has_no_accelerator():
    assert device_internals.accelerator_type() == (None if hasattr(torch, "accelerator") else "cuda")


def test_a_whole_tensor_covers_its_storage():
    part = torch.arange(4, dtype=torch.int32)[2:]
    whole = device_internals.whole_tensor(part.untyped_storage())
    assert whole.view(torch.int32).tolist() == [0, 1, 2, 3] and whole.data_ptr() == part.data_ptr() - 8


def test_sharing_is_tried_in_torchs_own_way():
    device_internals.try_sharing(storage := torch.ones(2).untyped_storage())
    assert storage.is_shared()


@pytest.mark.parametrize(("system", "release"), [("win32", "11"), ("linux", "5.15.167.4-microsoft-standard-WSL2")])
def test_torch_is_never_asked_to_share_cuda_memory_on_windows(system, release, monkeypatch):
    storage = types.SimpleNamespace(device=torch.device("cuda"), nbytes=lambda: 4)  # which torch could not be given
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "release", lambda: release)
    for share in (device_internals.try_sharing, device_internals.whole_tensor):
        with pytest.raises(RuntimeError, match="Windows or WSL"):
            share(storage)


def test_which_tensors_hold_their_own_data():
    others = [torch.eye(2).to_sparse(), torch.ones(1, device="meta"), torch.nn.UninitializedParameter()]
    assert device_internals.has_cpu_storage(torch.nn.Parameter(torch.ones(1)))
    assert not any(map(device_internals.has_cpu_storage, others))


def test_leaves():
    assert device_internals.leaves({"a": [1, (2,)], "b": "text"}) == [1, 2, "text"]
