"""The files that ranks and their descendants leave when they are killed."""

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


def remove(folder: str, pids: set[int], tell_tracker: bool) -> None:
    """`tell_tracker` spares the user a warning about leaked semaphores from this process's tracker."""
    prefix = settings(folder)["semprefix"][1:]
    for semaphore in Path("/dev/shm").glob(f"sem.{prefix}-*"):
        with contextlib.suppress(OSError):
            semaphore.unlink()
        if tell_tracker:
            name = f"/{semaphore.name.removeprefix('sem.')}"
            resource_tracker.register(name, "semaphore")  # it complains about a name that it doesn't know
            resource_tracker.unregister(name, "semaphore")
    for block in Path("/dev/shm").glob("torch_*_*"):
        with contextlib.suppress(OSError, ValueError):
            if int(block.name.split("_")[1]) in pids and _is_half_made(block):
                block.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _is_half_made(block: Path) -> bool:
    """torch unlinks a block before it writes to it, or else starts it with a count of its users."""
    with block.open("rb") as file:
        return not any(file.read(64))
