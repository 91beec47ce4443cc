"""Whether SPAWNSAFE=1 has any effect in this installation."""

from __future__ import annotations

import os
import subprocess
import sys

FIX = "Install spawnsafe with pip into this environment; a copy on PYTHONPATH or from --target has no hook."


def is_active() -> bool:
    probe = [sys.executable, "-c", "import sys; sys.exit('spawnsafe._optin' not in sys.modules)"]
    return subprocess.run(probe, env={**os.environ, "SPAWNSAFE": "1"}, stdin=subprocess.DEVNULL).returncode == 0
