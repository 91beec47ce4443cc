"""Which environment variables a helper has read, so that a change to one of them replaces it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Python code's reads of the environment are recorded. Native code's can't be, so these count as read.
_READ_NATIVELY = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NPY_", "DNNL_", "ONEDNN_"),
    *("CUDA_", "HIP_", "ROCR_", "ATEN_", "C10_", "TORCH_", "PYTORCH_", "GLOG_", "XLA_", "TPU_", "PJRT_"),
    *("LD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_", "TZ"),
)
_PER_LAUNCH = {"PYTEST_CURRENT_TEST"}  # has the prefix of a library that test modules import, and never matters


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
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


def changed_since(before: Mapping[str, str], recorded: set[str], modules: Iterable[str]) -> bool:
    """Whether importing the modules now might go differently."""
    changed = {name for name, _ in before.items() ^ os.environ.items()} - _PER_LAUNCH
    # A library that scans the environment is looking for its own prefix.
    prefixes = (*_READ_NATIVELY, *(f"{name.partition('.')[0].upper()}_" for name in modules))
    return any(name in recorded or name.startswith(prefixes) for name in changed)
