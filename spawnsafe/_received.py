"""What this process knows of the code that has travelled by value, and the steps that only live processes exchange.

Saved files name nothing in here, so unlike `_rebuild` it may change between releases.
"""

from __future__ import annotations

import builtins
import linecache
import pickle
import sys
import types
import weakref
from typing import Any

from spawnsafe._upstream.python_internals import global_uses

MAIN_NAMES = ("__main__", "__mp_main__")
# Where code that came by value keeps its globals.
ModuleGlobals = types.ModuleType | dict[str, Any]
# The global through which a namespace keeps its entry in `Received.entries` alive.
ENTRY_KEY = "__spawnsafe_globals__"


class _Entry:
    """Holds a module's globals, because a dictionary can't be referred to weakly."""

    def __init__(self, module_globals: ModuleGlobals) -> None:
        self.module_globals = module_globals

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # for another library's pickler that takes a whole namespace


class Received:
    """The classes and globals that have travelled by value, each under the token that it has in every process."""

    def __init__(self) -> None:
        self.classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self.class_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
        self.entries: weakref.WeakValueDictionary[str, _Entry] = weakref.WeakValueDictionary()
        self._lasting: list[_Entry] = []
        # The tokens that came from another process, and so are known there.
        self.arrived: set[str] = set()
        # A child that imports no script puts its empty `__main__` here, for the sender's to move into.
        self.empty_main: list[types.ModuleType] = []
        # Functions and classes are made empty and then filled. One that this process already had is never
        # listed here, which keeps a load from rewriting it.
        self.unfinished: dict[int, object] = {}
        # The globals that a sender has supplied: the id of their namespace, and their name.
        self.provided: set[tuple[int, str | None]] = set()
        # The lists that hold what the parent's do, and so what its class statements have added.
        self.filled_lists: list[list[Any]] = []

    def add_globals(self, token: str, module_globals: ModuleGlobals, lasting: bool) -> None:
        """Record globals under a token. Unless they are `lasting`, the record goes when nothing else uses them."""
        entry = self.entries[token] = _Entry(module_globals)
        if lasting:
            self._lasting.append(entry)
        else:
            namespace(module_globals)[ENTRY_KEY] = entry

    def token_of(self, variables: dict[str, Any]) -> str | None:
        entries = reversed(list(self.entries.items()))
        return next((token for token, entry in entries if namespace(entry.module_globals) is variables), None)

    def has_class(self, cls: type) -> bool:
        """Return whether a class came from another process."""
        return self.class_tokens.get(cls) in self.arrived


received = Received()


def namespace(module_globals: ModuleGlobals) -> dict[str, Any]:
    return module_globals if isinstance(module_globals, dict) else vars(module_globals)


def find_namesake(module_name: str, qualname: str) -> type | None:
    found: Any = sys.modules.get("__main__" if module_name in MAIN_NAMES else module_name)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and found.__qualname__ == qualname else None


def script_function(name: str, code: types.CodeType) -> types.FunctionType | None:
    """Return the script's function of a name, if it has this code, on any line, and every global that it reads."""
    found = vars(sys.modules["__main__"]).get(name)
    if type(found) is not types.FunctionType or _without_lines(found.__code__) != _without_lines(code):
        return None
    return found if {*found.__globals__, *vars(builtins)}.issuperset(global_uses(code).read) else None


def _without_lines(code: types.CodeType) -> types.CodeType:
    consts = tuple(_without_lines(each) if type(each) is types.CodeType else each for each in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=consts)


def known_class(token: str, module_name: str, qualname: str) -> type:
    found = received.classes[token] if token in received.classes else find_namesake(module_name, qualname)
    if found is None:
        raise pickle.UnpicklingError(f"the class {module_name}.{qualname} was never sent to this process")
    return found


def unless_provided(module_globals: ModuleGlobals, name: str | None) -> str | None:
    """Return a global's name, or None if its value is one that a sender supplied earlier."""
    return None if (id(namespace(module_globals)), name) in received.provided else name


def source(filename: str, lines: list[str]) -> None:
    linecache.cache.setdefault(filename, (sum(map(len, lines)), None, lines, filename))
