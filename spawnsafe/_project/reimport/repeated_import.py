"""One repeated import: the functions that it has replaced, and which files are the parent's."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from spawnsafe._upstream import mp_internals, python_internals

# Takes the `RepeatedImport`, the stock function, and then that function's arguments.
Replacement = Callable[..., Any]
# By the name of a module, and a dotted name in it.
Replacements = dict[str, dict[str, Replacement]]

# What this process's repeated imports have made, and so may change.
made_here: set[Path] = set()
# The threads that they have started, such as a library's. Until the child has started, these serve only imports.
started_here: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class RepeatedImport(contextlib.ExitStack):
    """The exit restores the stock functions. What has stayed open works as usual from then on."""

    def __init__(self, first_import: float) -> None:
        super().__init__()
        self._first_import, self._began = first_import, time.time()
        # Those that run the import. The child's other threads do real work, which must reach the files.
        self.threads = {threading.current_thread(), *(started_here if mp_internals.is_bootstrapping() else ())}
        # The device and inode of each of the parent's files that the import has opened for an update.
        self.updated: set[tuple[int, int]] = set()

    def __exit__(self, *error: Any) -> Any:
        self.threads.clear()
        return super().__exit__(*error)

    def replace(self, owner: Any, name: str, replacement: Replacement) -> None:
        """Replace an attribute of a module, a class or an object."""
        stock, was_own = getattr(owner, name), name in vars(owner)
        proxy = _Proxy(stock, self.threads, functools.partial(replacement, self, stock))
        python_internals.force_attribute(owner, name, proxy)

        @self.callback
        def restore() -> None:
            if vars(owner).get(name) is proxy:  # or the project has put its own there
                python_internals.force_attribute(owner, name, stock) if was_own else delattr(owner, name)

    def is_parents(self, path: Any) -> bool:
        """Return whether a path exists and this process has not made it. One that doesn't is recorded as made."""
        if not _is_path(path):
            return False
        path = Path(os.fsdecode(path)).absolute()
        if not os.path.lexists(path):
            made_here.add(path)
        return not is_made_here(path)

    def is_changed(self, path: Any) -> bool:
        """Return whether the job has changed a file, as it has if the parent's run of this code wrote to it."""
        return _time(path) >= self._first_import and self.is_parents(path)

    def predates_import(self, path: Any) -> bool:
        """Return whether a file's last change came before this import, so that native code here has not made it."""
        return self.is_parents(path) and os.path.isfile(path) and _time(path) < self._began


def is_made_here(path: Path) -> bool:
    return not made_here.isdisjoint([path, *path.parents])


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _time(path: Any) -> float:
    try:
        return os.path.getmtime(path) if _is_path(path) else 0
    except (OSError, ValueError):  # a command's word need not be a path
        return 0


class _Proxy(wrapt.CallableObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """Passes for the stock function or class in all but its calls, since a module imported meanwhile may keep it."""

    def __init__(self, stock: Any, threads: set[threading.Thread], replacement: Callable[..., Any]) -> None:
        super().__init__(stock)
        self._self_threads, self._self_replacement = threads, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_replaced = self._self_threads and threading.current_thread() in self._self_threads
        return (self._self_replacement if is_replaced else self.__wrapped__)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and type(self.__wrapped__) in (types.FunctionType, types.MethodDescriptorType)
        return types.MethodType(self, instance) if is_method else self

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[Any, ...]:
        return (self.__wrapped__,)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)
