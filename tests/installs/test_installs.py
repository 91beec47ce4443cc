"""Each way of installing, into a fresh environment outside the checkout.

That environment borrows torch and the rest from the running one, as a plain entry on its path. Python reads no
.pth file in such an entry, and spawnsafe's own files are left out of it, so they can't stand in.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import REPOSITORY

PROGRAM = """
    import sys, torch, torch.multiprocessing

    if __name__ == "__main__":
        seen = torch.zeros(1).share_memory_()
        torch.multiprocessing.spawn(lambda rank: seen.add_(7))
        assert seen.item() == 7
"""
DIRECT = "import spawnsafe; assert spawnsafe.run(lambda rank: rank + 5) == [5]; print(spawnsafe.__file__)"
LOADED = "import sys; print(sorted(name for name in sys.modules if 'spawnsafe' in name))"
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("borrowed")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "spawnsafe" not in entry.name and entry.name != "__pycache__":
            (folder / entry.name).symlink_to(entry)
    return folder


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """An sdist, and a wheel that is built from it."""
    folder = tmp_path_factory.mktemp("distributions")
    call(sys.executable, "-m", "build", "--outdir", folder, copy_of_source(folder))
    return folder


def copy_of_source(folder):
    return shutil.copytree(REPOSITORY, folder / "source", ignore=NOT_SOURCE)


def git_url(folder):
    source = copy_of_source(folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Source")):
        call("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


WAYS = {
    "wheel": lambda folder, built: [*built().glob("*.whl")],
    "sdist": lambda folder, built: [*built().glob("*.tar.gz")],
    "git": lambda folder, built: [git_url(folder)],
    "editable": lambda folder, built: ["--editable", copy_of_source(folder)],
}


@pytest.mark.parametrize("way", WAYS)
def test_install_launch_and_uninstall(way, borrowed, programs, request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(way)
    venv.create(folder / "env", symlinks=True)
    python, command = folder / "env/bin/python", folder / "env/bin/spawnsafe"
    (site,) = (folder / "env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(f"{borrowed}\n")

    def run(*words, **variables):
        return call(*words, cwd=programs.folder, env=programs.environment(PYTHONPATH="", **variables))

    def pip(*words):
        run(sys.executable, "-m", "pip", "--python", python, *words)

    def assert_absent():
        outcome = run(python, "-c", LOADED, SPAWNSAFE="1")
        assert (outcome.stdout.strip(), outcome.stderr) == ("[]", "")
        run(python, "-c", "import importlib.util; assert not importlib.util.find_spec('spawnsafe')")

    assert_absent()
    pip("install", "--no-deps", *WAYS[way](folder, lambda: request.getfixturevalue("distributions")))

    assert {"spawnsafe.pth", "spawnsafe.start", "_spawnsafe_startup.py"} <= {path.name for path in site.iterdir()}
    package = Path(run(python, "-c", DIRECT).stdout.strip()).parent
    assert package.is_relative_to(folder) and (package / "py.typed").exists()
    run(python, programs.write("main.py", PROGRAM), SPAWNSAFE="1")
    assert "active; SPAWNSAFE is off" in run(command, "doctor").stdout

    pip("uninstall", "--yes", "spawnsafe")
    assert_absent()
    assert not list(site.rglob("*spawnsafe*")) and not command.exists()
