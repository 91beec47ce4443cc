"""The files that ranks leave when they are killed. Both kinds carry the name of the launch's folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from multiprocessing import resource_tracker
from pathlib import Path


def settings(folder: str) -> dict[str, str]:
    """What makes multiprocessing, in a rank and below it, put its files where `remove` finds them."""
    # macOS allows a semaphore's name 31 characters, of which multiprocessing takes 9.
    return {"tempdir": folder, "semprefix": f"/mp-{os.path.basename(folder)[-8:]}"}


def remove(folder: str, tell_tracker: bool) -> None:
    """`tell_tracker` spares the user a warning about leaked semaphores from this process's tracker."""
    prefix = settings(folder)["semprefix"][1:]
    for semaphore in Path("/dev/shm").glob(f"sem.{prefix}-*"):
        with contextlib.suppress(OSError):
            semaphore.unlink()
        if tell_tracker:
            name = f"/{semaphore.name.removeprefix('sem.')}"
            resource_tracker.register(name, "semaphore")  # it complains about a name that it doesn't know
            resource_tracker.unregister(name, "semaphore")
    shutil.rmtree(folder, ignore_errors=True)
