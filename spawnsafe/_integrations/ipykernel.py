"""Puts what ranks print and display under the running cell of a Jupyter notebook.

Every rank of a notebook imports this file, so it must not import IPython, which takes half a second.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import io
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.import_hooks import ImportHook
from spawnsafe._ipc import output

# Endless output holds its rank up, as it would in a terminal, and leaves the notebook time to keep up.
_CHARACTERS_PER_SECOND = 2e6
_SHELL = "spawnsafe._integrations.IPython"


def _find_notebook() -> output.Notebook | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(getattr(shell, "kernel", None), "iopub_socket"):
        return None
    set_up_rank = functools.partial(_set_up_rank, type(shell).__name__)
    return output.Notebook(_write, functools.partial(_show, shell), set_up_rank)


def _write(name: str, text: str) -> None:
    stream = getattr(sys, name)
    if isinstance(stream, io.TextIOBase) and "write" in vars(type(stream)):
        type(stream).write(stream, text)  # past the instance's `write`, with which IPython keeps a copy of everything
    else:
        stream.write(text)
    if len(text) > io.DEFAULT_BUFFER_SIZE:  # the kernel gathers short pieces by itself, and sends them as one
        stream.flush()
    time.sleep(len(text) / _CHARACTERS_PER_SECOND)


def _show(shell: Any, message: tuple[str, dict[str, Any]]) -> None:
    kind, arguments = message
    if kind in ("publish", "clear_output"):
        getattr(shell.display_pub, kind)(**arguments)
    else:  # a widget has been made, changed or closed
        shell.kernel.session.send(shell.kernel.iopub_socket, kind, parent=shell.parent_header, **arguments)


def _set_up_rank(class_name: str, send: output.SendMessage) -> None:
    """Give the rank the built-in `display`, and a shell as soon as anything imports IPython."""

    def start_shell() -> None:
        importlib.import_module(_SHELL).connect_to_notebook(class_name, send)

    def display(*objects: Any, **options: Any) -> Any:
        return importlib.import_module("IPython.display").display(*objects, **options)

    @contextlib.contextmanager
    def after_import(name: str, module: types.ModuleType) -> Iterator[None]:
        yield
        start_shell()

    vars(builtins).setdefault("display", display)
    if "IPython" in sys.modules:  # the rank was forked, from the kernel or from the warm server
        start_shell()
    else:
        sys.meta_path.insert(0, ImportHook(["IPython"], after_import))


output.notebook_finders.append(_find_notebook)
