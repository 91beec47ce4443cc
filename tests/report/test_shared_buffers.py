"""With fork's start, what was shared stays shared, and writes to a writable map reach its file."""

import ctypes
import mmap
import multiprocessing
import os
import tempfile
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import spawnsafe
from spawnsafe._platform import open_files

pytestmark = pytest.mark.linux


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def block():
    block = SharedMemory(create=True, size=4096)
    block.close = lambda: None  # a failed test may still hold views
    yield block
    block.unlink()


def views_of(memory):
    """Views of 8 bytes each, which lie one after another."""
    whole = np.frombuffer(memory, np.uint8)
    return [
        whole[:8],
        whole[8:16][::-1],
        np.ma.masked_array(whole[16:24], [False] * 7 + [True]),
        torch.from_numpy(whole[24:32]),
        torch.frombuffer(memory, dtype=torch.uint8, offset=32, count=8),
        memoryview(whole)[40:48],
        (ctypes.c_uint8 * 8).from_buffer(memory, 48),
    ]


def written_by_rank(views, **options):
    def write(rank, views):
        for view in views:
            view[0] = 7
        return [type(view).__name__ for view in views]

    assert spawnsafe.run(write, (views,), fork="never", warm=True, **options) == [[type(v).__name__ for v in views]]
    return [int(view[0]) == 7 for view in views]


def culprits(*args):
    return [culprit.kind for culprit in spawnsafe.check(print, args, load=False, inherit=True).culprits]


def portable_buffers(block):
    shared = torch.zeros(64, dtype=torch.uint8).share_memory_()
    named = np.memmap("named", mode="w+", shape=64, offset=5000)
    return [multiprocessing.RawArray("B", 64), block.buf, shared.numpy(), named]


def test_every_view_of_every_shared_buffer_stays_shared(block):
    with tempfile.TemporaryFile() as one, tempfile.NamedTemporaryFile() as other:
        deleted = [np.memmap(file, mode="w+", shape=64) for file in (one, other)]
    anonymous, from_file = mmap.mmap(-1, 64), torch.from_file("tensor", shared=True, size=64, dtype=torch.uint8)
    anonymous[60] = 9
    views = [view for memory in (*portable_buffers(block), *deleted, anonymous) for view in views_of(memory)]
    views += [from_file, from_file.numpy()[8:], deleted[0][56:]]
    assert written_by_rank(views, inherit=True) == [True] * len(views)
    assert anonymous[60] == 9 and np.fromfile("named", np.uint8)[5000] == np.fromfile("tensor", np.uint8)[0] == 7


@pytest.mark.skipif(torch.__version__ < "2.5", reason="the collector does not list the storages of torch 2.4")
def test_where_the_system_lists_no_maps_the_owners_are_found(block, monkeypatch):
    monkeypatch.setattr(open_files, "IS_COMPLETE", False)
    views = [view for memory in portable_buffers(block) for view in views_of(memory)]
    assert written_by_rank(views, inherit=True) == [True] * len(views)
    from_file = torch.from_file("tensor", shared=True, size=8)
    assert culprits(np.frombuffer(mmap.mmap(-1, 8)), from_file) == ["shared-memory"] * 2


def test_private_memory_and_torchs_start_give_copies():
    np.zeros(8).tofile("data")
    private = [np.memmap("data", mode="c"), np.frombuffer(bytearray(8), "u1"), np.zeros(9)[1:]]
    private.append(np.frombuffer(mmap.mmap(-1, 8, flags=mmap.MAP_PRIVATE), "u1"))
    assert written_by_rank(private, inherit=True) == [False] * 4
    shared = [np.frombuffer(multiprocessing.RawArray("B", 8), "u1"), np.memmap("data", mode="r+")]
    assert written_by_rank(shared, inherit=False) == [False] * 2


def test_writable_mmap_keeps_its_position_and_is_handed_on():
    def write(maps):
        for memory in maps:
            memory.write(b"worker")

    def work(rank, maps, frozen, masked):
        worker = spawnsafe.get_context(warm=False).Process(target=write, args=(maps,))
        worker.start(), worker.join()
        return frozen.flags.writeable, bytes(frozen[2:8]), masked.mask.tolist()

    with open("data", "w+b") as file:
        file.truncate(mmap.PAGESIZE + 8)
        maps = [mmap.mmap(file.fileno(), 8, offset=mmap.PAGESIZE), mmap.mmap(-1, 8)]
    for memory in maps:
        memory.write(b"a ")
    frozen = np.frombuffer(memoryview(maps[1]).toreadonly(), "u1")
    masked = np.ma.masked_array(np.frombuffer(maps[0], "i4"), [True, False])
    seen = spawnsafe.run(work, (maps, frozen, masked), inherit=True, fork="never", warm=True)
    assert seen == [(False, b"worker", [True, False])] and [memory[:] for memory in maps] == [b"a worker"] * 2


