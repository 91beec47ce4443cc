"""What comes back through the queues of `get_context()`: it is what was made, and it is the reader's to keep."""

import functools
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch
from harness import in_rank, wait_until
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from items import Items
from torch.utils.data import DataLoader, default_collate

import spawnsafe

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LARGE = 1 << 18  # so many floats have a buffer to themselves
DTYPES = ["bool", "uint8", "int16", "bfloat16", "float32", "int64", "complex128"]


def loader(dataset, batch_size=None, workers=1, **options):
    return DataLoader(
        dataset, batch_size, num_workers=workers, multiprocessing_context=spawnsafe.get_context(), **options
    )


class Labelled(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


def make(recipe):
    """Return views of a few storages. The same recipe gives the same views, in any process."""
    batch = []
    for number, (size, views) in enumerate(recipe):
        rng, data = random.Random(number), torch.Generator().manual_seed(number)
        storage = torch.randint(0, 2, (size,), dtype=torch.uint8, generator=data).untyped_storage()
        for dtype, shape, strides, place, kind in views:
            dtype, strides = getattr(torch, dtype), strides[: len(shape)]
            room = size // dtype.itemsize - 1 - sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
            if room < 0:
                continue
            tensor = torch.empty(0, dtype=dtype).set_(storage, int(place * room), shape, strides)
            if kind == "conjugate":
                tensor = tensor.conj()
            elif kind == "subclass":
                tensor = tensor.as_subclass(Labelled)
            elif kind in ("parameter", "weight"):
                tensor = (Weight if kind == "weight" else torch.nn.Parameter)(tensor, dtype.is_floating_point)
            if kind in ("subclass", "attribute", "weight"):
                tensor.label = rng.random()
            batch += [tensor] * (2 if kind == "twice" else 1)
    return batch


def describe(batch):
    """Return all that can be seen of a batch. A write to each tensor in turn shows which others it overlaps."""
    seen = [(type(t), t.dtype, t.shape, t.stride(), t.requires_grad, t.is_conj(), vars(t)) for t in batch]
    seen += [[a is b for b in batch] for a in batch]
    seen += [[a.untyped_storage() is b.untyped_storage() for b in batch] for a in batch]
    plain = [t.detach().as_subclass(torch.Tensor) for t in batch]
    for written in [torch.empty(0), *plain]:
        written.fill_(1)
        seen.append([t.tolist() for t in plain])
    return seen


VIEWS = st.tuples(
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 5), max_size=3),
    st.lists(st.sampled_from([0, 1, 2, 5, 25, 3000, 70_000]), min_size=3, max_size=3),
    st.sampled_from([0, 0.0001, 0.5, 0.5001, 1]),
    st.sampled_from(["plain", "plain", "twice", "conjugate", "subclass", "attribute", "parameter", "weight"]),
)
SIZES = st.sampled_from([0, 3, 1000, 20_001, 300_000, 1_100_003])


def test_batches_arrive_as_they_were_made():
    with spawnsafe.get_context().Pool(1) as pool:

        @seed(0)
        @settings(max_examples=100, deadline=None, database=None)
        @given(st.lists(st.tuples(SIZES, st.lists(VIEWS, max_size=4)), max_size=3))
        def check(recipe):
            assert describe(pool.apply(make, (recipe,))) == describe(make(recipe))

        check()


@pytest.mark.filterwarnings("ignore")
def test_other_kinds_of_tensor_and_more_large_ones_than_have_buffers():
    def odd(index):
        noted = torch.ones(2)
        noted.lock = threading.Lock()  # torch drops attributes, so one that can't be sent must do no harm
        return [
            torch.eye(3).to_sparse(),
            torch.eye(3).to_sparse_csr(),
            torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
            torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
            torch.ones(2).to(torch.float8_e4m3fn),
            torch.ones(2, dtype=torch.uint8).untyped_storage(),
            noted,
            [torch.full((LARGE,), float(n)) for n in range(20)],
        ]

    (*got, large), (*made, _) = next(iter(loader(Items(odd, 1), collate_fn=list))), odd(0)
    assert list(map(str, got)) == list(map(str, made))
    assert [tensor.unique().item() for tensor in large] == list(range(20))


def test_kept_batches_are_never_written_again():
    data = loader(Items(lambda index: torch.full((LARGE,), float(index)), 60), 2, 2, persistent_workers=True)
    kept = [batch[1, 5:9] for number, batch in enumerate(data) if number % 3 == 0]
    descriptors = psutil.Process().num_fds() if sys.platform == "linux" else None
    everything = [batch.neg_() for batch in data]
    assert [batch.unique().tolist() for batch in data] == [[n, n + 1] for n in range(0, 60, 2)]
    assert [batch.unique().tolist() for batch in everything] == [[-n - 1, -n] for n in range(0, 60, 2)]
    assert [view.tolist() for view in kept] == [[n + 1] * 4 for n in range(0, 60, 6)]
    assert descriptors is None or psutil.Process().num_fds() == descriptors


