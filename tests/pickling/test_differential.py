"""The same arguments and programs, through stock torch and through spawnsafe. Both sides must see the same."""

import collections
import dataclasses
import enum
import functools
import pickle
import random
import textwrap

import numpy as np
import pytest
import torch

import spawnsafe

ARRAY_TYPES = ["?", "u1", "<i2", ">i4", "f2", ">f4", "f8", ">c8", "M8[s]", ">m8[s]", "S3", ">U2", "O", "i1,>f4", "i4,O"]
TENSOR_TYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
ARRAY_LAYOUTS = [
    lambda array: array,
    lambda array: array.T,
    lambda array: array.transpose(1, 0, 2),
    lambda array: array[::-1, :, ::2],
    lambda array: array[1:],
    lambda array: array[:1].T,
    lambda array: array[:0],
    lambda array: array[0, 0, 0, ...],
    lambda array: np.broadcast_to(array[0], (3, *array.shape[1:])),
    lambda array: np.frombuffer(b" " + array.tobytes(), array.dtype, offset=1) if not array.dtype.hasobject else array,
    lambda array: array.view(TaggedArray),
    lambda array: array.view(np.recarray),
    lambda array: np.ma.masked_array(array[0]),
]
TENSOR_LAYOUTS = [
    lambda tensor: tensor,
    lambda tensor: tensor.permute(2, 0, 1),
    lambda tensor: tensor[1:, ::2],
    lambda tensor: tensor[0, 1, 1],
    lambda tensor: tensor[:0],
    lambda tensor: tensor[None].contiguous(memory_format=torch.channels_last),
    lambda tensor: tensor.view(torch.uint8),
    lambda tensor: tensor.to("meta")[1:],
    lambda tensor: tensor.to_sparse(),
    lambda tensor: tensor.as_subclass(TaggedTensor),
    lambda tensor: torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point()),
    lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()),
    lambda tensor: tensor.untyped_storage(),
]
Pair = collections.namedtuple("Pair", "first second")


class TaggedArray(np.ndarray): ...


class TaggedTensor(torch.Tensor): ...


class Mode(str, enum.Enum):
    TRAIN = "train"


class Plain:
    def __init__(self, held):
        self.held = held

    def method(self): ...


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Frozen:
    held: object


class HandsOver(Plain):
    def __getstate__(self):
        held, self.held = self.held, None
        return {"held": held}


class Restores(Plain):
    def __setstate__(self, state):
        self.held, self.times = state["held"], getattr(self, "times", 0) + 1


class Reduces(Plain):
    def __reduce_ex__(self, protocol):
        self.asked = getattr(self, "asked", 0) + 1
        return Plain, (self.held,)


class Constructed(tuple):
    def __new__(cls, *, held):
        return super().__new__(cls, [held])

    def __getnewargs_ex__(self):
        return (), {"held": self[0]}


class Rows(list):
    def __getstate__(self):
        return {"rows": len(self)}


class Forwards(Plain):
    def __getattr__(self, name):
        if name.startswith("__") or name == "held":
            raise AttributeError(name)
        return getattr(self.held, name)


class Failure(Exception):
    def __init__(self, held):
        super().__init__(held)
        self.held = held


HOLDERS = [
    *(Plain, Frozen, HandsOver, Restores, Reduces, Forwards, Failure),
    lambda held: Constructed(held=held),
    lambda held: Rows([held]),
    lambda held: [held, held],
    lambda held: {Mode.TRAIN: held, (1, 2.5): -0.0, b"\0": 2**70},
    lambda held: Pair(held, range(3)),
    lambda held: collections.OrderedDict(z=held, a=bytearray(2)),
    lambda held: collections.defaultdict(list, key=held),
    lambda held: collections.deque([held], maxlen=3),
    lambda held: functools.partial(Plain, held),
    lambda held: Plain(held).method,
]


