"""`breakpoint()` and `pdb.set_trace()` in ranks and workers."""

import pytest

pytestmark = pytest.mark.linux


def test_ranks_and_a_worker_get_the_terminal_in_turn(on_terminal):
    source = """
        import pdb, torch, spawnsafe

        def work(rank):
            loss = 100 + rank
            breakpoint()
            loss += 10
            loss += 10
            torch.distributed.barrier()
            return loss

        def collate(batch):
            pdb.set_trace()
            return batch

        if __name__ == "__main__":
            print(spawnsafe.run(work, nprocs=2, backend="gloo", warm=True, log_dir="logs"))
            options = {"num_workers": 1, "multiprocessing_context": spawnsafe.get_context()}
            print(list(torch.utils.data.DataLoader([7], collate_fn=collate, **options)))
    """
    job = on_terminal(source)

    def answer(command, prompt):
        job.sendline(command)
        job.expect_exact(f"[{prompt}] (Pdb) ")
        assert "(Pdb)" not in job.before
        return job.before

    job.expect(r"\[rank (\d)\] \(Pdb\) ")
    first, second = int(job.match[1]), 1 - int(job.match[1])
    assert f"10{first}" in answer("p loss", f"rank {first}")
    answer("until 9", f"rank {first}")
    assert f"12{first}" in answer("p loss", f"rank {first}")
    # This step waits for the other rank, which therefore gets its turn.
    assert f"rank {second} has stopped" in answer("next", f"rank {second}")
    answer("continue", f"rank {first}")
    assert "[120, 121]" in answer("continue", "worker 0")
    answer("batch.append(8)", "worker 0")
    job.sendline("continue")
    assert "[[7, 8]]" in job.read() and job.wait() == 0


def test_without_a_terminal_it_says_so_once_and_goes_on(programs):
    source = """
        import os, spawnsafe

        def work(rank):
            for _ in range(3):
                breakpoint()
            os.environ["PYTHONBREAKPOINT"] = "0"
            breakpoint()
            print("went on")

        spawnsafe.start_processes(work, start_method="fork")
    """
    outcome = programs.script(source)
    assert outcome.out == "went on\n" and outcome.err.count("no terminal") == 1
    assert "rank 0 goes on past the breakpoint at" in outcome.err and "main.py:6" in outcome.err
