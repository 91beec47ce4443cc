"""A rank's own children, queues and pools."""

import multiprocessing
import os
import threading

import pytest
import torch
from harness import in_rank

import spawnsafe

pytestmark = pytest.mark.slow


def test_loader_worker_gets_the_conversions():
    def load():
        class Squares(torch.utils.data.Dataset):
            def __init__(self):
                self.transform, self.guard = lambda n: n * n, threading.Lock()

            def __len__(self):
                return 3

            def __getitem__(self, index):
                return self.transform(index)

        class Batch(list): ...

        (batch,) = torch.utils.data.DataLoader(Squares(), 3, num_workers=1, collate_fn=lambda items: Batch(items))
        return type(batch) is Batch, list(batch), multiprocessing.get_start_method()

    assert in_rank(load) == (True, [0, 1, 4], "spawn")


def test_plain_process_start_names_its_culprit():
    def start():
        with pytest.raises(spawnsafe.PreflightError) as caught:
            multiprocessing.Process(target=lambda *args: None, args=((x for x in ()),)).start()
        return caught.value.report.culprits[0].path

    assert in_rank(start) == "args[0]"


def test_pools_convert_functions_and_classes_only():
    def use_pool():
        class Point:
            x = 2

        event = threading.Event()
        with multiprocessing.Pool(1) as pool:
            point = pool.apply(lambda point: point, (Point(),))
            with pytest.raises(TypeError, match="lock"):
                pool.apply(lambda: event.wait())
            return type(point) is Point, pool.apply(lambda: os.getpid()) != os.getpid()

    assert in_rank(use_pool) == (True, True)


def test_local_class_comes_back_through_a_queue():
    class Ticket:
        def __init__(self):
            self.origin = lambda: "rank"

    outbox = multiprocessing.get_context("spawn").SimpleQueue()
    in_rank(lambda: outbox.put(Ticket()))
    ticket = outbox.get()
    assert type(ticket) is Ticket and ticket.origin() == "rank"


def test_pools_of_an_unguarded_script(programs):
    programs.script(
        """
        import multiprocessing
        STATE, FILLED = None, {}

        def prepare():
            global STATE
            STATE, FILLED["key"] = "worker's", " own"

        def task(_):
            return STATE + FILLED["key"]

        for method in ("spawn", "fork", "forkserver"):
            with multiprocessing.get_context(method).Pool(1, prepare) as pool:
                assert pool.map(task, [0, 1]) == ["worker's own"] * 2, method
                if method == "spawn":
                    for rate, settings in [(1, {}), (2, {}), (2, {"extra": 5})]:
                        # The worker takes a global once, so what changes goes as an argument.
                        assert pool.apply(lambda given: (rate, given), [settings]) == (1, settings)
        """,
        env={"SPAWNSAFE": "1"},
    )


def test_a_forked_pool_keeps_its_own_guarded_classes_and_functions(programs):
    programs.script(
        """
        import enum, multiprocessing

        if __name__ == "__main__":
            class Mode(enum.Enum):
                TRAIN = 1

            def count(mode, seen=[]):
                seen.append(mode)
                return mode is Mode.TRAIN, len(seen)

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                for factor in (2, 3):
                    def scale(x, factor=factor):
                        return x * factor

                    assert pool.apply(scale, (1,)) == factor
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert [pool.apply(count, (Mode.TRAIN,)) for _ in range(2)] == [(True, 1), (True, 2)]
        """,
        env={"SPAWNSAFE": "1"},
    )


def test_the_variables_reach_plain_starts_and_only_those_that_they_use(programs):
    source = """
        import multiprocessing, sys

        if __name__ == "__main__":
            for method in {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(lambda: "spawnsafe._warm.idle" in sys.modules) or sys.platform != "linux"
    """
    programs.script(source, env={"SPAWNSAFE": "1", "SPAWNSAFE_WARM": "1", "SPAWNSAFE_FORK": "?", "SPAWNSAFE_LOG": "?"})


@pytest.mark.parametrize(("condition", "runs"), [("os.getpid()", 2), ("os.environ.get('PATH')", 1)])
def test_a_script_whose_condition_turns_out_to_be_no_guard(programs, condition, runs):
    """Only a condition that may differ in a child is worth the trial of an import."""
    source = f"""
        import multiprocessing, os
        print("imported", flush=True)

        def double(x):
            return 2 * x

        if {condition}:
            for _ in range(2):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    assert pool.map(double, [1]) == [2]
    """
    outcome = programs.script(source, env={"SPAWNSAFE": "1"})
    assert (outcome.out.split(), outcome.err) == (["imported"] * runs, "")


def test_a_kept_traceback_does_not_hide_the_scripts_globals(programs):
    source = """
        import multiprocessing
        try:
            import missing
        except ImportError as error:
            kept = error

        def show():
            print(late)

        if __name__ == "__main__":
            late = "found"
            multiprocessing.get_context("spawn").Process(target=show).start()
    """
    assert programs.script(source, env={"SPAWNSAFE": "1"}).out.strip() == "found"
