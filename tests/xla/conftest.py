import os
from pathlib import Path

import pytest

# Before anything imports torch_xla, here or in a child. These tests never use a TPU, even on a host that has one.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def four_devices(monkeypatch):
    """One process with a thread for each device. Gives the ordinals."""
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    monkeypatch.delenv("TEST_CHIPS", raising=False)
    return [0, 1, 2, 3]


@pytest.fixture
def two_chips(monkeypatch):
    """Two processes with one device each. Gives the ordinals."""
    monkeypatch.setenv("CPU_NUM_DEVICES", "1")
    monkeypatch.setenv("TEST_CHIPS", "2")
    return [0, 1]


@pytest.fixture(params=["four_devices", "two_chips"])
def ordinals(request):
    return request.getfixturevalue(request.param)
