import socket
import subprocess

from harness import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "multinode.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_nodes_meet_and_train_one_model(programs):
    job = (EXAMPLE, "--nodes", 2, "--endpoint", f"127.0.0.1:{free_port()}")
    # Two nodes on one machine can't share a GPU. Elastic leaves a folder of logs in TMPDIR.
    env = {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(programs.folder)}
    log = programs.folder / "first.log"
    with log.open("w") as file:
        first = programs.start(*job, "--node-rank", 0, env=env, stdout=file, stderr=subprocess.STDOUT)
    try:
        second = programs.python(*job, "--node-rank", 1, env=env).succeeded()
        assert first.wait(timeout=20) == 0, log.read_text()
    finally:
        first.kill()
        first.wait()
    assert "rank 0 of 2: y = 3.00 x + 1.00" in log.read_text()
    assert "rank 1 of 2: y = 3.00 x + 1.00" in second.out


def test_a_node_outside_the_job_is_refused_before_it_waits_for_the_others(programs):
    outcome = programs.python(EXAMPLE, "--nodes", 2, "--node-rank", 2)
    assert outcome.code == 2
    assert "less than --nodes" in outcome.err
