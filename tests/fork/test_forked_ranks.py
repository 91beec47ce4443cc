"""Ranks of the fallback have fork's start; ranks of an explicit fork keep fork's meaning.

Each program is a fresh parent, since the gate would rightly refuse a process that other tests have used.
"""

import sys

import pytest
from openmp import needs_pause

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="fork is a fallback only on Linux"),
    needs_pause,
]

PRELUDE = """
        import atexit, ctypes, gzip, logging, os, random, signal, sys, tempfile, threading, time, warnings
        import numpy, pytest, torch, spawnsafe

        def forked(fn, *args, nprocs=2, **options):
            with pytest.warns(spawnsafe.SpawnSafeWarning, match="ranks are forked"):
                return spawnsafe.run(lambda rank, _, *a: fn(rank, *a), ((n for n in ()), *args), nprocs, **options)
"""


def test_random_streams_modes_and_handlers(programs):
    programs.script(f"""{PRELUDE}
        draw = lambda rank: (torch.rand(1).item(), numpy.random.rand(), random.random())
        draws = [*forked(draw), *forked(draw), draw(0)]
        assert all(len(set(stream)) == 5 for stream in zip(*draws)), draws
        torch.manual_seed(0)
        assert forked(draw) == [draw(0)] * 2

        def settings(rank):
            modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()
            product = torch.ones(2, 2) @ torch.ones(2, 2)
            handlers = [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)]
            interrupt = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            exact = torch.are_deterministic_algorithms_enabled()
            return modes, product.dtype, product.device.type, handlers, interrupt, exact

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, print)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_anomaly_enabled(True)
        torch.use_deterministic_algorithms(True)
        handlers = [signal.SIG_DFL, signal.SIG_DFL, signal.SIG_IGN]  # exec keeps an ignored signal too
        with torch.no_grad():
            (seen,) = forked(settings, nprocs=1)
        assert seen == ((False, False, True), torch.float64, "meta", handlers, True, True), seen
        with pytest.raises(spawnsafe.PreflightError, match="inherit=False"):
            spawnsafe.run(print, ((n for n in ()),), inherit=False)
        assert signal.getsignal(signal.SIGTERM) is print
    """)


def test_tensors_are_shared_and_the_fallback_warns_once(programs):
    programs.script(f"""{PRELUDE}
        def write(rank, batches, pointer, counts, model, array):
            counts[rank] = pointer.contents.value
            next(batches)[rank] = array[rank] = model.bias.data[rank] = 1

        def holding(tensor):
            yield tensor

        counts, inside, array, model = torch.zeros(4), torch.zeros(2), numpy.zeros(2), torch.nn.Linear(2, 2)
        model.weight.grad = torch.ones(2, 2)
        args = (holding(inside), ctypes.pointer(ctypes.c_int(5)), counts[2:], model, array)

        report = spawnsafe.check(write, args)
        assert (report.way, report.ok, report.fork_blockers) == ("fork", True, []) and not counts.is_shared()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", spawnsafe.SpawnSafeWarning)
            spawnsafe.spawn(write, args, nprocs=2)
        (warning,) = caught
        assert warning.filename == __file__
        assert [culprit.path for culprit in warning.message.report.culprits] == ["args[0]", "args[1]"]
        assert counts.tolist() == [0, 0, 5, 5] and inside.tolist() == model.bias.tolist() == [1, 1]
        assert array.tolist() == [0, 0] and model.weight.grad is not None

        context = spawnsafe.spawn(lambda rank, batches: next(batches).add_(1), (holding(inside),), join=False)
        while not context.join():
            pass
        assert inside.tolist() == [2, 2]

        with pytest.raises(torch.multiprocessing.ProcessRaisedException) as failed:
            forked(lambda rank: 1 / (rank - 1) and time.sleep(100))
        assert failed.value.error_index == 1 and type(failed.value.__cause__) is ZeroDivisionError
    """)


