"""The README's example trains as it does under stock fork."""

import pytest
from harness import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "char_lm.py"
UNDER_FORK = """
    import pathlib, runpy, sys, torch, spawnsafe

    def in_group(rank, fn):
        torch.distributed.init_process_group("gloo", pathlib.Path("store").resolve().as_uri(), rank=rank, world_size=2)
        fn(rank)

    def fork(fn, nprocs, backend):
        torch.multiprocessing.start_processes(in_group, (fn,), nprocs, start_method="fork")

    spawnsafe.spawn = fork
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.linux
def test_the_losses_are_those_under_fork(programs):
    options = ("--steps", "20", "--rate", "0.02", "--seed", "5", "--log")
    # A forked rank would hang on the parent's OpenMP pool, and can't use a GPU.
    variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    programs.script(UNDER_FORK, EXAMPLE, *options, "fork.log", env=variables)
    programs.python(EXAMPLE, *options, "ours.log", env=variables).succeeded()
    forks, ours = (sorted((programs.folder / name).read_text().splitlines()) for name in ("fork.log", "ours.log"))
    assert ours == forks and len(forks) == 40
