"""The one answer to "is this the project's code?"."""

from __future__ import annotations

import enum
import functools
import importlib.machinery
import os
import re
import site
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._base.options import NEVER_INHERITED
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import torch_internals

# Start-up files, debuggers and generated code, which may lie outside site-packages.
_TOOLS = ("sitecustomize", "usercustomize", "_spawnsafe_startup", "pydev", "_pydev", "debugpy")


class Origin(enum.Enum):
    PROJECT = enum.auto()  # the script, a notebook, or a file that the user edits in place
    FOLDER = enum.auto()  # installed, but from a folder, a file or a URL, so probably the user's too
    LIBRARY = enum.auto()  # Python's own, or from a package index


def origin(module: str) -> Origin:
    """Return where a loaded module comes from. `is_project` is quicker, where the other two need no telling apart."""
    if is_project(module):
        return Origin.PROJECT
    package = module.partition(".")[0]
    if package in NEVER_INHERITED or package in sys.stdlib_module_names or _is_tool(package):
        return Origin.LIBRARY
    top = namespace_of(sys.modules.get(package))
    places = [place for place in top.get("__path__") or [top.get("__file__")] if isinstance(place, str)]
    is_indexed = any(package in _from_an_index(os.path.dirname(place)) for place in places)
    return Origin.LIBRARY if is_indexed else Origin.FOLDER


def is_project(module: str | Mapping[str, Any], packages: frozenset[str] = frozenset()) -> bool:
    """Return whether a module, given by its name or its globals, is the project's. So are the named `packages`."""
    namespace: Mapping[str, Any]
    if isinstance(module, str):
        name, namespace = module, namespace_of(sys.modules.get("__main__" if module in MAIN_NAMES else module))
    else:
        name, namespace = str(module.get("__name__")), module
    file = namespace.get("__file__")
    if name in MAIN_NAMES:  # a test runner's or a kernel's `__main__` is installed
        name = getattr(namespace.get("__spec__"), "name", name)
        return type(file) is not str or _is_project_file(name, file, packages)
    return type(file) is str and _is_project_file(name, file, packages) and bool(os.path.dirname(file))


def is_project_package(name: str) -> bool:
    """Return whether importing a top-level name would find the project's code. It need not have been imported."""
    spec = None if is_core(name) else importlib.machinery.PathFinder.find_spec(name)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return is_project(name) or any(not is_installed(place) for place in places if place)


def is_project_calling() -> bool:
    """Return whether the nearest caller outside Python and spawnsafe is the project's."""
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
    between = {"spawnsafe", *sys.stdlib_module_names}
    return is_project(next((each for each in callers if str(each.get("__name__")).split(".")[0] not in between), {}))


def is_core(module: str) -> bool:
    """Return whether a module is Python's, torch's or ours, so that we know what it does with the user's code."""
    package = module.partition(".")[0]
    return package in ("torch", "spawnsafe") or package in sys.stdlib_module_names


def is_installed(file: str) -> bool:
    """Return whether a file is Python's or an installed package's. That of an editable install is not."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(_library_folders())


@functools.cache
def _is_project_file(module: str, file: str, packages: frozenset[str]) -> bool:
    package = module.partition(".")[0]
    if package in NEVER_INHERITED or _is_tool(package):
        return False
    return any(module == each or module.startswith(f"{each}.") for each in packages) or not is_installed(file)


def _is_tool(package: str) -> bool:
    return package.startswith((*_TOOLS, torch_internals.GENERATED_MODULES))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = {*site.getsitepackages(), os.path.dirname(os.__file__), os.path.dirname(functools.__file__)}
    folders.add(os.path.join(sys.base_exec_prefix, "DLLs"))  # Python's extension modules on Windows
    return tuple(os.path.join(folder, "") for folder in folders - {sys.prefix})  # Windows lists the prefix


@functools.cache
def _from_an_index(folder: str) -> frozenset[str]:
    """Return the top-level names in a folder that belong to distributions from PyPI, conda or the system."""
    import importlib.metadata

    names: set[str] = set()
    for distribution in importlib.metadata.distributions(path=[folder]):
        read = distribution.read_text
        # Installers write direct_url.json for a folder, a file or a URL. conda's packages keep that of their build.
        if read("direct_url.json") is None or "conda" in (read("INSTALLER") or ""):
            names.update(re.findall(r"^\w+", read("top_level.txt") or read("RECORD") or "", re.MULTILINE))
    return frozenset(names)
