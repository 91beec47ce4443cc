"""Makes `breakpoint()` and `pdb.set_trace()` work in a child, whose standard input multiprocessing has closed."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.import_hooks import ImportHook


def install() -> None:
    """Replace `pdb.set_trace`. That is what `breakpoint()` calls, unless PYTHONBREAKPOINT says otherwise."""
    if "pdb" in sys.modules:
        vars(sys.modules["pdb"])["set_trace"] = set_trace
    elif _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)


def set_trace(*, header: str | None = None, **options: Any) -> None:
    from spawnsafe._child import debugger

    debugger.stop_in(sys._getframe(1), header, options)


@contextlib.contextmanager
def _after_import(name: str, module: object) -> Iterator[None]:
    yield
    install()


_hook = ImportHook(["pdb"], _after_import)
