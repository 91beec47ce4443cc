import sys

import pytest

pytest.register_assert_rewrite("harness")

from harness import Programs, fail_on_leaks, own_ranks  # noqa: E402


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


@pytest.fixture(autouse=True)
def no_reducers_of_earlier_tests(monkeypatch):
    monkeypatch.setattr("spawnsafe._pickling.registry._user_reducers", {})


@pytest.fixture(autouse=True)
def no_leaked_ranks():
    yield
    fail_on_leaks(own_ranks)
