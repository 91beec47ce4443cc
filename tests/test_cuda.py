"""CUDA: which parents can fork, and device tensors as arguments. Skipped without a GPU.

This process never touches CUDA, not even to ask whether it is there: that would stop other tests from forking.
"""

import subprocess
import sys

import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def gpu():
    ask = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if torch.version.cuda is None or subprocess.run(ask, timeout=150).returncode:
        pytest.skip("needs an NVIDIA GPU")


CPU_BACKWARD = "torch.ones(1, requires_grad=True).sum().backward()"
CPU_STEP = "p = torch.ones(1, requires_grad=True); p.grad = torch.ones(1); torch.optim.Adam([p]).step()"
# What the parent did, and whether a forked child could still use the GPU with torch 2.11.
STATES = {
    "import torch": True,
    "import torchvision": True,
    "import lightning": True,
    "from transformers import Trainer": True,
    "torch.cuda.device_count()": True,
    "os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'; torch.cuda.is_available()": True,
    "torch.cuda.is_available()": False,
    CPU_BACKWARD: False,
    CPU_STEP: False,
    "ctypes.CDLL('libcuda.so.1').cuInit(0)": False,
    "torch.ones(1).pin_memory()": False,
    "torch.ones(1, device='cuda')": False,
}


@pytest.mark.parametrize("state", STATES)
def test_parent_state_forks_or_refuses(programs, state):
    outcome = programs.script(
        f"""
        import ctypes, os, sys, torch, spawnsafe

        def work(rank, batches):
            weight = torch.ones(2, device="cuda", requires_grad=True)
            (weight * next(batches)).sum().backward()
            return weight.grad.tolist()

        try:
            {state}
        except ModuleNotFoundError as error:
            print("missing", error.name)
            sys.exit()
        try:
            assert spawnsafe.run(work, ((n for n in [3]),), nprocs=2, timeout=100) == [[3, 3]] * 2
            print("forked")
        except spawnsafe.PreflightError as error:
            print("refused:", [blocker.path for blocker in error.report.fork_blockers])
        """,
        env={"PYTORCH_NVML_BASED_CUDA_CHECK": "0"},
    )
    last = outcome.out.splitlines()[-1]
    if last.startswith("missing"):
        pytest.skip(last)
    assert last == "forked" if STATES[state] else "the CUDA driver" in last, last


def test_forked_ranks_have_their_own_random_streams_on_the_device(programs):
    programs.script("""
        import torch, spawnsafe

        torch.manual_seed(0)  # the device's seed waits until CUDA starts, which is in the ranks
        draws = spawnsafe.run(lambda rank, _: torch.rand(4, device="cuda").tolist(), ((n for n in ()),), nprocs=2)
        assert draws[0] != draws[1]
    """)


def test_a_launch_leaves_the_driver_alone(programs):
    programs.script("""
        import torch, spawnsafe
        from spawnsafe._fork.process import cuda_driver_started

        if __name__ == "__main__":
            assert spawnsafe.run(lambda rank, x: x.cuda().sum().item(), (torch.ones(3),)) == [3]
            assert not cuda_driver_started()
    """)


def test_device_tensors_are_shared(programs):
    programs.script("""
        import torch, spawnsafe

        def work(rank, whole, view, model):
            assert whole.is_cuda and view.data_ptr() == whole[2:].data_ptr()
            view[rank] = model.bias.data[rank] = rank + 1
            torch.cuda.synchronize()

        if __name__ == "__main__":
            whole, model = torch.zeros(4, device="cuda"), torch.nn.Linear(2, 2).cuda()
            torch.cuda.synchronize()
            spawnsafe.spawn(work, (whole, whole[2:], model), nprocs=2, fork="never")
            assert whole.tolist() == [0, 0, 1, 2] and model.bias.tolist() == [1, 2]
    """)


def test_a_device_tensor_stays_valid_after_the_parent_and_rank_0_drop_it(programs):
    """With one reference count for both ranks, the parent would reuse the memory under rank 1."""
    programs.script("""
        import gc, torch, spawnsafe

        def work(rank, box, dropped, reused):
            if rank == 0:
                box.clear()
                gc.collect()
                torch.cuda.synchronize()
            dropped.wait(100)
            reused.wait(100)
            assert rank == 0 or box[0].eq(7).all()

        if __name__ == "__main__":
            dropped, reused = (torch.multiprocessing.get_context("spawn").Barrier(3) for _ in range(2))
            box = [torch.full((1 << 20,), 7.0, device="cuda")]
            torch.cuda.synchronize()
            context = spawnsafe.spawn(work, (box, dropped, reused), nprocs=2, join=False)
            dropped.wait(100)
            box.clear()
            gc.collect()
            torch.cuda.ipc_collect()
            others = [torch.full((1 << 20,), -1.0, device="cuda") for _ in range(16)]
            torch.cuda.synchronize()
            reused.wait(100)
            while not context.join():
                pass
    """)


