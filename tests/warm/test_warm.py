"""Warm children can't be told from spawned ones."""

import ctypes
import os
import random
import subprocess
import zipfile

import numpy as np
import psutil
import pytest
import torch
from harness import fail_on_leaks, in_rank, warm_processes

import spawnsafe
from spawnsafe._platform import system
from spawnsafe._warm import inputs


def install(programs, name, files, from_index=True):
    """Build a wheel, and have pip install it into the test's site-packages: by its name, or else by its path."""
    info = f"{name}-1.0.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(wheel := programs.folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        for path, text in {**files, f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}.items():
            archive.writestr(path, text)
    source = ["--find-links", programs.folder, name] if from_index else [wheel]
    programs.python("-m", "pip", "install", "--no-index", "--target", "site-packages", *source).succeeded()
    return {"PYTHONPATH": os.pathsep.join([str(programs.folder / "site-packages"), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.linux
def test_rank_gets_this_launchs_surroundings(tmp_path, monkeypatch, capfd):
    def surroundings():
        print("from the rank", flush=True)
        return os.getppid(), os.environ.get("TRIAL"), os.environ.get("SET_NATIVELY"), os.getcwd()

    in_rank(surroundings)
    server = warm_processes()
    capfd.readouterr()
    monkeypatch.setenv("TRIAL", "2")
    monkeypatch.chdir(tmp_path)
    ctypes.CDLL(None).setenv(b"SET_NATIVELY", b"yes", 1)  # as TorchTPU does
    try:
        assert in_rank(surroundings) == (os.getpid(), "2", "yes", str(tmp_path))
    finally:
        os.unsetenv("SET_NATIVELY")
    assert capfd.readouterr().out == "from the rank\n"
    monkeypatch.delenv("TRIAL")
    assert in_rank(surroundings)[1:3] == (None, None)
    assert warm_processes() == server != []


def test_ranks_have_their_own_random_streams():
    draw = lambda rank: (torch.rand(1).item(), np.random.rand(), random.random())
    draws = [*spawnsafe.run(draw, nprocs=2, warm=True), *spawnsafe.run(draw, warm=True)]
    assert len({number for numbers in draws for number in numbers}) == 9


@pytest.mark.linux
def test_the_server_follows_the_program(programs):
    steady = "import os\nLEVEL, IMPORTED_BY = os.environ.get('LEVEL'), os.getpid()\n"
    env = install(programs, "steady", {"steady.py": steady, "later.py": steady})
    programs.write("mine.py", "import steady\nVERSION = 1\n")
    source = """
        import atexit, os, pathlib, sys
        sys.dont_write_bytecode = True
        import mine, psutil, torch, spawnsafe

        def look(rank):
            atexit.register(pathlib.Path("exited").touch)
            assert mine.steady.IMPORTED_BY != os.getpid()
            return mine.steady.IMPORTED_BY, mine.VERSION, mine.steady.LEVEL, torch.get_num_threads()

        def outlive_the_server(rank):
            psutil.Process(mine.steady.IMPORTED_BY).kill()
            return "finished"

        if __name__ == "__main__":
            launch = lambda fn=look: spawnsafe.run(fn, warm=True)[0]
            first = launch()
            assert os.path.exists("exited")
            pathlib.Path("mine.py").write_text("import steady\\nVERSION = 22\\n")
            assert launch() == (first[0], 22, *first[2:])
            import later
            assert launch(lambda rank: later.IMPORTED_BY) == first[0]

            os.environ.update(LEVEL="high", OMP_NUM_THREADS="1")
            second = launch()
            assert second[0] != first[0] and second[2:] == ("high", 1)

            assert launch(outlive_the_server) == "finished"
            assert launch()[0] != second[0]
    """
    programs.script(source, env=env)


PROJECT = """
import argparse, os, pathlib, random, numpy
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
LR, CONFIG, IMPORTED_BY = parser.parse_args().lr, pathlib.Path("config.txt").read_text(), os.getpid()
UNSEEDED = numpy.random.default_rng(), numpy.random.RandomState(), random.Random()
SEEDED = numpy.random.default_rng(2**100), numpy.random.RandomState(1), random.Random(1)
"""


@pytest.mark.linux
def test_an_installed_projects_import_is_not_frozen(programs):
    install(programs, "local", {"local.py": "import uuid\nRUN = uuid.uuid4()\n"}, from_index=False)
    files = {
        "project.py": PROJECT,
        "seeding.py": "import random, numpy, torch\nrandom.seed(1), numpy.random.seed(1), torch.manual_seed(1)\n",
    }
    source = """
        import os, pathlib, random, sys
        import local, numpy, project, seeding, torch, spawnsafe

        def draw(*generators):
            return [generator.random() for generator in generators]

        def look(rank):
            assert project.IMPORTED_BY != os.getpid()
            seeded = [*draw(*project.SEEDED, random, numpy.random), torch.rand(1).item()]
            return (project.LR, project.CONFIG, seeded), [local.RUN, *draw(*project.UNSEEDED)]

        if __name__ == "__main__":
            seeded = [*draw(*project.SEEDED, random, numpy.random), torch.rand(1).item()]

            def check(lr, config):
                (first, own), (second, others) = spawnsafe.run(look, nprocs=2, warm=True)
                assert first == second == (lr, config, seeded), (first, second, seeded)
                assert len({*own, *others}) == 8, (own, others)

            check(0.5, "old")
            pathlib.Path("config.txt").write_text("new")
            check(0.5, "new")
            sys.argv[2] = "0.25"
            check(0.25, "new")
    """
    programs.write("config.txt", "old")
    programs.script(source, "--lr", "0.5", env=install(programs, "project", files))


@pytest.mark.linux
def test_imports_that_each_child_must_make_for_itself(programs):
    mark = "import os\nIMPORTED_BY = os.getpid()\n"
    files = {
        "restless.py": f"{mark}import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
        "reader.py": f"{mark}FILE = open(__file__)",
        "ranked.py": f"{mark}RANK = os.environ.get('RANK')",
        # It is loaded as TorchTPU is, by `import torch`, and reads its rank once.
        "device.py": f"{mark}print(IMPORTED_BY, file=open('device.log', 'a'), flush=True)\n"
        "def load():\n    global RANK\n    RANK = os.environ.get('RANK')",
        "uses_device.py": f"{mark}import device",
        "odd-1.0.dist-info/entry_points.txt": "[torch.backends]\ndevice = device:load\n",
    }
    source = """
        import os, pathlib, sys, warnings
        import torch, device, ranked, reader, restless, uses_device, spawnsafe

        def look(rank):
            assert {each.IMPORTED_BY for each in (device, ranked, reader, restless, uses_device)} == {os.getpid()}
            assert device.RANK == ranked.RANK == str(rank) and "spawnsafe-warm" in sys.orig_argv
            return os.getpid()

        if __name__ == "__main__":
            warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
            ranks = spawnsafe.run(look, nprocs=2, warm=True, backend="gloo")
            assert set(map(int, pathlib.Path("device.log").read_text().split())) == {os.getpid(), *ranks}
    """
    programs.script(source, env=install(programs, "odd", files))


@pytest.mark.linux
def test_a_start_is_cold_if_torchs_own_import_rules_out_fork(programs):
    programs.write(
        "startup/sitecustomize.py",
        "import threading\nthreading.Thread(target=threading.Event().wait, name='beacon', daemon=True).start()",
    )
    source = """
        import sys, pytest, spawnsafe
        with pytest.warns(spawnsafe.SpawnSafeWarning, match="leaves thread 'beacon'"):
            assert spawnsafe.run(lambda rank: "spawnsafe-warm" in sys.orig_argv, warm=True) == [False]
    """
    programs.script(source, env={"PYTHONPATH": str(programs.folder / "startup")})


def test_spares_import_ahead_of_need_and_take_on_the_moment(programs):
    programs.script("""
        import os, time, psutil, torch, spawnsafe
        from spawnsafe._warm import client
        from spawnsafe._warm.spares import Spares

        class Facts(torch.utils.data.Dataset):
            shared = torch.zeros(2)

            def __len__(self):
                return 2

            def __getitem__(self, index):
                self.counter[index] += 1
                return os.getpid(), os.environ["EPOCH"], os.getcwd(), self.scale(index)

        def waiting():
            return {spare.child.popen.pid for spare in client._client.source._spares}

        if __name__ == "__main__":
            client._new_source = lambda: (Spares(), None)  # as on Windows and macOS
            facts = Facts()
            facts.counter = torch.zeros(2).share_memory_()
            loader = torch.utils.data.DataLoader(
                facts, None, num_workers=2, multiprocessing_context=spawnsafe.get_context()
            )
            spares = None
            for epoch in "01":
                os.mkdir(epoch), os.chdir(epoch)
                os.environ["EPOCH"], facts.scale = epoch, lambda index, epoch=int(epoch): index * epoch
                pids, *seen = zip(*loader)
                assert seen == [(epoch, epoch), (os.getcwd(),) * 2, (0, int(epoch))], seen
                assert spares in (None, set(pids))
                while len(spares := waiting()) < 2:
                    time.sleep(0.05)
            assert facts.counter.tolist() == [2, 2]

            psutil.Process(min(spares)).kill()
            os.environ["OMP_NUM_THREADS"] = "1"
            look = lambda rank: (os.getpid() in spares, torch.get_num_threads())
            assert spawnsafe.run(look, nprocs=2, warm=True) == [(False, 1)] * 2
    """)


@pytest.mark.linux
def test_the_server_ends_with_a_parent_that_is_killed(programs):
    source = "import time, spawnsafe; print(spawnsafe.run(lambda rank: 0, warm=True)); time.sleep(99)"
    with programs.start("-u", "-c", source, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (server,) = [child for child in psutil.Process(parent.pid).children() if "spawnsafe-warm" in child.cmdline()]
        parent.kill()
    fail_on_leaks(lambda: [server] * system.is_alive(server))


@pytest.mark.linux
def test_the_server_learns_what_ranks_import_late(programs):
    mark = "import os\nIMPORTED_BY = os.getpid()\n"
    files = {"lazy/__init__.py": "", "lazy/part.py": mark, "lazy/tuned.py": f"{mark}LEVEL = os.environ.get('LEVEL')"}
    source = """
        import os, sys, lazy, spawnsafe

        def late(rank):
            import lazy.part, whole
            return lazy.part.IMPORTED_BY == os.getpid(), whole.IMPORTED_BY == os.getpid()

        def tune(rank):
            os.environ["LEVEL"] = str(rank)
            import lazy.tuned
            return lazy.tuned.LEVEL

        if __name__ == "__main__":
            assert [spawnsafe.run(late, warm=True) for _ in range(2)] == [[(True, True)], [(False, True)]]
            assert [spawnsafe.run(tune, nprocs=2, warm=True) for _ in range(3)] == [["0", "1"]] * 3
    """
    programs.script(source, env=install(programs, "lazy", files | {"whole.py": mark}))


@pytest.mark.linux
def test_what_torch_takes_from_pythonpath_keeps_the_start_warm(programs):
    programs.write("extra/dill.py", "VERSION = 1\nextend = lambda use_dill=True: None\n")  # torch looks for it
    source = """
        import multiprocessing, os, pathlib, sys, warnings
        sys.dont_write_bytecode = True
        import dill, torch, spawnsafe

        def look(rank):
            with multiprocessing.Pool(1) as pool:
                return dill.VERSION, pool.apply(is_warm), is_warm()

        def is_warm():
            return "spawnsafe-warm" in sys.orig_argv

        if __name__ == "__main__":
            warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
            assert spawnsafe.run(look, warm=True) == [(1, True, True)]
            pathlib.Path(dill.__file__).write_text("VERSION = 22\\nextend = lambda use_dill=True: None\\n")
            assert spawnsafe.run(lambda rank: sys.modules["dill"].VERSION, warm=True, inherit=False) == [22]
    """
    programs.script(source, env={"PYTHONPATH": str(programs.folder / "extra")})


def test_a_scan_of_the_environment_does_not_count_as_reading_it():
    with inputs.recording_variables() as names:
        os.environ.copy(), os.getenv("ASKED_FOR")
    assert names == {"ASKED_FOR"}


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch loads no backends")
def test_a_devices_backend_is_loaded_in_each_rank_and_never_ahead_of_need(programs):
    programs.write("site/chip-1.0.dist-info/METADATA", "Name: chip\nVersion: 1.0\n")
    programs.write("site/chip-1.0.dist-info/entry_points.txt", "[torch.backends]\nchip = chip:load\n")
    programs.write("site/chip.py", "import os\nSEEN = os.getpid(), os.environ.get('CHIP_RANK')\nload = lambda: None")
    path = os.pathsep.join(filter(None, [str(programs.folder / "site"), os.environ.get("PYTHONPATH")]))
    source = """
        import os, sys, torch, spawnsafe

        def work(rank):
            return sys.modules["chip"].SEEN == (os.getpid(), "7"), "spawnsafe-warm" in sys.orig_argv

        if __name__ == "__main__":
            os.environ["CHIP_RANK"] = "7"
            assert spawnsafe.run(work, nprocs=2, warm=True) == [(True, sys.platform == "linux")] * 2
    """
    programs.script(source, env={"PYTHONPATH": path})
