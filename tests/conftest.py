import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402
from harness import Programs, fail_on_leaks, own_ranks  # noqa: E402

import spawnsafe  # noqa: E402

# These would change what the tests' programs do or print.
CALLERS_SETTINGS = ("SPAWNSAFE", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "PYTHONWARNINGS", "PYTHONOPTIMIZE")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start the ranks of `in_rank` cold, as a default launch does")


def pytest_configure(config):
    harness.cold = config.getoption("cold")
    spawnsafe.uninstall()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    for name in [name for name in os.environ if name.startswith(CALLERS_SETTINGS)]:
        del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Put tests that start a fresh interpreter in the second tier: each `import torch` takes two seconds."""
    for item in items:
        if "programs" in item.fixturenames and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("linux") and sys.platform != "linux":
            item.add_marker(pytest.mark.skip("needs Linux, fork or gloo"))


@pytest.fixture
def programs(tmp_path):
    """Runs Python programs in a folder of their own, and fails the test if one leaves a process behind."""
    runner = Programs(tmp_path)
    yield runner
    fail_on_leaks(runner.alive)


@pytest.fixture
def temporary_folder(monkeypatch, tmp_path_factory):
    """Gives this process and its children an empty folder for temporary files, with a path that is short enough."""
    tmp_path_factory.getbasetemp()  # or pytest would make its own folder inside this one
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.fixture(autouse=True)
def no_reducers_of_earlier_tests(monkeypatch):
    monkeypatch.setattr("spawnsafe._pickling.registry._user_reducers", {})


@pytest.fixture(autouse=True)
def no_seed_of_earlier_tests():
    """Children continue the streams of a parent that has been seeded."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.cuda._lazy_seed_tracker.manual_seed_all_cb = None
    if numpy := sys.modules.get("numpy.random"):
        numpy.set_bit_generator(numpy.MT19937())


@pytest.fixture(autouse=True)
def no_leaked_ranks():
    yield
    fail_on_leaks(own_ranks)
