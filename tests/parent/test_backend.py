"""`backend=`: `fn` starts inside a process group."""

import ipaddress
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from openmp import needs_pause
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import spawnsafe
from spawnsafe._child.process_group import leave
from spawnsafe._parent import process_group

pytestmark = pytest.mark.linux

VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
GROUP = {"nprocs": 2, "backend": "gloo", "warm": True, "timeout": 120}


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def total(rank):
    dist.all_reduce(value := torch.tensor(rank + 1))
    return value.item()


def listening(process):
    return [found.laddr for found in process.net_connections() if found.status == psutil.CONN_LISTEN]


def test_ranks_have_torchruns_variables_and_the_parent_is_untouched(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("MASTER_PORT", "1")
    before = dict(os.environ), listening(psutil.Process())

    def work(rank):
        return total(rank), dist.get_backend(), [os.environ[name] for name in VARIABLES]

    assert spawnsafe.run(work, **GROUP | {"backend": " Gloo "}) == [
        (3, "gloo", [str(rank), str(rank), "2", "2", "127.0.0.1"]) for rank in (0, 1)
    ]
    assert (dict(os.environ), listening(psutil.Process())) == before and not dist.is_initialized()


def test_ranks_divide_the_cores_and_a_single_rank_keeps_them():
    def threads(rank):
        return torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")

    share = max(1, torch.get_num_threads() // 2)
    assert spawnsafe.run(threads, **GROUP) == [(share, str(share))] * 2
    assert spawnsafe.run(threads, **GROUP | {"nprocs": 1}) == spawnsafe.run(threads, warm=True)


def test_no_store_listens_even_if_fn_makes_the_group_again():
    def work(rank):
        port, totals, addresses = int(os.environ["MASTER_PORT"]), [total(rank)], listening(psutil.Process())
        for method in (None, "env://", f"tcp://{os.environ['MASTER_ADDR']}:{port}?rank={rank}&world_size=2"):
            leave()
            dist.init_process_group("gloo", method)
            addresses += listening(psutil.Process())
            totals.append(total(rank))
        store = dist.distributed_c10d._get_default_store()._underlying_non_prefix_store
        return totals, addresses, port, os.stat(os.path.dirname(store.path)).st_mode

    for totals, addresses, port, mode in spawnsafe.run(work, **GROUP):
        assert totals == [3] * 4 and mode & 0o077 == 0
        assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses), addresses
        assert addresses and port not in [address.port for address in addresses]


def test_a_rank_can_leave_straight_after_a_collective(tmp_path):
    def work(rank):
        for again in range(40):
            total(rank)
            leave()
            dist.init_process_group("gloo", f"file://{tmp_path}/{again}", rank=rank, world_size=2)
        return total(rank)

    assert spawnsafe.run(work, **GROUP | {"timeout": 60}) == [3, 3]


def test_the_store_outlives_rank_0():
    def work(rank):
        dist.all_gather_object(pids := [None, None], os.getpid())
        if rank == 0:
            return None
        wait_until(lambda: not psutil.pid_exists(pids[0]))
        return dist.new_group([1], use_local_synchronization=True).size()

    assert spawnsafe.run(work, **GROUP) == [None, 1]


def test_a_second_init_in_fn_gets_torchs_error_and_the_fix():
    with pytest.raises(ProcessRaisedException, match=r"(?s)twice.*backend= has already"):
        spawnsafe.spawn(lambda rank: dist.init_process_group("gloo"), **GROUP)


def test_launches_side_by_side_have_their_own_groups():
    def work(rank, offset):
        return total(rank + offset), os.environ["MASTER_PORT"]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda offset: spawnsafe.run(work, (offset,), **GROUP), (0, 10, 20)))
    assert [first[0] for first, _ in results] == [3, 23, 43] and all(first == second for first, second in results)


