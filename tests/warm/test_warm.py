"""Warm ranks can't be told from spawned ones."""

import os
import random
import subprocess
import sys

import numpy as np
import psutil
import torch
from harness import fail_on_leaks, in_rank

import spawnsafe
from spawnsafe._platform import system
from spawnsafe._warm import variables


def test_rank_gets_this_launchs_surroundings(tmp_path, monkeypatch, capfd):
    def surroundings():
        print("from the rank", flush=True)
        return os.getppid(), (os.environ.get("TRIAL"), os.getcwd(), sys.argv, sys.path)

    helper, _ = in_rank(surroundings)
    capfd.readouterr()
    monkeypatch.setenv("TRIAL", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sweep.py", "--trial=2"])
    same_helper, seen = in_rank(surroundings)
    assert same_helper == helper != os.getpid()
    assert seen == ("2", str(tmp_path), sys.argv, [entry or seen[3][index] for index, entry in enumerate(sys.path)])
    assert capfd.readouterr().out == "from the rank\n"
    monkeypatch.delenv("TRIAL")
    assert in_rank(surroundings)[1][0] is None


def test_ranks_have_their_own_random_streams():
    draw = lambda rank: (torch.rand(1).item(), np.random.rand(), random.random())
    draws = [*spawnsafe.run(draw, nprocs=2, warm=True), *spawnsafe.run(draw, warm=True)]
    assert len({number for numbers in draws for number in numbers}) == 9


def test_helpers_follow_the_program(programs):
    programs.write("site-packages/steady.py", "import os\nLEVEL, IMPORTED_BY = os.environ.get('LEVEL'), os.getpid()\n")
    programs.write(
        "site-packages/restless.py",
        "import threading, time\nthreading.Thread(target=time.sleep, args=(99,), name='beacon', daemon=True).start()\n",
    )
    programs.write("mine.py", "import steady\nVERSION = 1\n")
    programs.script("""
        import atexit, multiprocessing, os, pathlib, signal, sys, time
        sys.dont_write_bytecode = True
        sys.path.append(os.path.abspath("site-packages"))
        import mine, pytest, torch, spawnsafe

        def look(rank):
            atexit.register(pathlib.Path("exited").touch)
            assert mine.steady.IMPORTED_BY == os.getppid()
            return os.getppid(), mine.VERSION, mine.steady.LEVEL, torch.get_num_threads()

        def outlive_the_helper(rank):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(0.5)
            return "finished"

        if __name__ == "__main__":
            launch = lambda fn=look: spawnsafe.run(fn, warm=True)[0]
            first = launch()
            assert os.path.exists("exited")
            pathlib.Path("mine.py").write_text("import steady\\nVERSION = 22\\n")
            assert launch() == (first[0], 22, *first[2:])

            os.environ.update(LEVEL="high", OMP_NUM_THREADS="1")
            second = launch()
            assert second[0] != first[0] and second[2:] == ("high", 1)

            assert launch(outlive_the_helper) == "finished"
            assert launch()[0] != second[0]

            import restless
            with pytest.warns(spawnsafe.SpawnSafeWarning, match="importing restless leaves thread 'beacon'"):
                assert launch(lambda rank: os.getppid()) == os.getpid()
    """)


def test_helper_ends_with_a_parent_that_is_killed(programs):
    source = "import os, time, spawnsafe; print(*spawnsafe.run(lambda rank: os.getppid(), warm=True)); time.sleep(99)"
    with programs.start("-u", "-c", source, stdout=subprocess.PIPE) as parent:
        helper = psutil.Process(int(parent.stdout.readline()))
        assert helper.ppid() == parent.pid
        parent.kill()
    fail_on_leaks(lambda: [helper] * system.is_alive(helper))


def test_a_scan_of_the_environment_does_not_count_as_reading_it():
    with variables.recording() as names:
        os.environ.copy(), os.getenv("ASKED_FOR")
    assert names == {"ASKED_FOR"}
