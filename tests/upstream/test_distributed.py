"""What `_upstream/` takes `torch.distributed` to do: how ranks meet, and where it keeps its groups."""

import importlib

import pytest
import torch.distributed as dist
from harness import in_rank

from spawnsafe._upstream import rendezvous_internals, torch_internals


@pytest.mark.linux
def test_both_ways_to_name_a_port_get_the_other_store(monkeypatch):
    module = importlib.import_module("torch.distributed.rendezvous")
    monkeypatch.setattr(module, "_create_c10d_store", lambda host, port, *rest: f"torch's store on {port}")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1234")
    rendezvous_internals.replace_tcp_store(1234, "for {} ranks".format)
    stores = [next(dist.rendezvous(url, 1, 3))[0] for url in ("env://", "tcp://127.0.0.1:1234", "tcp://127.0.0.1:5")]
    assert stores == ["for 3 ranks", "for 3 ranks", "torch's store on 5"]


@pytest.mark.linux
def test_torch_asks_a_listed_group_for_the_rank():
    class Group:
        def rank(self):
            return 1

        def size(self):
            return 2

    def ask():
        torch_internals.set_default_group(torch_internals.list_group(Group(), "gloo", (0, 1)))
        part = torch_internals.list_group(Group(), "nccl", (1, 5))
        return dist.get_rank(), dist.get_world_size(), dist.get_backend(), dist.get_process_group_ranks(part)

    assert in_rank(ask) == (1, 2, "gloo", [1, 5])


@pytest.mark.linux
def test_each_gloo_group_has_a_backend_for_the_cpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def ask():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.new_group([0])
        return [backend.name() for backend in torch_internals.cpu_backends()]

    assert in_rank(ask) == ["gloo", "gloo"]