def test_ranks_end_as_spawned_ones_do(programs):
    outcome = programs.script(
        f"""{PRELUDE}
        def leave_things_open(rank):
            atexit.register(print, "exit handler of the rank")
            threading.Timer(0.2, print, ["thread of the rank"]).start()
            sys.kept = [open("plain", "w"), gzip.open("packed.gz", "wt")]
            for file in sys.kept:
                file.write("unflushed")
            ctypes.CDLL(None).puts(b"native line of the rank")

        def replace_stdout(rank):
            sys.stdout = open("redirected", "w")
            print("unflushed", end="")

        atexit.register(print, "exit handler of the parent")
        scratch, own = tempfile.TemporaryDirectory(), open("own", "w")
        own.write("once")
        print("line of the parent")
        ctypes.CDLL(None).puts(b"native words of the parent")
        forked(leave_things_open, nprocs=1)
        forked(replace_stdout, nprocs=1)
        own.close()
        assert open("plain").read() == gzip.open("packed.gz", "rt").read() == open("redirected").read() == "unflushed"
        assert open("own").read() == "once" and os.path.isdir(scratch.name)
        """,
        env={"PYTHONUNBUFFERED": ""},
    )
    assert sorted(outcome.out.splitlines()) == [
        "exit handler of the parent",
        "exit handler of the rank",
        "line of the parent",
        "native line of the rank",
        "native words of the parent",
        "thread of the rank",
    ]


def test_explicit_fork_keeps_its_meaning_and_warns_of_hazards(programs):
    programs.script(
        f"""{PRELUDE}
        manager = torch.multiprocessing.get_context("fork").Manager()  # a live child, but no hazard
        queue = manager.Queue()

        def work(rank, tensor, *_):
            tensor += 1
            total = torch.ones(4_000_000).mul(2).sum().item()
            inherited = torch.is_grad_enabled(), signal.getsignal(signal.SIGUSR1) is print
            queue.put((torch.rand(1).item(), total, torch.get_num_threads(), inherited))

        torch.ones(4_000_000).mul_(2)  # starts OpenMP's pool, on which a plain fork would hang
        signal.signal(signal.SIGUSR1, print)
        tensor = torch.zeros(1)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
            spawnsafe.start_processes(work, (tensor, (n for n in ())), 2, start_method="fork", timeout=60)
        assert queue.get() == queue.get() == (torch.rand(1).item(), 8_000_000, 2, (False, True))
        assert tensor.item() == 0 and not tensor.is_shared()

        timer = threading.Timer(100, print)
        timer.name, timer.daemon = "uploader", True
        timer.start()
        with open("log", "w") as log, pytest.warns(spawnsafe.SpawnSafeWarning) as caught:
            spawnsafe.start_processes(work, (tensor, log), start_method="fork", fork="never", timeout=60)
        (warning,) = [w.message for w in caught if w.category is spawnsafe.SpawnSafeWarning]
        assert [(f.kind, f.path) for f in warning.report.warnings] == [
            ("running-thread", "thread 'uploader'"),
            ("inherited-file", "args[1]"),
        ]
        assert queue.get()[1] == 8_000_000
        """,
        env={"OMP_NUM_THREADS": "2"},
    )


def test_the_fallback_gives_the_results_of_a_spawn_with_the_parents_state(programs):
    programs.script(f"""{PRELUDE}
        import mmap

        class Stop:
            requested = False

            def request(self, *_):
                self.requested = True

        STOP, NOISE, RATE = Stop(), numpy.random.default_rng(), 1

        def see(rank, *_):
            signal.raise_signal(signal.SIGUSR1)
            settings = torch.ones(1).dtype, torch.backends.cudnn.deterministic, signal.getsignal(signal.SIGUSR2)
            return STOP.requested, settings, torch.rand(1).item(), random.random(), NOISE.random(), RATE

        if __name__ == "__main__":
            RATE = 2
            torch.manual_seed(0)
            torch.set_default_dtype(torch.float64)
            torch.backends.cudnn.deterministic = True
            signal.signal(signal.SIGUSR1, STOP.request), signal.signal(signal.SIGUSR2, print)
            first, second = forked(see)
            assert first == second and first[0] and first[-1] == 2

            # Whether the gate is open has no say in what a spawned rank sees.
            with open(__file__, "rb") as file:
                rows = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            assert spawnsafe.run(see, (rows,), warm=True) == [first]
            threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
            assert spawnsafe.run(see, (rows,), warm=True) == [first]
    """)
