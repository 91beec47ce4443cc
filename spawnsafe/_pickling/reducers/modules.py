"""Module objects, and the namespaces in which rebuilt functions keep their globals."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import types
from typing import Any

from spawnsafe import _rebuild, _received
from spawnsafe._base.inspection import names_in, namespace_of, pickles_itself
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, then
from spawnsafe._pickling.destination import Destination
from spawnsafe._project.receiver_imports import is_current, is_registered_by_value
from spawnsafe._received import received

_MACHINERY = frozenset(
    {"__builtins__", "__loader__", "__spec__", "__cached__", "__name__", "__package__", _received.ENTRY_KEY}
)


def globals_for(namespace: dict[str, Any], converter: Converter) -> tuple[Call, bool]:
    """Return a call that loads as the receiver's side of these globals, and whether that already has their values."""
    # The namespace is kept too, so that its id is not used again.
    return converter.once((globals_for, id(namespace)), lambda: (_find_globals(namespace, converter), namespace))[0]


def _find_globals(namespace: dict[str, Any], converter: Converter) -> tuple[Call, bool]:
    token = received.token_of(namespace)
    name = converter.receiver.module_of(namespace)
    if name is not None and token not in received.arrived:
        return Call(_rebuild.imported_globals, name), True
    name, is_imported = str(namespace.get("__name__")), is_current(namespace)
    is_main = name in _rebuild.MAIN_NAMES
    if converter.destination.outlives_process:
        token = None
    elif token is None:
        token = os.urandom(16).hex()
        received.add_globals(token, namespace, lasting=is_main and is_imported)
    file = namespace.get("__file__") if is_imported else None
    module_globals = Call(_rebuild.home, token, name, file, namespace.get("__package__"))
    # By the time that a message comes back, its first sender may have let go of the globals.
    may_be_gone = converter.destination is Destination.MESSAGE and not is_main
    return module_globals, receiver_knows(token, converter) and not may_be_gone


def receiver_knows(token: str | None, converter: Converter) -> bool:
    """Return whether the receiver has the class or globals of a token: it is a fork, or the token came from it."""
    if converter.destination is Destination.FORKED_CHILD:
        return True
    return token in received.arrived and converter.receiver.trusts_main and not converter.destination.outlives_process


def has_arrived(namespace: dict[str, Any]) -> bool:
    return received.token_of(namespace) in received.arrived


def provide(module_globals: Call, name: str, value: Any, converter: Converter, label: str = "") -> Call:
    """Return the step that gives the receiver a global, unless it has its own."""
    label = label or f"<global {name}>"
    # The parent's state leaves out a module that goes by value, but the child's script may have imported this one.
    is_registered = module_globals.function is _rebuild.home and is_registered_by_value(module_globals.args[1])
    if is_registered and converter.start.has_parents_state and converter.destination.is_child:
        return Call(operator.setitem, Call(_received.namespace, module_globals), name, value, label=label)
    return Call(_rebuild.provide, module_globals, name, value, label=label)


def resolve_lazy_import(value: Any) -> Any:
    """Return what a `lazy import` of Python 3.15 stands for, because the stand-in itself can't be sent."""
    if type(value) is getattr(types, "LazyImportType", None):
        with contextlib.suppress(ImportError):  # the report then names the global
            return value.resolve()
    return value


def submodule_imports(code: types.CodeType, values: list[Any], converter: Converter) -> list[Call]:
    """Return steps that import the submodules which code reaches as attributes, as `xml.dom` through `xml`."""
    pending = [value for value in values if issubclass(type(value), types.ModuleType)]
    names = names_in(code) if pending else set()
    imports = []
    while pending:
        parent = namespace_of(pending.pop()).get("__name__")
        for name in (f"{parent}.{attribute}" for attribute in names):
            if name in sys.modules and converter.receiver.can_import_module(name):
                imports.append(Call(_rebuild.import_if_possible, name))
                if namespace_of(sys.modules[name]).get("__name__") == name:
                    pending.append(sys.modules[name])
            elif name in getattr(sys, "lazy_modules", ()):
                imports.append(Call(_rebuild.import_if_possible, name))
    return imports


def _module(module: types.ModuleType, converter: Converter) -> Reduction:
    converter.note("module", module)
    namespace = namespace_of(module)
    name = namespace.get("__name__")
    known = {str(name): module} if sys.modules.get(str(name)) is module else sys.modules.copy()
    for alias in (alias for alias, each in known.items() if each is module):
        if converter.receiver.can_import_module(alias):
            converter.check_import(alias)
            return _rebuild.imported_module, (alias,)
    module_globals, present = globals_for(namespace, converter)
    steps = [
        provide(module_globals, key, value, converter, f".{key}")
        for key, value in namespace.copy().items()
        if key not in _MACHINERY and not present
    ]
    return then(_rebuild.module, (module_globals,), _rebuild.ignore, steps)


BY_TYPE: dict[type, Conversion] = {types.ModuleType: _module}


def for_class(cls: type) -> Conversion | None:
    return _module if issubclass(cls, types.ModuleType) and not pickles_itself(cls) else None