def mapped_file(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return int(line.split()[4])


@pytest.mark.linux
def test_collate_writes_into_buffers_that_are_used_again():
    def collate(samples):
        return (batch := default_collate(samples)), mapped_file(batch)

    files = [
        (mapped_file(batch), made)
        for batch, made in loader(Items(lambda _: torch.ones(LARGE), 40), 1, collate_fn=collate)
    ]
    assert all(here == there != 0 for here, there in files) and len(set(files)) <= 5


def test_a_collate_function_that_asks_for_shared_memory_gets_zeros():
    def pad(samples):
        (size,) = samples
        batch = torch.empty(0).set_(torch.empty(0)._typed_storage()._new_shared(size))
        return batch.count_nonzero().item(), batch.fill_(1)

    batches = loader(Items(lambda index: (100, LARGE)[index % 2], 16), 1, collate_fn=pad)
    assert [stale for stale, _ in batches] == [0] * 16


def test_a_batch_that_is_sent_twice_arrives_twice():
    cache = []

    def collate(samples):
        cache.append(cache[0] if cache else default_collate(samples))
        return cache.pop() if len(cache) > 1 else cache[0]

    first, second = loader(Items(lambda _: torch.ones(LARGE)), 1, collate_fn=collate)
    assert first.sum() == second.sum() == LARGE


@pytest.mark.linux
def test_a_forked_child_keeps_a_batch_that_its_parent_has_dropped():
    def fork_between_batches():
        batches = iter(loader(Items(lambda index: torch.full((LARGE,), float(index)), 12), 1))
        first, (reading, writing) = next(batches), os.pipe()
        if (pid := os.fork()) == 0:
            os.read(reading, 1)
            os._exit(int(first[0, -1]))
        del first
        assert sum(batch[0, 0] for batch in batches) == 66
        os.write(writing, b".")
        return os.waitpid(pid, 0)[1]

    assert in_rank(fork_between_batches) == 0


def test_a_row_or_a_column_does_not_bring_the_whole_dataset_each_time():
    @functools.cache
    def own_table():
        return torch.arange(2000 * 500).view(2000, 500)

    def item(index):
        return own_table()[index], own_table()[index + 1000].as_subclass(Labelled)

    rows, columns = list(loader(Items(item))), list(loader(Items(lambda index: own_table()[:, index], 6)))
    table = own_table()
    assert all(row.untyped_storage().nbytes() == 8000 for pair in rows for row in pair)
    assert all(near.equal(table[n]) and far.equal(table[n + 1000]) for n, (near, far) in enumerate(rows))
    assert all(column.stride() == (500,) and column.equal(table[:, n]) for n, column in enumerate(columns))
    assert len({column.untyped_storage().data_ptr() for column in columns}) <= 2


def test_what_is_shared_under_torch_on_purpose_or_by_the_parent_stays_shared():
    def serve(tasks, results):
        results.put(own := torch.zeros(2).share_memory_())
        for tensor in iter(tasks.get, None):
            results.put(tensor.add_(own))

    context = spawnsafe.get_context()
    tasks, results = context.Queue(), context.Queue()
    (server := context.Process(target=serve, args=(tasks, results), daemon=True)).start()
    results.get().fill_(3)
    for sent in (torch.ones(2), torch.ones(2).share_memory_()):
        tasks.put(sent)
        results.get().add_(1)
        assert sent.tolist() == [5, 5]
    tasks.put(None), server.join()
    sent = torch.ones(1)
    with ProcessPoolExecutor(1, context) as pool:
        assert pool.submit(lambda t: t.add_(1).repeat(LARGE), sent).result().sum() == 2 * LARGE
    assert sent == 2


def test_messages_keep_their_order_with_many_readers_and_outlive_their_writers():
    def write(queue, name):
        socket.setdefaulttimeout(5)
        for number in range(40):
            queue.put((name, number, torch.full(((1, 5000, LARGE)[number % 3],), float(number))))

    def read(queue, results):
        results.put([(name, number, tensor.unique().item()) for name, number, tensor in iter(queue.get, None)])

    context = spawnsafe.get_context()
    queue, results = context.Queue(), context.SimpleQueue()
    for target, arguments in ((write, "ab"), (read, [results] * 2)):
        children = [context.Process(target=target, args=(queue, argument), daemon=True) for argument in arguments]
        [child.start() for child in children]
        [queue.put(None) for _ in children if target is read]
        [child.join() for child in children]
    seen = [results.get(), results.get()]
    assert sorted(seen[0] + seen[1]) == [(name, number, number) for name in "ab" for number in range(40)]
    assert all((own := [m for m in part if m[0] == name]) == sorted(own) for part in seen for name in "ab")


@pytest.mark.linux
def test_a_batch_that_cannot_be_sent_is_an_error_in_the_parent():
    import resource

    def item(index):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))  # it holds for files in memory too
        return [threading.Lock(), torch.ones(4 * LARGE), "fine"][index]

    batches = iter(loader(Items(item, 3), timeout=60))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)
    with pytest.raises(RuntimeError, match="unable to allocate 4,194,304 bytes of memory"):
        next(batches)
    assert list(batches) == ["fine"]

    queue = (context := spawnsafe.get_context()).Queue()
    (child := context.Process(target=lambda: queue.put(item(1)))).start()
    with pytest.raises(RuntimeError, match="unable to allocate"):
        queue.get(timeout=60)
    child.join()