def test_shared_memory_that_no_child_can_map_is_a_culprit():
    gone = torch.from_file("gone", shared=True, size=8)
    os.remove("gone")
    with_pointer = (ctypes.c_char_p * 2).from_buffer(multiprocessing.RawArray("B", 16))
    assert culprits(gone, gone.numpy(), with_pointer) == ["shared-memory", "shared-memory", "pointer"]

    anonymous, (reading, writing) = mmap.mmap(-1, 8), os.pipe()
    if not (pid := os.fork()):
        os._exit(len(os.read(reading, 1)))
    try:
        assert culprits(np.frombuffer(anonymous)) == ["shared-memory"]
    finally:
        os.write(writing, b"x"), os.waitpid(pid, 0), os.close(reading), os.close(writing)


def test_sending_a_map_keeps_the_lock_on_its_file(programs):
    import fcntl

    locked = np.memmap("locked", mode="w+", shape=8)
    with open("locked", "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert written_by_rank([locked], inherit=True) == [True]
        attempt = "import fcntl; fcntl.lockf(open('locked', 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert "BlockingIOError" in programs.python("-c", attempt).err


def test_read_only_map_is_not_copy_on_write_where_that_is_charged(monkeypatch):
    monkeypatch.setattr(open_files, "CHARGES_COPY_ON_WRITE", True)
    np.arange(8).tofile("data")
    rows = np.memmap("data", int, "r")[2:]
    seen = [spawnsafe.run(lambda _: (rows.mode, int(rows[0])), inherit=each, warm=True) for each in (True, False)]
    assert seen == [[("r", 2)], [("c", 2)]]


def test_workers_write_to_shared_globals_and_datasets_in_each_epoch(programs):
    programs.script(
        """
        import ctypes, mmap, multiprocessing
        import numpy as np, spawnsafe, torch
        from torch.utils.data import DataLoader

        def counters():
            return [
                np.frombuffer(multiprocessing.RawArray("B", 1), "u1"),
                torch.frombuffer(multiprocessing.RawArray("B", 1), dtype=torch.uint8),
                torch.zeros(1).share_memory_().numpy(),
                (ctypes.c_uint8 * 1).from_buffer(mmap.mmap(-1, 1)),
                memoryview(mmap.mmap(-1, 1)),
                mmap.mmap(-1, 1),
            ]

        # A worker's import makes equal ones, which are not the same.
        ARRAY, TENSOR, OF_TENSOR, DATA, VIEW, MAP = counters()

        class Counting:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                for counter in (*self.counters, ARRAY, TENSOR, OF_TENSOR, DATA, VIEW, MAP):
                    counter[0] += 1
                return index

        if __name__ == "__main__":
            dataset = Counting()
            loader = DataLoader(dataset, num_workers=1, multiprocessing_context=spawnsafe.get_context())
            for _ in range(2):  # equal counters in new memory must not be taken for the old ones
                dataset.counters = counters()
                list(loader), list(loader)
                assert [int(counter[0]) for counter in dataset.counters] == [2] * 6, dataset.counters
            seen = [int(counter[0]) for counter in (ARRAY, TENSOR, OF_TENSOR, DATA, VIEW, MAP)]
            assert seen == [4] * 6, seen
        """
    )


def test_tensors_from_files_which_torch_cannot_send():
    np.zeros(8, "u1").tofile("data")
    tensors = [torch.from_file("data", shared=shared, size=8, dtype=torch.uint8) for shared in (False, True)]
    tensors[0][1] = 1  # or it would still show the file
    assert written_by_rank(tensors) == [False, True] and np.fromfile("data", "u1")[0] == 7


def test_kept_batches_can_be_sent_on():
    loader = DataLoader(torch.ones(1, 1 << 20), num_workers=1, multiprocessing_context=spawnsafe.get_context())
    (batch,) = loader
    assert spawnsafe.run(lambda _: (int(batch.sum()), int(batch.numpy().sum())), warm=True) == [(1 << 20, 1 << 20)]
    assert culprits(batch, batch.numpy()) == []
