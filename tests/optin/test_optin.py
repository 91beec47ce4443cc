"""SPAWNSAFE=1 and `install()`. The frameworks are in tests/frameworks, and torch_xla in tests/xla."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import REPOSITORY

import spawnsafe

ON = {"SPAWNSAFE": "1"}
LIGHTNING = "pytorch_lightning.strategies.launchers.multiprocessing"
STARTUP = REPOSITORY / "spawnsafe/_optin/startup"
# An editable install's finder has our name in its own, and is not ours.
LOADED = "import sys; print(*sorted(n for n in sys.modules if n.startswith(('spawnsafe', '_spawnsafe', 'torch'))))"


def test_the_installed_start_up_files_are_the_present_ones():
    """An editable install holds copies of them, which the tests below run. If this fails, install again."""
    for source in filter(Path.is_file, STARTUP.iterdir()):
        assert Path(sysconfig.get_path("purelib"), source.name).read_text() == source.read_text()


@pytest.mark.parametrize("value", ["1", "true", " YES ", "On\r"])
def test_these_values_switch_it_on_without_importing_torch(programs, value):
    outcome = programs.python("-c", LOADED, env={"SPAWNSAFE": value}).succeeded()
    assert "spawnsafe._optin" in outcome.out.split()
    assert "torch" not in outcome.out.split() and outcome.err == ""


@pytest.mark.parametrize("value", [None, "", " ", "0", "False", " no", "OFF"])
def test_these_values_load_one_tiny_module_at_most(programs, value):
    outcome = programs.python("-c", LOADED, env={} if value is None else {"SPAWNSAFE": value}).succeeded()
    assert set(outcome.out.split()) <= {"_spawnsafe_startup"} and outcome.err == ""


@pytest.mark.parametrize("value", ["2", "two\nlines", os.fsdecode(b"\xff")])
def test_another_value_gets_one_line_however_many_pythons_start(programs, value):
    nested = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {LOADED!r}], check=True)"
    outcome = programs.python("-c", nested, env={"SPAWNSAFE": value}).succeeded()
    (line,) = outcome.err.splitlines()
    assert f"SPAWNSAFE={value!a}" in line
    assert "spawnsafe._optin" not in outcome.out


def test_a_bad_value_and_a_full_stderr_do_not_stop_the_interpreter(programs):
    with open("/dev/full", "wb") as full:
        assert programs.start("-c", "pass", env={"SPAWNSAFE": "maybe"}, stderr=full).wait(60) == 0


def test_the_start_file_names_a_function_that_switches_it_on(programs):
    """As Python 3.15 uses it, in place of the .pth line."""
    entry = (STARTUP / "spawnsafe.start").read_text().strip()
    program = f"import os, pkgutil; os.environ['SPAWNSAFE'] = '1'; pkgutil.resolve_name({entry!r})(); {LOADED}"
    assert "spawnsafe._optin" in programs.python("-c", program).succeeded().out.split()


def test_an_unchanged_program_gets_every_patch(programs):
    source = """
        import importlib, multiprocessing, traceback, warnings

        spawn = importlib.import_module("torch.multiprocessing").spawn
        import torch
        from torch.multiprocessing import start_processes

        if __name__ == "__main__":
            seen, double = torch.zeros(2).share_memory_(), lambda value: 2 * value
            spawn(lambda rank: seen[0].add_(double(1)))
            try:
                start_processes(lambda rank: seen[1].add_(double(2)) / {}["key"], start_method="fork")
            except torch.multiprocessing.ProcessRaisedException as error:
                assert isinstance(error.__cause__, KeyError)
                files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
                assert files[0] == __file__ and len(files) <= 3, files
            assert seen.tolist() == [2, 4]

            loader = torch.utils.data.DataLoader([3], collate_fn=double, num_workers=1, multiprocessing_context="spawn")
            assert list(loader) == [[3, 3]]

            with warnings.catch_warnings(record=True) as caught:
                torch.save({"double": double}, "state.pt")
            assert [warning.category.__name__ for warning in caught] == ["SpawnSafeWarning"]
            assert torch.load("state.pt", weights_only=False)["double"](4) == 8

            for module in (multiprocessing, torch.serialization):
                assert module.__loader__ is module.__spec__.loader
                assert type(module.__loader__) is importlib.machinery.SourceFileLoader
    """
    programs.script(source, env={**ON, "SPAWNSAFE_FORK": "never"})


def test_install_reaches_earlier_imports_and_uninstall_restores_everything(programs):
    programs.script("""
        import multiprocessing.context, multiprocessing.reduction, pickle, sys
        import pytest, spawnsafe, torch
        from torch import save
        from torch.multiprocessing import start_processes

        def state():
            mp = multiprocessing
            owners = [torch, torch.serialization, torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]]
            owners += [mp.context.SpawnProcess, mp.context.ForkServerProcess, mp.reduction.ForkingPickler]
            names = ("save", "spawn", "start_processes", "_Popen", "dumps", "reducer_override")
            patched = [vars(owner).get(name) for owner in owners for name in names]
            return patched, save, start_processes, [*sys.meta_path]

        def main():
            before = state()
            spawnsafe.uninstall()
            spawnsafe.install()
            once = state()
            spawnsafe.install()
            assert state() == once != before

            seen = torch.zeros(1)
            start_processes(lambda rank: seen.add_(1))
            assert seen.item() == 1
            with pytest.warns(spawnsafe.SpawnSafeWarning):
                save(lambda: 1, "function.pt")
            assert pickle.loads(pickle.dumps(save)) is save
            with pytest.raises(TypeError, match="missing 1 required"):
                start_processes()
            with pytest.raises(ValueError, match="cannot find context"):
                start_processes(print, start_method="teleport")

            kept = torch.save
            spawnsafe.uninstall()
            assert state() == before
            with pytest.raises((AttributeError, pickle.PicklingError)):
                kept(lambda: 1, "function.pt")
            spawnsafe.install()
            assert torch.save is not before[1]

        if __name__ == "__main__":
            main()
    """)


def test_plain_processes_need_no_torch_and_hand_the_opt_in_down(programs):
    programs.script("""
        import multiprocessing, sys
        import spawnsafe

        def child(answer):
            assert "spawnsafe._optin" in sys.modules and "torch" not in sys.modules
            sys.exit(answer())

        if __name__ == "__main__":
            spawnsafe.install()
            process = multiprocessing.get_context("spawn").Process(target=child, args=(lambda: 42,))
            process.start()
            process.join()
            assert process.exitcode == 42 and "torch" not in sys.modules
    """)


@pytest.mark.parametrize(
    ("change", "flags"),
    [("start_method=", ()), ("_prctl_pr_set_pdeathsig", ("-W", "error::UserWarning"))],
    ids=["a parameter, renamed", "a private name, renamed, with warnings as errors"],
)
def test_an_unrecognised_launcher_is_mentioned_once_and_keeps_working(programs, change, flags):
    """The real torch, with its launcher edited as a later release might. The rank imports it too."""
    real = Path(importlib.util.find_spec("torch").origin).parent
    package = programs.folder / "torch/multiprocessing"
    package.mkdir(parents=True)
    for source, copy, own in (
        (real, package.parent, "multiprocessing"),
        (real / "multiprocessing", package, "spawn.py"),
    ):
        for entry in source.iterdir():
            if entry.name not in (own, "__pycache__"):
                (copy / entry.name).symlink_to(entry)
    launcher = (real / "multiprocessing/spawn.py").read_text()
    if change == "start_method=":
        launcher = launcher.replace("start_method", "method")
    else:
        launcher = launcher.replace(f"import {change}", f"import {change} as prctl").replace(f"{change}(", "prctl(")
    (package / "spawn.py").write_text(launcher)
    source = """
        import torch.multiprocessing

        if __name__ == "__main__":
            torch.multiprocessing.spawn(print, ("ran",))
    """
    outcome = programs.python(*flags, programs.write("main.py", source), env=ON).succeeded()
    assert outcome.out == "0 ran\n"
    assert outcome.err.count("does not recognise") == 1


def test_a_torch_xla_without_the_known_launcher_is_mentioned(programs):
    programs.write("torch_xla/__init__.py", "")
    outcome = programs.python("-c", "import torch_xla", env=ON).succeeded()
    assert outcome.err.count("does not recognise") == 1 and "torch_xla" in outcome.err


@pytest.mark.parametrize("module", ["spawnsafe._optin", "spawnsafe._parent.multiprocessing_patches"])
def test_a_fault_in_the_set_up_costs_one_line_and_leaves_the_program_as_stock(programs, module):
    """One of our modules fails to import, as in a damaged installation: at start-up, or for a later patch."""
    source = f"""
        import os, subprocess, sys
        sys.modules[{module!r}] = None
        os.environ["SPAWNSAFE"] = "1"
        __import__("_spawnsafe_startup").start()
        import multiprocessing
        assert not any("spawnsafe._base.import_hooks" in str(finder) for finder in sys.meta_path)
        subprocess.run([sys.executable, "-c", {LOADED!r}], check=True)
    """
    outcome = programs.script(source)
    (line,) = outcome.err.splitlines()
    assert module in line and line.endswith("staying off")
    assert "spawnsafe._optin" not in outcome.out


def test_a_framework_without_the_known_launcher_gets_one_line_each(programs):
    programs.write("accelerate/launchers.py", "def notebook_launcher(function, args, num_processes): ...")
    programs.write(f"{LIGHTNING.replace('.', '/')}.py", "class _MultiProcessingLauncher: ...")
    for package in ("accelerate", "pytorch_lightning"):
        programs.write(f"{package}/__init__.py", "")
    outcome = programs.python("-c", f"import accelerate.launchers, {LIGHTNING}", env=ON).succeeded()
    first, second = outcome.err.splitlines()
    assert "accelerate: spawnsafe does not recognise" in first
    assert "pytorch_lightning: spawnsafe does not recognise" in second


def test_importing_spawnsafe_imports_neither_torch_nor_torch_xla():
    program = "import spawnsafe, spawnsafe.xla, sys; sys.exit(any(name.startswith('torch') for name in sys.modules))"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize("launcher", [spawnsafe.xla.spawn, spawnsafe.xla.launch, spawnsafe.xla.run])
def test_without_torch_xla_the_error_names_the_extra(monkeypatch, launcher):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(ModuleNotFoundError, match=r"spawnsafe\[tpu\].*spawnsafe\[xla\]"):
        launcher(print)


def test_the_workers_switch_moves_only_loaders_without_a_context(programs):
    programs.write(
        "main.py",
        """
        import multiprocessing, threading, spawnsafe
        from torch.utils.data import DataLoader

        threading._only_in_a_fork = True if __name__ == "__main__" else None

        def is_forked(**options):
            (mark,) = DataLoader([0], num_workers=1, collate_fn=lambda _: threading._only_in_a_fork, **options)
            return mark

        if __name__ == "__main__":
            assert not is_forked() and DataLoader([0]).multiprocessing_context is None
            assert [*DataLoader([0], multiprocessing_context=DataLoader([0], num_workers=1).multiprocessing_context)]
            if "fork" in multiprocessing.get_all_start_methods():
                assert is_forked(multiprocessing_context="fork")
            spawnsafe.uninstall()
            assert DataLoader([0], num_workers=1).multiprocessing_context is None
            spawnsafe.install(workers=True)
            assert not is_forked()
        """,
    )
    programs.python("-m", "spawnsafe", "run", "--workers", "main.py").succeeded()
