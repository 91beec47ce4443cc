"""`spawnsafe doctor`: looks at the machine through files and metadata, so that no device is initialised."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import spawnsafe
from spawnsafe._base.options import read_options
from spawnsafe._platform import system
from spawnsafe._report import text

HOOK_FIX = "Install spawnsafe with pip into this environment; a copy on PYTHONPATH or from --target has no hook."
_SHARED_MEMORY_FIX = "spawnsafe needs no more. NCCL and loaders without get_context() may: docker run --shm-size=8g"
_ENOUGH_SHARED_MEMORY = 10**9
_ENOUGH_DESCRIPTORS = 4096
_OLDEST_TORCH = (2, 4)
_LIBRARIES = ("cloudpickle", "psutil", "wrapt", "xxhash")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_GOOGLE_NETWORK_AND_DISK = ("0x0042", "0x001f")


class Line(NamedTuple):
    topic: str
    state: str
    fix: str = ""
    fatal: bool = False


def main() -> int:
    """Print each check, and return 1 if something is broken. A limit that is only tight gets a fix, and passes."""
    lines = [*_versions(), *_opt_in(), *_limits(), *_accelerators()]
    for line in lines:
        print(f"{'FAIL' if line.fatal else 'warn' if line.fix else 'ok':5} {line.topic:14} {line.state}")
        if line.fix:
            print(f"{'':20} Fix: {line.fix}")
    return int(any(line.fatal for line in lines))


def hook_is_active() -> bool:
    """True if SPAWNSAFE=1 has an effect in this installation."""
    probe = [sys.executable, "-c", "import sys; sys.exit('spawnsafe._optin' not in sys.modules)"]
    return subprocess.run(probe, env={**os.environ, "SPAWNSAFE": "1"}, stdin=subprocess.DEVNULL).returncode == 0


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _versions() -> Iterator[Line]:
    yield Line("spawnsafe", spawnsafe.__version__)
    yield Line("Python", f"{platform.python_version()} on {platform.system()}")
    torch, xla = _version("torch"), _version("torch_xla")
    if torch is None or _release(torch) < _OLDEST_TORCH:
        yield Line("torch", torch or "not installed", "pip install 'torch>=2.4'", fatal=True)
    else:
        yield Line("torch", torch)
    if torch and xla and _release(torch) != _release(xla):
        fix = "pip install 'torch=={}.{}.*'".format(*_release(xla))
        yield Line("torch_xla", f"{xla}, which is not built for this torch", fix, fatal=True)
    else:
        yield Line("torch_xla", xla or "not installed")
    yield Line("libraries", ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES))


def _opt_in() -> Iterator[Line]:
    if hook_is_active():
        yield Line("start-up hook", f"active; SPAWNSAFE is {'on' if 'spawnsafe._optin' in sys.modules else 'off'} here")
    else:
        yield Line("start-up hook", "not active, so SPAWNSAFE=1 does nothing", HOOK_FIX, fatal=True)
    try:
        read_options({})
    except ValueError as error:
        yield Line("settings", str(error), "Correct or unset the variable.", fatal=True)


def _limits() -> Iterator[Line]:
    if system.SHARED_MEMORY_FOLDER:
        usage = shutil.disk_usage(system.SHARED_MEMORY_FOLDER)
        tight = 0 < usage.total and usage.free < _ENOUGH_SHARED_MEMORY  # noqa: SIM300
        fix = _SHARED_MEMORY_FIX if tight else ""
        yield Line(system.SHARED_MEMORY_FOLDER, f"{text.size(usage.free)} free of {text.size(usage.total)}", fix)
    limit = system.descriptor_limit()
    fix = (
        "Loaders without get_context() hold one for each tensor: ulimit -n 65536" if limit < _ENOUGH_DESCRIPTORS else ""
    )
    yield Line("open files", "no limit" if limit == sys.maxsize else f"up to {limit:,}", fix)


def _accelerators() -> Iterator[Line]:
    gpus = len(list(Path("/dev").glob("nvidia[0-9]*")))
    tpus = sum(map(_is_tpu, Path("/sys/bus/pci/devices").glob("*")))
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        state = f"{gpus} NVIDIA" + ("" if visible is None else f"; CUDA_VISIBLE_DEVICES is {visible!r}")
        yield Line("GPUs", state, "Install a CUDA build of torch." if "+cpu" in (_version("torch") or "") else "")
    if amd := Path("/dev/kfd").exists():
        yield Line("GPUs", "AMD")
    if tpus:
        yield Line("TPU chips", str(tpus), "" if _version("libtpu") else "Install the extra spawnsafe[tpu].")
    if not (gpus or amd or tpus):
        yield Line("accelerators", "none found")


def _is_tpu(device: Path) -> bool:
    try:
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
    except OSError:  # a sandbox may list devices that it doesn't let us read
        return False
    return vendor == _GOOGLE_PCI_VENDOR and model not in _GOOGLE_NETWORK_AND_DISK
