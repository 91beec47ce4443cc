"""More than one machine is the job of torch's elastic launcher. Here its nodes meet on loopback."""

import json

NODE = """
    import json, os, pathlib, signal, sys
    import torch, torch.distributed as dist
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    def make_training(node, weigh):
        def train():
            dist.init_process_group("gloo")
            dist.barrier()
            if node == 1 and not pathlib.Path("killed").exists():
                pathlib.Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            total = torch.tensor(weigh(node))
            dist.all_reduce(total)
            dist.destroy_process_group()
            return {"total": total.item(), "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"])}

        return train

    if __name__ == "__main__":
        node, port = map(int, sys.argv[1:])
        config = LaunchConfig(
            min_nodes=2,
            max_nodes=2,
            nproc_per_node=1,
            run_id="loopback",
            rdzv_backend="c10d",
            rdzv_endpoint=f"127.0.0.1:{port}",
            rdzv_configs={"is_host": node == 0},
            local_addr="127.0.0.1",
            max_restarts=2,
        )
        results = elastic_launch(config, make_training(node, lambda node: 10 ** node))()
        pathlib.Path(f"node{node}.json").write_text(json.dumps(results))
"""


def test_two_nodes_run_a_closure_and_restart_after_a_killed_rank(programs, port):
    script = programs.write("node.py", NODE)
    # With the rendezvous's store shared, gloo reads the dead rank's address after the restart.
    variables = {"SPAWNSAFE": "1", "SPAWNSAFE_FORK": "never", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    nodes = [programs.start(script, node, port, env=variables) for node in (0, 1)]
    try:
        assert [node.wait(150) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    first, second = (json.loads((programs.folder / f"node{node}.json").read_text()) for node in (0, 1))
    assert {rank: result["total"] for rank, result in (first | second).items()} == {"0": 11, "1": 11}
    assert [result["restarts"] for result in second.values()] == [1]


def test_check_stops_an_elastic_agent_at_its_launch(programs, port):
    script = programs.write("node.py", NODE.replace("_nodes=2", "_nodes=1"))
    outcome = programs.python("-m", "spawnsafe", "check", "--strict", script, 0, port)
    assert outcome.code == 1 and "The launch can run" in outcome.out, outcome.err
    assert not (programs.folder / "node0.json").exists()


def test_torchrun_ranks_give_lambdas_to_their_loader_workers(programs, port):
    source = """
        import pathlib, torch, torch.distributed as dist
        from torch.utils.data import DataLoader

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            rank = dist.get_rank()
            collate = lambda items: torch.tensor(items) * (rank + 1)
            loader = DataLoader([7], collate_fn=collate, num_workers=1, multiprocessing_context="spawn")
            (batch,) = loader
            dist.all_reduce(batch)
            pathlib.Path(f"rank{rank}.txt").write_text(str(batch.item()))
            dist.destroy_process_group()
    """
    where = ("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", *where)
    programs.python("-m", "spawnsafe", "run", *torchrun, programs.write("main.py", source)).succeeded()
    assert [path.read_text() for path in programs.folder.glob("rank*.txt")] == ["21", "21"]
