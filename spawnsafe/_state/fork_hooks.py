"""The hooks that the project has registered for a fork. A child runs the parent's once, just before its work."""

from __future__ import annotations

import collections
import functools
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import util
from typing import Any, NamedTuple

from spawnsafe._project.modules import Project
from spawnsafe._project.origin import is_project
from spawnsafe._state.libraries import libraries_beside
from spawnsafe._upstream import mp_internals, python_internals

registered = functools.cache(python_internals.fork_hook_lists)  # its search reads the whole heap
_PLAIN_OWNERS = (dict, list, set, collections.deque, type(threading.Lock()), type(threading.RLock()))


class Hook(NamedTuple):
    when: str  # a keyword of `os.register_at_fork`, or "" for one of multiprocessing's
    function: Callable[..., object]
    args: tuple[Any, ...] = ()


pending: list[Hook] = []


def of_project(project: Project) -> list[Hook]:
    hooks = [Hook(when, function) for when, functions in registered().items() for function in functions.copy()]
    hooks += [Hook("", function, (obj,)) for obj, function in mp_internals.after_fork_hooks()]
    return [hook for hook in hooks if _is_projects(hook.function, project)]


def _is_projects(function: Any, project: Project) -> bool:
    """Judge a hook by what it is, since nothing records who has registered it."""
    function = function.func if type(function) is functools.partial else function
    owner = getattr(function, "__self__", None)
    if any(map(project.owns, (function, type(function), owner, type(owner)))):
        return True
    if isinstance(owner, _PLAIN_OWNERS):  # as in `cache.clear` or `lock.release`
        return not libraries_beside(project.packages).names_of(owner) and not _is_ours(function)
    return getattr(function, "__name__", None) == "seed" and function != random.seed


@functools.lru_cache(maxsize=256)
def _is_ours(method: Any) -> bool:
    ours = (vars(module) for name, module in sys.modules.copy().items() if name.startswith("spawnsafe."))
    return any(method.__self__ is value for namespace in ours for value in namespace.values())


def drop_while_loading(packages: frozenset[str]) -> None:
    """Hold back the hooks that the project registers again as a child starts. Each fork of a server would run them."""

    def unless_repeated(register: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(register)
        def wrapper(*args: Any, **kwargs: Any) -> None:
            is_repeated = mp_internals.is_bootstrapping() and is_project(sys._getframe(1).f_globals, packages)
            if not is_repeated or "func" in kwargs:
                return register(*args, **kwargs)
            hooks = [Hook("", args[1], args[:1])] if len(args) == 2 else [Hook(k, v) for k, v in kwargs.items() if v]
            # The parent sends those that it can tell for the project's.
            return pending.extend(hook for hook in hooks if not _is_projects(hook.function, Project(packages)))

        return wrapper

    for module, name in ((os, "register_at_fork"), (util, "register_after_fork")):
        if hasattr(module, name):
            setattr(module, name, unless_repeated(getattr(module, name)))


def add(hook: Hook) -> None:
    pending.append(hook)


def run() -> None:
    """Run the hooks that have arrived in fork's order, and register them for this process's own children."""
    hooks, pending[:] = pending.copy(), []
    # One that runs `before` may take a lock, which a later one releases.
    before = [hook for hook in reversed(hooks) if hook.when == "before"]
    for hook in before + [hook for hook in hooks if hook.when in ("after_in_child", "")]:
        try:
            hook.function(*hook.args)
        except Exception:  # fork goes on too
            traceback.print_exc()
    for hook in hooks:
        if hook.when:
            os.register_at_fork(**{hook.when: hook.function})
        else:
            util.register_after_fork(hook.args[0], hook.function)
