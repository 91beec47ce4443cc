"""Gives a child an IPython shell of its own, in place of the parent's, which holds the whole kernel.

`get_ipython()`, `!command`, magics and `display` then work there. IPython is imported only when a shell is needed.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import importlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._ipc.output import SendMessage
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction
from spawnsafe._pickling.reducers import modules
from spawnsafe._upstream import python_internals

# What IPython turns `!command`, `x = !command` and `%magic` into, with where their text names variables.
_IN_BRACES_OR_AFTER_DOLLAR = r"\{[^{}]*\}|\$\w+"
_EXPANDED = dict.fromkeys(("system", "getoutput", "run_line_magic"), _IN_BRACES_OR_AFTER_DOLLAR)
_MAGICS_THAT_TAKE_CODE = ("time", "timeit", "prun")


def own_shell(class_name: str) -> Any:
    """Return this process's shell. A new one keeps no history, and leaves `__main__` and the prompt alone.

    Its class has the name of the parent's, by which code tells whether it runs in a notebook.
    """
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    if InteractiveShell.initialized():
        return InteractiveShell.instance()
    # `sys.ps1` would tell libraries that this process is interactive, and there is no event loop for a GUI.
    skipped = ("init_sys_modules", "init_prompts", "init_virtualenv", "enable_gui")
    cls: Any = type(class_name, (InteractiveShell,), dict.fromkeys(skipped, _do_nothing))
    shell = cls.instance(config=Config(HistoryManager={"enabled": False}))
    shell.user_module = sys.modules["__main__"]
    shell.user_ns = vars(shell.user_module)
    return shell


def connect_to_notebook(class_name: str, send: SendMessage) -> None:
    """Send what this process displays, and its widgets' updates, to the parent."""

    def publish(data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **_: Any) -> None:
        send(("publish", {"data": data, "metadata": metadata, "transient": transient, "update": update}))

    def publish_msg(
        comm: Any, kind: str, data: Any = None, metadata: Any = None, buffers: Any = None, **keys: Any
    ) -> None:
        content = {"comm_id": comm.comm_id, "data": data or {}, **keys}
        send((kind, {"content": content, "metadata": metadata, "buffers": list(map(bytes, buffers or ()))}))

    publisher = own_shell(class_name).display_pub
    publisher.publish, publisher.clear_output = publish, lambda wait=False: send(("clear_output", {"wait": wait}))
    with contextlib.suppress(ImportError):  # before ipykernel 6.18, widgets need the kernel itself
        for cls in importlib.import_module("comm.base_comm").BaseComm.__subclasses__():
            cls.publish_msg = publish_msg


def _do_nothing(*args: Any) -> None: ...


def _shell(shell: Any, converter: Converter) -> Reduction:
    return NotImplemented if converter.destination.outlives_process else (own_shell, (type(shell).__name__,))


def _exit(autocall: Any, converter: Converter) -> Reduction:
    """In a cell, `exit` and `quit` ask the shell to stop."""
    return _rebuild.last, (sys.exit,)


def _function(function: types.FunctionType, converter: Converter) -> Reduction:
    """Add what a cell's function needs beside its globals: `display`, and names in the text of a command."""
    namespace = function.__globals__
    if "get_ipython" in namespace and converter.destination.is_child:
        home, _ = modules.globals_for(namespace, converter)
        needed = {name: namespace[name] for name in _names_in_commands(function.__code__) if name in namespace}
        if "display" in python_internals.global_uses(function.__code__).read and "display" not in namespace:
            needed["display"] = vars(builtins).get("display")
        converter.add_optional([modules.provide(home, name, value, converter) for name, value in needed.items()])
    return NotImplemented


def _names_in_commands(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in_commands(constant)
    pattern = None
    for step in dis.get_instructions(code) if "get_ipython" in code.co_names else ():
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            pattern = _EXPANDED.get(step.argval)
        elif pattern and step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            yield from re.findall(r"\w+", " ".join(re.findall(pattern, step.argval)))
            pattern = ".+" if step.argval in _MAGICS_THAT_TAKE_CODE else pattern
        else:
            pattern = None


registry.register_conversion("IPython.core.interactiveshell.InteractiveShell", _shell, subclasses=True)
registry.register_conversion("IPython.core.autocall.ExitAutocall", _exit, subclasses=True)
registry.register_conversion(types.FunctionType, _function)
