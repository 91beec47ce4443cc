"""Older torch wheels bring an OpenMP runtime that can't be paused, which rules out the fork fallback."""

import pytest
import torch  # noqa: F401  # loads its runtime

from spawnsafe._platform import linux

CAN_PAUSE = not linux.pause_openmp()
needs_pause = pytest.mark.skipif(not CAN_PAUSE, reason="this torch's OpenMP runtime can't be paused")
