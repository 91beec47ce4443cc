"""Refuses a call that is certain to fail, before any process starts, and shows the right one."""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import operator
import os
import types
from collections.abc import Collection, Mapping
from typing import Any

from torch.multiprocessing.spawn import ProcessRaisedException

from spawnsafe._base import options
from spawnsafe._base.inspection import definer
from spawnsafe._ipc.protocol import Job


class WrongCall(TypeError, ProcessRaisedException):
    """A call of `fn` that is certain to fail. Under torch the ranks would have started, and each raised TypeError."""

    def __init__(self, message: str, index: int = 0, pid: int | None = None) -> None:
        ProcessRaisedException.__init__(self, message, index, pid or os.getpid())


def job(launcher: str, fn: Any, args: Any, kwargs: Any) -> Job:
    """Check that `fn(rank, *args, **kwargs)` can be called, as far as that is certain."""
    if not callable(fn) and not _may_load_as_anything(fn):
        raise WrongCall(
            f"fn must be callable, but it is {_type_of(fn)}. Pass the function itself, without calling it:\n"
            f"    spawnsafe.{launcher}(train, args=(config,))"
        )
    name = getattr(fn, "__name__", None) if isinstance(fn, types.FunctionType | types.MethodType) else None
    name = name if name and name.isidentifier() else "fn"
    one_argument = f"For a single argument, keep the comma:\n    spawnsafe.{launcher}({name}, args=(value,))"
    if not (definer(type(args), "__iter__") or definer(type(args), "__getitem__") or _may_load_as_anything(args)):
        raise WrongCall(f"args must be a tuple of arguments, but it is {_type_of(args)}. {one_argument}")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError(
            f"kwargs must map names to values, but it is {_type_of(kwargs)}:\n"
            f'    spawnsafe.{launcher}({name}, kwargs={{"epochs": 3}})'
        )
    count, signature = _length(args), _trusted_signature(fn)
    if count is not None and signature is not None:
        try:
            signature.bind(*[None] * (1 + min(count, 1000)), **dict.fromkeys(kwargs))
        except TypeError as error:
            wanted = ", ".join(
                ["rank", *(f"arg{i}" for i in range(1, min(count, 4) + 1)), *["..."] * (count > 4), *kwargs]
            )
            advice = f"Each process calls fn(rank, *args, **kwargs), so it must begin:\n    def {name}({wanted}):"
            if not isinstance(args, tuple | list):
                advice = f"args is {_type_of(args)}, so each of its items became an argument. {one_argument}"
            raise WrongCall(
                f"{name}({', '.join(signature.parameters)}) can't be called with the rank and "
                f"{count} argument{'s' * (count != 1)}: {error}. {advice}"
            ) from error.with_traceback(None)
    return Job(fn, args, dict(kwargs))


def process_count(nprocs: Any) -> int:
    try:
        return max(0, operator.index(nprocs))
    except TypeError:
        raise TypeError(f"nprocs must be an integer, such as nprocs=2, but it is {_type_of(nprocs)}") from None


def start_method(method: Any) -> str:
    known = multiprocessing.get_all_start_methods()
    if method is not None and method not in known:
        names = ", ".join(repr(name) for name in ("spawn", "fork", "forkserver") if name in known)
        raise ValueError(f"start_method must be one of {names}; got {method!r}")
    return multiprocessing.get_context(method).get_start_method()


def refuse_unknown_keywords(launcher: str, given: Mapping[str, Any], passed_on: Collection[str] = ()) -> None:
    """Raise for a keyword that is no option. `passed_on` are those that the real launcher takes."""
    known = [*options.Keywords.__annotations__, *passed_on]
    for name in given.keys() - known:
        import difflib

        close = difflib.get_close_matches(name, [*known, "args", "nprocs"], n=1)
        hint = f"Did you mean {close[0]}=? " if close else ""
        raise TypeError(
            f"{launcher}() got an unexpected keyword argument {name!r}. {hint}The options are "
            f"{', '.join(options.Keywords.__annotations__)}. Keyword arguments for fn go in kwargs:\n"
            f"    spawnsafe.{launcher}(fn, kwargs={{{name!r}: value}})"
        )


def _type_of(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def _may_load_as_anything(value: object) -> bool:
    """True for an object whose own `__reduce__` may turn it into something else in the rank."""
    owner = definer(type(value), "__reduce__") or definer(type(value), "__reduce_ex__")
    return owner is not None and owner.__module__.partition(".")[0] not in ("builtins", "torch", "numpy")


def _length(args: Any) -> int | None:
    try:
        return None if _may_load_as_anything(args) else len(args)
    except Exception:
        return None


def _trusted_signature(fn: Any) -> inspect.Signature | None:
    """Return the signature that the interpreter will enforce, if we can be sure. A decorator may declare another."""
    inner = fn
    while type(inner) in (functools.partial, types.MethodType):
        inner = inner.func if type(inner) is functools.partial else inner.__func__
    if isinstance(inner, type) or _may_load_as_anything(inner) or definer(type(inner), "__getattr__"):
        return None
    function = inner if inspect.isfunction(inner) else inspect.getattr_static(type(inner), "__call__", None)
    if type(function) is not types.FunctionType or any(hasattr(f, "__signature__") for f in (fn, inner, function)):
        return None
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
