"""Finds out, during a pass, whether stock torch could have sent the same objects."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
import types
from typing import Any

from spawnsafe._base.inspection import instance_dict, is_storage
from spawnsafe._pickling.converter import PROTOCOL, Converter, Reduction
from spawnsafe._pickling.reducers import find_own_hook
from spawnsafe._project.receiver_imports import resolves
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals

# Stock's pickler accepts these kinds of object, but its child fails on them, or gets them empty.
_FAIL_IN_THE_CHILD = ("generator-state", "refilled")


class TorchCannotSend(BaseException):
    """Ends a pass that was to give torch's start. Its argument is the reason. No `except Exception` may hide it."""


class StockCheck:
    """Is told of each conversion in a pass, and raises at the first one without which torch would have failed."""

    def __init__(self, root: Any, may_recurse: bool) -> None:
        self._root, self._may_recurse = root, may_recurse
        self._has_pickled = False
        # The module and name of code that goes by value, but that torch's child finds if the script loads its module.
        self.doubtful_names: list[tuple[str, str]] = []

    def __call__(self, kind: str, obj: Any, converter: Converter) -> None:
        if kind == "inferred-global":
            raise TorchCannotSend("the function reads a global that importing the script does not bind")
        if not self._has_pickled:  # until the first conversion, the pass has done nothing that stock wouldn't
            self._has_pickled = True
            try:
                if not self._may_recurse:  # stock's pickler could overflow the stack
                    raise RecursionError
                _StockPickler(converter).dump(self._root)
            except Exception:
                raise TorchCannotSend("torch can't pickle what is sent") from None
        if kind in ("by-value", "registered-callable", "cache") and resolves(obj):
            if obj.__module__ in MAIN_NAMES:
                raise TorchCannotSend(f"importing the script does not define {obj.__qualname__}")
            self.doubtful_names.append((obj.__module__, obj.__qualname__.partition(".")[0]))
        elif _fails_to_load(kind, obj):
            raise TorchCannotSend(f"torch's child can't load an object of type {type(obj).__name__}")


def _fails_to_load(kind: str, obj: Any) -> bool:
    if kind == "bound-method":  # stock looks it up by its name, before the object has its attributes
        return not hasattr(type(obj.__self__), getattr(obj.__func__, "__name__", ""))
    if kind == "mapped":
        return is_storage(obj)
    if kind == "exception":
        try:
            inspect.signature(type(obj)).bind(*obj.args)
        except (TypeError, ValueError) as error:
            return isinstance(error, TypeError)
    return kind in _FAIL_IN_THE_CHILD or (kind == "forwarding" and instance_dict(obj) is not obj)


class _StockPickler(pickle.Pickler):
    """Pickles as multiprocessing does, but keeps no bytes, shares nothing, and asks no hook a second time."""

    def __init__(self, converter: Converter) -> None:
        super().__init__(types.SimpleNamespace(write=id), PROTOCOL)
        self.dispatch_table = converter.dispatch_table
        self._converter = converter
        self._hook_for: Any = functools.cache(lambda cls: find_own_hook(cls, converter))

    def reducer_override(self, obj: Any) -> Reduction:
        cls, torch = type(obj), sys.modules.get("torch")
        if cls in mp_internals.forking_reducers() and not callable(obj):
            if torch and isinstance(obj, torch.Tensor) and obj.requires_grad and not obj.is_leaf:
                raise pickle.PicklingError("torch refuses a tensor with a history")
            return tuple, ()
        if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())) and not obj.dtype.hasobject:
            return tuple, ()
        hook = self._hook_for(cls)
        return NotImplemented if hook is None else hook(obj, self._converter)