def generate(seed):
    """Return every layout of every type of array, small and large, then tensors, then random holders of those."""
    rng, made = random.Random(seed), []
    for dtype in map(np.dtype, ARRAY_TYPES):
        for layout in ARRAY_LAYOUTS:
            rows = rng.choice([2, 2 + 140_000 // (48 * dtype.itemsize)])
            made.append(layout((np.arange(rows * 48) % 7).astype(dtype).reshape(rows, 6, 8)))
    for layout in TENSOR_LAYOUTS:
        for dtype in rng.sample(TENSOR_TYPES, 3):
            base = (torch.arange(24) % 5).to(dtype).reshape(2, 3, 4)
            made += [layout(base), base] if rng.random() < 0.5 else [layout(base)]
    for _ in range(150):
        made.append(rng.choice(HOLDERS)(rng.choice(made[rng.choice([0, -60]) :])))
    rng.shuffle(made)
    return made


def describe(objects):
    """Return a line for each object that can be reached: its type, values and layout, and what it shares."""
    numbers, storages, lines, pending = {}, {}, [], list(objects)
    for obj in pending:
        if id(obj) in numbers:
            lines.append(("again", numbers[id(obj)]))
            continue
        numbers[id(obj)], facts, parts = len(lines), None, []
        if isinstance(obj, np.ndarray):
            values = repr(obj.ravel()[::97].tolist()) if obj.dtype.hasobject else hash_of(np.asarray(obj).tobytes())
            facts = obj.dtype.descr, obj.shape, obj.strides, obj.flags.writeable, obj.flags.aligned, values
        elif isinstance(obj, torch.Tensor):
            facts = [obj.dtype, obj.shape, obj.layout, obj.device, obj.requires_grad, obj.is_leaf]
            parts = [obj._values()] if obj.is_sparse else [] if obj.is_meta else [obj.untyped_storage()]
            facts += [] if obj.is_sparse else [obj.stride(), obj.storage_offset()]
        elif isinstance(obj, torch.UntypedStorage):
            facts = obj.tolist(), obj.is_shared(), storages.setdefault(obj.data_ptr(), len(storages))
        elif isinstance(obj, dict):
            facts, parts = list(obj), list(obj.values())
        elif isinstance(obj, list | tuple | collections.deque):
            facts, parts = getattr(obj, "maxlen", None), list(obj)
        elif isinstance(obj, Plain | Frozen | Failure):
            parts = [obj.held] if isinstance(obj, Frozen) else [vars(obj), *vars(obj).values()]
        elif callable(obj):
            parts = [getattr(obj, "__self__", None), *getattr(obj, "args", ())]
        else:
            facts = obj
            del numbers[id(obj)]  # whether equal constants are one object is up to Python
        lines.append((type(obj).__name__, repr(facts)))
        pending += parts
    return lines


def hash_of(data):
    return int.from_bytes(data, "little") % (2**61 - 1)


def look_and_write(rank, objects, path, *more):
    seen = describe(objects)
    for obj in objects:
        if isinstance(obj, np.ndarray) and obj.flags.writeable:
            obj[...] = np.ones((), obj.dtype)
        elif isinstance(obj, torch.Tensor) and not obj.is_sparse:
            obj.detach().fill_(1)
    path.write_bytes(pickle.dumps((seen, describe(objects))))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::spawnsafe.SpawnSafeWarning")
def test_generated_arguments(tmp_path):
    def launch(spawn, *more):
        objects, path = generate(seed=11), tmp_path / "seen"
        spawn(look_and_write, (objects, path, *more))
        return [*pickle.loads(path.read_bytes()), describe(objects)]

    # torch drops this attribute. spawnsafe fails on it, and so packs everything again with its other pickler.
    awkward = torch.ones(1)
    awkward.feed = (x for x in ())
    expected = launch(torch.multiprocessing.spawn)
    for more in ([], [awkward]):
        found = launch(functools.partial(spawnsafe.spawn, warm=True, fork="never"), *more)
        for where, stock, ours in zip(("on arrival", "after writing", "in the parent"), expected, found, strict=True):
            assert len(stock) > 500
            assert [pair for pair in zip(stock, ours, strict=True) if pair[0] != pair[1]][:3] == [], where


FRAME = """
import multiprocessing, os, sys
context = multiprocessing.get_context("spawn")

def launch(work, *args):
    sys.stdout.flush()
    if "torch" in sys.modules:
        return sys.modules["torch"].multiprocessing.spawn(work, args)
    process = context.Process(target=work, args=(0, *args))
    process.start()
    process.join()
    assert process.exitcode == 0
"""
# Each program prints what the child sees, and then what the parent has.
PROGRAMS = {
    "globals come from the import": """
        import random
        random.seed(1)
        RATE, CACHE = 1, {}
        class Net:
            size = 1
        def work(rank, net):
            print(RATE, CACHE, net.size, random.random(), len, __name__)
        if __name__ == "__main__":
            RATE = CACHE["key"] = Net.size = len = random.random()
            launch(work, Net())
    """,
    "a global that may be missing": """
        def work(rank):
            try:
                print(options)
            except NameError:
                print("missing", globals().get("other"), "other" in globals())
        def prepare(rank):
            global state
            state = "the child's"
            print(state)
        if __name__ == "__main__":
            options = other = state = "the parent's"
            launch(work), launch(prepare)
    """,
    "methods that only the parent calls": """
        class Journal:
            pending = [1]
            def __getstate__(self):
                handed, self.pending = self.pending, []
                return {"pending": handed}
        class Job:
            def __init__(self):
                self.size = len(journal.pending)
            def __call__(self, rank):
                print("noisy" in sys.modules, flush=True)  # the pool terminates its worker
            def summarize(self):
                print(noisy.__name__, Marker.__name__, journal.pending)
        if __name__ == "__main__":
            with open("noisy.py", "w") as file:
                file.write("print('imported')\\nclass Marker: ...")
            import noisy
            from noisy import Marker
            journal = Journal()
            launch(job := Job())
            with context.Pool(1) as pool:
                pool.apply(job, (0,))
            job.summarize()
    """,
    "reducers that the program has registered": """
        import copyreg, threading, types, weakref
        from multiprocessing.reduction import ForkingPickler
        copyreg.pickle(types.ModuleType, lambda module: (str, (module.__name__,)))
        copyreg.pickle(types.MappingProxyType, lambda proxy: (dict, (dict(proxy),)))
        ForkingPickler.register(type(threading.Lock()), lambda lock: (str, ("a lock",)))
        ForkingPickler.register(weakref.ref, lambda reference: (str, ("a reference",)))
        def work(rank, *things):
            print(things)
        if __name__ == "__main__":
            things = os, types.MappingProxyType({1: 2}), threading.Lock(), weakref.ref(work)
            launch(work, *things)
            queue = context.SimpleQueue()
            queue.put(things)
            print(queue.get())
    """,
    "hooks with side effects": """
        import pickle
        from multiprocessing.reduction import ForkingPickler
        class Wrapped:
            def __init__(self, inner):
                self.inner = inner
            def __reduce__(self):
                print("asked")
                return pickle.loads, (bytes(ForkingPickler.dumps(self.inner)),)
        class Single:
            def __reduce__(self):
                return "SINGLE"
        SINGLE = Single()
        def work(rank, queue, single):
            queue.put(single is SINGLE)
        if __name__ == "__main__":
            queue = context.SimpleQueue()
            launch(work, Wrapped(queue), SINGLE)
            print(queue.get())
    """,
    "pools": """
        import functools
        from concurrent.futures import ProcessPoolExecutor
        CALLS = []
        def prepare():
            global model
            model = os.getpid()
        def start():
            global total
            total = 0
            return total
        def add():
            global total
            total += 1
            return total
        @functools.cache
        def task(key):
            CALLS.append(key)
            return len(CALLS), model == os.getpid()
        if __name__ == "__main__":
            prepare()
            with context.Pool(1, prepare) as pool:
                print(pool.map(task, [0, 0, 1], chunksize=1))
            with context.Pool(1) as pool:
                for total in (10, 20):
                    print(pool.apply(start), pool.apply(add))
                total = 30
                print(pool.apply(add))
            with ProcessPoolExecutor(1, context, prepare) as executor:
                print(list(executor.map(task, [0, 0, 1])))
    """,
    "tensors": """
        import gc, numpy, torch, weakref
        from multiprocessing.reduction import ForkingPickler
        def work(rank, model, optimizer, tagged, sparse):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
            reference = weakref.ref(sparse.pop())
            gc.collect()
            print(model.bias.item(), model.training, tagged.item(), reference())
        def by_value(rank, tensor):
            print(tensor)
        if __name__ == "__main__":
            torch.manual_seed(0)
            model, tagged, array = torch.nn.Linear(1, 1).eval(), torch.ones(1), numpy.zeros(1)
            tagged.scores = torch.from_numpy(array)
            launch(work, model, torch.optim.SGD(model.parameters(), 1.0), tagged, [torch.eye(2).to_sparse()])
            array += 1
            print(model.bias.item(), model.bias.grad, tagged.is_shared(), tagged.scores)
            ForkingPickler.register(torch.Tensor, lambda tensor: (list, (tensor.tolist(),)))
            launch(by_value, tagged)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_small_programs(programs, name):
    source = FRAME + textwrap.dedent(PROGRAMS[name])
    stock, ours = (programs.script(source, env={"SPAWNSAFE": switch}).out for switch in "01")
    assert stock and ours == stock