@pytest.mark.linux
def test_a_killed_writer_leaves_no_half_of_a_message():
    def write(queue):
        queue.put((bytes(1 << 22), torch.ones(1000)))
        time.sleep(60)

    queue = (context := spawnsafe.get_context()).Queue()
    (child := context.Process(target=write, args=(queue,), daemon=True)).start()
    wait_until(lambda: not queue.empty())
    os.kill(child.pid, signal.SIGKILL), child.join()
    data, tensor = queue.get(timeout=60)
    assert len(data) == 1 << 22 and tensor.sum() == 1000


def test_a_class_that_a_worker_has_added_to_a_module_arrives(programs):
    programs.write(
        "graphs.py",
        """
        class Graph:
            pass

        def batch(size):
            if "Batch" not in globals():
                globals()["Batch"] = type("Batch", (Graph,), {"__len__": lambda self: self.size})
            made = Batch()
            made.size = size
            return made
        """,
    )
    programs.script("""
        import graphs, spawnsafe

        if __name__ == "__main__":
            with spawnsafe.get_context().Pool(2, maxtasksperchild=1) as pool:
                batches = pool.map(graphs.batch, [1, 2, 3], 1)
            assert list(map(len, batches)) == [1, 2, 3] and set(map(type, batches)) == {type(graphs.batch(0))}
    """)


@pytest.mark.linux
def test_nothing_needs_dev_shm_or_a_descriptor_for_each_tensor(programs):
    mount = "mount -t tmpfs -o size=2m tmpfs /dev/shm"
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*unshare, mount], capture_output=True).returncode:
        pytest.skip("can't mount a small /dev/shm here")
    source = """
        import resource, torch, spawnsafe

        def work(rank, weights):
            return weights.add_(1) * 2, [torch.ones(1) for _ in range(600)]

        def keep(tensor, kept=[]):
            kept.append(tensor)
            return tensor + 1

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            context = spawnsafe.get_context()
            for strategy in ("file_descriptor", "file_system"):
                torch.multiprocessing.set_sharing_strategy(strategy)
                weights = torch.zeros(1 << 20)
                for launches in (1, 2):
                    ((doubled, many),) = spawnsafe.run(work, (weights,), warm=True)
                    assert weights.min() == launches == doubled.max() / 2 and sum(many) == 600
                data = torch.utils.data.TensorDataset(torch.ones(4, 1 << 19))
                batches = torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context=context)
                assert sum(batch.sum() for (batch,) in batches) == 1 << 21
                with context.Pool(1) as pool:
                    sent = [torch.zeros(1) for _ in range(300)] + [torch.zeros(1 << 20)]
                    assert all(tensor.min() == 1 for tensor in pool.map(keep, sent, 1))
    """
    command = [*unshare, f'{mount} && exec "$0" "$1"', sys.executable, programs.write("main.py", source)]
    ran = subprocess.run(command, env=programs.environment(), capture_output=True, text=True, timeout=150)
    assert ran.returncode == 0, ran.stderr


def test_a_queue_works_for_a_finalizer_that_the_collector_calls(programs):
    outcome = programs.script("""
        import gc, spawnsafe

        class Iterator:
            def __del__(self):
                self.queue.put("goodbye")
                print(self.queue.get(timeout=10))

        gc.disable()  # so that finalizers run in the order of creation, the pipe's first
        queue, iterator = spawnsafe.get_context(warm=False).Queue(), Iterator()
        iterator.queue, iterator.cycle = queue, iterator
        del queue, iterator
        gc.collect()
    """)
    assert outcome.out == "goodbye\n"