def test_a_warm_launch_from_a_parent_that_has_used_cuda(programs):
    programs.script("""
        import sys, warnings, torch, spawnsafe

        def work(rank, tensor):
            return sys.orig_argv, (tensor * 2).sum().item()

        if __name__ == "__main__":
            warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)  # such as that it had to start cold
            tensor = torch.ones(4, device="cuda")
            torch.cuda.synchronize()
            for _ in range(2):
                for command, total in spawnsafe.run(work, (tensor,), nprocs=2, warm=True):
                    assert "spawnsafe-warm" in command and total == 8
    """)


def test_a_tensor_that_torch_cannot_share_is_named_or_left_out(programs):
    """torch refuses to pass on device memory that it has received from another process."""
    programs.script("""
        import pytest, torch, spawnsafe

        def work(rank, received):
            with pytest.raises(RuntimeError) as caught:
                spawnsafe.spawn(print, ({"weights": received},), fork="never")
            (culprit,) = caught.value.report.culprits
            assert (culprit.kind, culprit.path) == ("device-tensor", "args[0]['weights']")

            global late
            late, plain = received, torch.ones(1)
            plain.source = received
            with pytest.warns(spawnsafe.SpawnSafeWarning, match="source"):
                assert spawnsafe.run(reads_a_global, (plain,)) == [1]

        def reads_a_global(rank, tensor):
            return late if rank else tensor.item()

        if __name__ == "__main__":
            spawnsafe.spawn(work, (torch.ones(4, device="cuda"),), fork="never")
    """)


def test_nothing_is_put_on_the_device_twice(programs):
    programs.script("""
        import warnings, torch, spawnsafe

        class Watched:
            def __init__(self, tensor):
                self.tensor = tensor

            def __setstate__(self, state):
                assert not torch.cuda.is_initialized()

        def work(rank, module):
            return torch.cuda.max_memory_allocated(), module.weight.is_cuda

        if __name__ == "__main__":
            layer = torch.nn.Linear(4096, 4096).cuda()
            before = torch.cuda.max_memory_allocated()
            assert spawnsafe.check(print, (Watched(layer.weight),)).way == "spawn"
            assert torch.cuda.max_memory_allocated() == before
            warnings.simplefilter("ignore")
            ((allocated, is_cuda),) = spawnsafe.run(work, (torch.jit._script.script(layer),), fork="never")
            assert is_cuda and allocated < 1 << 20
    """)


def test_portable_carries_a_device_tensor(programs):
    programs.script("""
        import pickle, torch, spawnsafe

        if __name__ == "__main__":
            seen = torch.zeros(2, device="cuda")
            torch.cuda.synchronize()
            mark = spawnsafe.portable(lambda rank: (seen[rank:][:1].fill_(rank + 1), torch.cuda.synchronize())[0])
            torch.multiprocessing.spawn(mark, nprocs=2)
            assert seen.tolist() == [1, 2] and pickle.loads(pickle.dumps(mark))(0).is_cuda
    """)


def test_workers_and_a_process_group_after_cuda_has_started(programs):
    programs.script("""
        import torch, spawnsafe

        def work(rank):
            total = torch.ones(1, device="cuda")
            torch.distributed.all_reduce(total)
            return torch.distributed.get_backend(), torch.cuda.current_device(), total.item()

        if __name__ == "__main__":
            torch.ones(1, device="cuda")
            on_gpu = lambda batch: torch.tensor(batch, device="cuda").cpu()
            options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": spawnsafe.get_context()}
            loader = torch.utils.data.DataLoader(range(4), collate_fn=on_gpu, **options)
            for _ in range(2):
                assert [(batch.item(), batch.is_pinned()) for batch in loader] == [(n, True) for n in range(4)]
            count = torch.cuda.device_count()
            assert spawnsafe.run(work, nprocs=count, backend="auto") == [("nccl", n, count) for n in range(count)]
    """)
