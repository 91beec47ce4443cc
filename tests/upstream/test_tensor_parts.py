"""What `torch_internals` takes tensors' reductions, storages and DataLoader workers to be made of."""

import gc
import os
import tempfile
import weakref
from multiprocessing import resource_sharer

import pytest
import torch

from spawnsafe._upstream import torch_internals


@pytest.mark.filterwarnings("ignore")
def test_a_rebuilt_sparse_tensor_is_not_kept():
    tensor = torch_internals.rebuild_unlisted(*torch_internals.reduce_tensor_data(torch.eye(2).to_sparse()))
    assert tensor.to_dense().tolist() == [[1, 0], [0, 1]]
    reference, tensor = weakref.ref(tensor), None
    gc.collect()
    assert reference() is None


def test_a_parameters_state():
    parameter = torch.nn.Parameter(torch.ones(1))
    assert torch_internals.parameter_state(parameter.__reduce_ex__(4)) is None
    parameter.note = "kept"
    assert torch_internals.parameter_state(parameter.__reduce_ex__(4)) == {"note": "kept"}


def test_a_storages_memory():
    tensor = torch.zeros(2, dtype=torch.uint8)
    torch_internals.storage_memory(tensor.untyped_storage()).cast("B")[1] = 7
    assert tensor.tolist() == [0, 7] and not torch_internals.storage_memory(torch.UntypedStorage())


class Forgetful(torch.utils.data.IterableDataset):
    def __iter__(self):
        had = torch.utils.data.get_worker_info().dataset is self
        torch_internals.drop_worker_info()
        yield had, torch.utils.data.get_worker_info()


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_lets_go_of_its_dataset():
    loader = torch.utils.data.DataLoader(Forgetful(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[True, None]]


def test_which_reductions_are_strided():
    plain, new = (torch_internals.reduce_tensor_data(torch.ones(1).to(t))[0] for t in (torch.int8, torch.float8_e5m2))
    sparse, _ = torch_internals.reduce_tensor_data(torch.eye(2).to_sparse())
    assert list(map(torch_internals.is_strided_rebuild, (plain, new, sparse))) == [True, True, False]


@pytest.mark.linux
def test_a_storage_in_a_file_travels_by_its_descriptor():
    with tempfile.TemporaryFile() as file:
        file.truncate(4)
        storage = torch_internals.storage_in_file(file.fileno(), 4)
    storage[0] = 7
    assert storage.is_shared() and os.pread(torch_internals.storage_descriptor(storage), 1, 0) == b"\x07"
    rebuild, args = torch_internals.reduce_by_descriptor(storage)
    assert rebuild(*args).data_ptr() == storage.data_ptr()
    resource_sharer.stop()


class Collating(torch.utils.data.IterableDataset):
    def __iter__(self):
        sizes = []
        torch_internals.wrap_new_shared_storage(lambda stock, size: sizes.append(size) or stock())
        torch.utils.data.default_collate([torch.ones(3), torch.ones(3)])
        try:
            raise KeyError(sizes)
        except KeyError:
            error = torch_internals.worker_error()
            assert torch_internals.worker_error(error) is error
        yield error


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_collates_into_our_storage_and_passes_an_error_on():
    loader = torch.utils.data.DataLoader(Collating(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    iterator = iter(loader)
    with pytest.raises(KeyError, match=r"(?s)while it sent a batch.*\[24\]"):
        next(iterator)
    assert list(iterator) == []


def test_a_loader_wraps_a_data_pipe():
    pipe = torch.utils.data.datapipes.iter.IterableWrapper([1])
    assert torch_internals.is_data_pipe_wrapper(type(torch.utils.data.DataLoader(pipe).dataset))
    assert not torch_internals.is_data_pipe_wrapper(type(pipe))
