"""Records the variables and files that imports read, since a change to one of them makes those imports stale."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing import spawn
from typing import Any

from spawnsafe._platform import running_child
from spawnsafe._project.origin import is_installed
from spawnsafe._warm import preload

# Python code's reads of the environment are recorded. Native code's can't be, so these count as read.
_READ_NATIVELY = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NPY_", "DNNL_", "ONEDNN_"),
    *("CUDA_", "HIP_", "ROCR_", "ATEN_", "C10_", "TORCH_", "PYTORCH_", "GLOG_", "XLA_", "TPU_", "LIBTPU_", "PJRT_"),
    *("LD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_", "TZ"),
)
_NEVER_MATTER = {"PYTEST_CURRENT_TEST"}  # it has the prefix of a library that test modules import


@dataclass
class ImportRecord:
    """What a warm process tells the parent about its imports."""

    # Each variable that was read, with the packages whose import read it.
    variables: dict[str, set[str]] = field(default_factory=dict)
    files: dict[str, object] = field(default_factory=dict)  # each file that was read, with its stamp
    # Packages that each child must import for itself, with the reason. A process that has met one is of no use.
    unfit: dict[str, str] = field(default_factory=dict)
    script_has_failed: bool = False


@dataclass(frozen=True)
class StartConditions:
    """What the parent was like when it started a warm process."""

    environment: dict[str, str]
    fixed: object

    @classmethod
    def now(cls) -> StartConditions:
        fixed = (list(sys.path), list(sys.argv), spawn.get_executable(), running_child.fixed_at_start())
        return cls(running_child.environment(), fixed)

    def still_hold(self, record: ImportRecord, modules: Iterable[str]) -> bool:
        """Whether importing the modules in a new process would go as it did then."""
        now = self.now()
        changed = {name for name, _ in self.environment.items() ^ now.environment.items()} - _NEVER_MATTER
        # A library that scans the environment is looking for its own prefix.
        packages = set(map(preload.package_of, modules if changed else ())) - {"spawnsafe"}
        prefixes = (*_READ_NATIVELY, *(f"{package.upper()}_" for package in packages))
        if now.fixed != self.fixed or any(name in record.variables or name.startswith(prefixes) for name in changed):
            return False
        return all(stamp(path) == before for path, before in record.files.items())


def stamp(path: str) -> object:
    """Return a value that changes when the file does. A relative path may come to mean another file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def recording_variables() -> Iterator[set[str]]:
    """Collect the environment variables that Python code asks for by name. A scan of them all doesn't count."""
    names: set[str] = set()
    scanned = None
    environ: Any = type(os.environ)
    lookup, scan = environ.__getitem__, environ.__iter__

    def recording_lookup(self: Any, name: Any) -> Any:
        if scanned is None or not any(name is key for key in scanned):
            names.add(os.fsdecode(name))
        return lookup(self, name)

    def recording_scan(self: Any) -> Iterator[Any]:
        nonlocal scanned
        scanned = list(scan(self))
        return iter(scanned)

    environ.__getitem__, environ.__iter__ = recording_lookup, recording_scan
    try:
        yield names
    finally:
        environ.__getitem__, environ.__iter__ = lookup, scan


_opened: list[Any] | None = None
_has_audit_hook = False


@contextlib.contextmanager
def recording_files(stamps: dict[str, object]) -> Iterator[None]:
    """Stamp each file that Python code opens or fails to open, apart from installed code and the system's files."""
    global _opened, _has_audit_hook
    if not _has_audit_hook:  # it can't be removed, and so is added only when needed
        sys.addaudithook(_note_open)
        _has_audit_hook = True
    opened = _opened = []
    try:
        yield
    finally:
        _opened = None
    for path in {os.fsdecode(path) for path in opened if not isinstance(path, int)}:
        is_code = (path.endswith(".py") and is_installed(path)) or "__pycache__" in path or "-info" in path
        if not is_code and not path.startswith(("/proc/", "/sys/", "/dev/")) and not os.path.isdir(path):
            stamps[path] = stamp(path)


def _note_open(event: str, args: tuple[Any, ...]) -> None:
    if _opened is not None and (event == "sqlite3.connect" or (event == "open" and not args[2] & os.O_APPEND)):
        _opened.append(args[0])
