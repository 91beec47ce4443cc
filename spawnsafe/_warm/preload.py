"""Which libraries a warm helper imports: the installed ones that the user's code, or the payload, names."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator

from spawnsafe._pickling.inspection import namespace_of
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import torch_internals

# What a rank imports whatever it runs: to arrive, to send on a queue, and to return a result.
_ALWAYS = (
    "spawnsafe._child.rank",
    "spawnsafe._ipc.results",
    "spawnsafe._parent.multiprocessing_patches",
    "spawnsafe._pickling.messages",
    "torch",
)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_users_own(name: str) -> bool:
    """Whether the module may be edited between launches. Editable installs count."""
    file = namespace_of(sys.modules.get(name)).get("__file__")
    is_ours = name.partition(".")[0] in ("spawnsafe", "torch") or name.startswith(torch_internals.GENERATED_MODULES)
    if name in MAIN_NAMES or not isinstance(file, str) or is_ours:
        return name in MAIN_NAMES
    parts = file.split(os.sep)
    return not file.startswith(_library_folders()) and "site-packages" not in parts and "dist-packages" not in parts


def wanted(named_by_payload: Iterable[str], script_is_imported: bool) -> list[str]:
    """Follow the user's modules, from the script and the payload, to the libraries that they have imported."""
    pending = [*named_by_payload, *(["__main__"] if script_is_imported else [])]
    seen, libraries = set(), set()
    while pending:
        name = pending.pop()
        if name in seen or name not in sys.modules:
            continue
        seen.add(name)
        if is_users_own(name):
            pending.extend(_origins(namespace_of(sys.modules[name]).values()))
        elif namespace_of(sys.modules[name]).get("__spec__") is not None:
            libraries.add(name)
    return [*_ALWAYS, *(name for name in list(sys.modules) if name in libraries and name not in _ALWAYS)]


def _origins(values: Iterable[object]) -> Iterator[str]:
    for value in list(values):
        if issubclass(type(value), types.ModuleType):
            yield str(namespace_of(value).get("__name__"))
        elif type(value) is types.FunctionType or issubclass(type(value), type):
            yield str(getattr(value, "__module__", None))
