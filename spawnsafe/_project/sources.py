"""Keeps the project's code as this process runs it, so that an edit on disk does not reach children with its state."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import marshal
import mmap
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import IO, Any

from spawnsafe._base.inspection import set_class_attribute
from spawnsafe._platform import system
from spawnsafe._project import main_guard
from spawnsafe._project.functions import CODE_TYPES, functions_of_module, layers_of
from spawnsafe._project.modules import Project
from spawnsafe._upstream import mp_internals
from spawnsafe._upstream.python_internals import nested_code
from spawnsafe._upstream.torch_internals import is_scripted_class

# The attribute of a module's loader that holds its code. A reload makes a new loader, and so takes the new code.
_CODE = "_spawnsafe_code"
_BYTECODE_HEADER = 16
# In seconds. The start of a process is counted from the boot, whose time is rounded.
_CLOCK_ERROR = 2


def keep(project: Project) -> list[str]:
    """Keep the code of each of the project's modules. Return those whose file has changed before that could be done."""
    edited = []
    for name, namespace in project.modules.items():
        loader = namespace.get("__loader__")
        if type(loader) is SourceFileLoader and code_of(namespace) is None:
            setattr(loader, _CODE, _code_as_run(name, namespace, loader))
            edited += [name] * (code_of(namespace) is None)
    return edited


def code_of(namespace: Mapping[str, Any]) -> types.CodeType | None:
    """Return what `keep` has kept of a module."""
    return getattr(namespace.get("__loader__"), _CODE, None)


def _code_as_run(name: str, namespace: dict[str, Any], loader: SourceFileLoader) -> types.CodeType | None:
    frames = main_guard.main_thread_frames() if name == "__main__" else []
    if frames and frames[0].namespace is namespace:
        return frames[0].code
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
        if is_older_than_process(loader.path):
            return loader.get_code(loader.name)
    codes = (function.__code__ for function in functions_of_module(namespace))
    running = {_meaning(code) for code in codes if code.co_filename == loader.path}
    for read in (_compiled_code, _cached_code):  # the import may have left the bytecode of the file as it was
        with contextlib.suppress(OSError, SyntaxError, ValueError, EOFError, NotImplementedError):
            if running <= set(map(_meaning, _all_code(code := read(loader.path)))):
                return code
    return None


def is_older_than_process(path: str) -> bool:
    """Return whether a file is sure to be as it was when this process read it, whenever that was."""
    status = os.stat(path)
    return max(status.st_mtime, status.st_ctime) < _process_start()


def _process_start() -> float:
    import psutil

    return psutil.Process().create_time() - _CLOCK_ERROR


def _first_import() -> float:
    """Return a time before the project's first import: here, or in the ancestor whose code this process has."""
    return next((each.first_import for each in sys.meta_path if type(each) is KeptFinder), None) or _process_start()


def _cached_code(path: str) -> types.CodeType:
    return marshal.loads(Path(importlib.util.cache_from_source(path)).read_bytes()[_BYTECODE_HEADER:])


def _compiled_code(path: str) -> types.CodeType:
    return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for nested in nested_code(code):
        yield from _all_code(nested)


def _meaning(code: types.CodeType) -> object:
    """Return what a piece of code does, without its line numbers."""
    constants = tuple(_meaning(each) if type(each) is types.CodeType else (type(each), each) for each in code.co_consts)
    return code.co_code, code.co_names, code.co_varnames, constants


@dataclass(frozen=True)
class KeptSources:
    """The kept code in a file without a name. Pickle it while a child starts, and it loads as a `KeptFinder`."""

    file: IO[bytes]

    @staticmethod
    def of(project: Project) -> KeptSources:
        kept = ((namespace, code_of(namespace)) for namespace in project.modules.values())
        return _write(tuple((_key(each), each["__file__"], _folders(each), code) for each, code in kept if code))

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptFinder, (system.InheritedFile(self.file.fileno()), _first_import())


def _key(namespace: dict[str, Any]) -> str:
    return getattr(namespace.get("__spec__"), "name", "__main__")


def _folders(namespace: dict[str, Any]) -> tuple[str, ...] | None:
    return tuple(namespace["__spec__"].submodule_search_locations or ()) if "__path__" in namespace else None


@functools.lru_cache(maxsize=1)
def _write(modules: tuple[tuple[Any, ...], ...]) -> KeptSources:
    file = system.anonymous_file()
    file.write(marshal.dumps({name: (path, folders, marshal.dumps(code)) for name, path, folders, code in modules}))
    file.flush()
    weakref.finalize(kept := KeptSources(file), file.close)
    return kept


class KeptFinder:
    """A finder for a child's `sys.meta_path`, which imports each module once from the parent's code."""

    def __init__(self, file: system.InheritedFile, first_import: float) -> None:
        self.first_import = first_import
        with open(file.fd, "rb"), mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ) as data:
            self._modules: dict[str, tuple[str, Any, bytes]] = marshal.loads(data)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules or target is not None:  # a reload asks for the file
            return None
        file, folders, code = self._modules[name]
        loader = _KeptLoader(name, file)
        setattr(loader, _CODE, marshal.loads(code))
        places = None if folders is None else list(folders)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=places)

    def import_script(self, module: str | None) -> bool:
        """Import the script, or the `module` that was run with -m. Return False if it has not been kept."""
        if (spec := self.find_spec(module or "__main__")) is None:
            return False
        if spec.parent:
            importlib.import_module(spec.parent)
        script = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
        vars(script).update(__file__=spec.origin, __loader__=spec.loader, __cached__=None, __package__=spec.parent)
        script.__spec__ = spec if module else None
        exec(getattr(spec.loader, _CODE), vars(script))
        mp_internals.set_script(script)
        script.__name__ = "__main__"  # as under fork, since it names loggers and the entries of registries
        _rename_definitions(vars(script).values())
        return True


def _rename_definitions(values: Iterable[Any]) -> None:
    for each in [layer for value in values for layer in layers_of(value)]:
        if type(each) in CODE_TYPES and each.__module__ == "__mp_main__":
            each.__module__ = "__main__"
        elif issubclass(type(each), type) and each.__module__ == "__mp_main__" and not is_scripted_class(each):
            # Python 3.13 forgets a class's line with its module, and `inspect.getsource` needs it.
            line = {name: value for name, value in vars(each).items() if name == "__firstlineno__"}
            for name, value in {"__module__": "__main__", **line}.items():
                set_class_attribute(each, name, value)
            _rename_definitions(vars(each).values())


def repeating() -> contextlib.AbstractContextManager[None]:
    """Return the block in which a child runs kept code. Only such a child needs that module, or wrapt."""
    from spawnsafe._project.reimport import patching

    return patching.repeating(_first_import())


class _KeptLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        return getattr(self, _CODE)

    def exec_module(self, module: types.ModuleType) -> None:
        with repeating():
            super().exec_module(module)
