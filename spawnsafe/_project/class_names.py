"""Finds a class that the receiver's import makes, although pickle can't find it by its module and name."""

from __future__ import annotations

import sys

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project.modules import Project
from spawnsafe._project.origin import is_project
from spawnsafe._project.receiver_imports import ReceiverImports, look_up, module_code
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import python_internals


def other_name(cls: type, receiver: ReceiverImports) -> tuple[str, str] | None:
    """Return the module and name under which an import makes a class whose own name leads nowhere."""
    # Before Python 3.12, `make_dataclass` does not record who has called it.
    callers = Project().modules if cls.__module__ == "types" else ()
    for owner in (str(cls.__module__), *callers, "__main__"):  # a factory has made it
        for name in [name for name, value in namespace_of(sys.modules.get(owner)).copy().items() if value is cls]:
            is_reassigned = owner not in MAIN_NAMES and is_project(owner) and name in Project().assigned_names()
            if receiver.binds_once(owner, name) and not is_reassigned:
                return owner, name
    top = cls.__qualname__.partition(".")[0]
    for name, module in list(sys.modules.items()) if "<locals>" not in cls.__qualname__ else ():
        if top in namespace_of(module) and look_up(name, cls.__qualname__) is cls and _defines(name, top, receiver):
            return name, cls.__qualname__
    return None


def _defines(module_name: str, name: str, receiver: ReceiverImports) -> bool:
    """Return whether an import runs a class statement of that name, and does not just take it from elsewhere."""
    if module_name in MAIN_NAMES:
        return receiver.trusts_main or receiver.binds_once(module_name, name)
    code = module_code(module_name) if receiver.can_import_module(module_name) else None
    return code is not None and any(body.co_name == name for body in python_internals.nested_code(code))