def test_the_group_forms_without_a_parent_that_waits():
    totals = torch.zeros(2)
    context = spawnsafe.spawn(lambda rank: totals[rank].add_(total(rank)), join=False, **GROUP)
    deadline = time.monotonic() + 100
    while totals.tolist() != [3, 3]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    while not context.join():
        pass


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_does_not_wait_for_the_group(failing):
    def work(rank):
        if rank == failing:
            dist.barrier(async_op=True)  # which would hold up `destroy_process_group`
            raise KeyError("the cause")
        threading.Event().wait()

    with pytest.raises(ProcessRaisedException, match="the cause") as raised:
        spawnsafe.spawn(work, **GROUP)
    assert raised.value.error_index == failing


def test_a_death_is_blamed_on_the_rank_that_died():
    with pytest.raises(ProcessExitedException, match="process 0 terminated with exit code 9"):
        spawnsafe.spawn(lambda rank: total(rank) if rank else os._exit(9), **GROUP)


@needs_pause
def test_cold_and_forked_ranks(programs):
    source = """
        import atexit, ctypes, os, sys
        AT_IMPORT = os.environ.get("RANK")
        import spawnsafe, torch, torch.distributed as dist

        def work(rank, *_):
            dist.all_reduce(value := torch.tensor(rank + 1))
            assert value == 3 and os.environ["RANK"] == str(rank)
            return AT_IMPORT, torch.get_num_threads()

        def leave_early(rank):
            atexit.register(lambda: print(dist.is_initialized()))
            sys.exit(0)

        if __name__ == "__main__":
            share = max(1, torch.get_num_threads() // 2)
            forked = spawnsafe.run(work, (ctypes.pointer(ctypes.c_int()),), nprocs=2, backend="gloo")
            assert forked == [(None, share)] * 2
            spawnsafe.start_processes(work, nprocs=2, backend="cpu:gloo", start_method="fork")
            spawnsafe.spawn(leave_early, backend="gloo")
            os.environ["OMP_NUM_THREADS"] = str(asked := torch.get_num_threads())
            assert spawnsafe.run(work, nprocs=2, backend="gloo") == [("0", asked), ("1", asked)]
    """
    words = programs.script(source).out.split()  # some releases of gloo print too
    assert [word for word in words if word in ("True", "False")] == ["False"]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_auto_is_gloo_without_an_accelerator():
    assert spawnsafe.run(lambda rank: dist.get_backend(), **GROUP | {"backend": "AUTO"}) == ["gloo"] * 2
    with pytest.raises(ValueError, match=r"not in this build|needs a cuda device for each rank"):
        spawnsafe.spawn(print, backend="nccl")


@pytest.mark.parametrize(
    ("backend", "error", "words"),
    [
        ("glue", ValueError, "'glue' is unknown; use one of 'auto', 'gloo'"),
        ("", ValueError, "is unknown"),
        ("cpu:glue", ValueError, "is unknown"),
        ("gpu:gloo", ValueError, "must pair gloo with a device that it supports: 'cpu:gloo'"),
        ("gloo,gloo", ValueError, "must pair gloo"),
        ("mpi", ValueError, "mpirun"),
        (True, TypeError, "must be a name"),
    ],
)
def test_a_bad_name_is_refused_before_any_work(backend, error, words):
    with pytest.raises(error, match=words):
        spawnsafe.spawn(print, backend=backend)


@pytest.mark.parametrize(("device", "selected"), [("npu", "npu"), ("tpu", None)])
def test_the_plan_for_a_backend_of_an_out_of_tree_device(monkeypatch, device, selected):
    """No such device is here, so this stops at the plan. TorchTPU binds each rank to its chip by itself."""
    own_count = None if device == "tpu" else lambda: 4  # TorchTPU lets only torch call its own
    monkeypatch.setattr(torch, device, types.SimpleNamespace(device_count=own_count, set_device=None), raising=False)
    monkeypatch.setattr(torch, "accelerator", types.SimpleNamespace(device_count=lambda: 4), raising=False)
    monkeypatch.setitem(dist.Backend.backend_capability, "custom", [device])
    monkeypatch.setattr(dist.Backend, "backend_list", [*dist.Backend.backend_list, "custom"])
    assert process_group.plan("custom", 4).device_type == selected
    with pytest.raises(ValueError, match=f"needs a {device} device for each rank, but nprocs is 5 and 4 are visible"):
        spawnsafe.spawn(print, nprocs=5, backend="custom")
    assert "torch_tpu" not in sys.modules
