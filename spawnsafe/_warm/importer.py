"""Imports libraries ahead of need, and finds those whose import must happen in each child after all."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._base.import_hooks import ImportHook
from spawnsafe._child import bootstrap
from spawnsafe._project.origin import is_project
from spawnsafe._warm import inputs, preload, random_streams
from spawnsafe._warm.inputs import ImportRecord

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class Importer:
    """Runs in a warm process. `obstacle()` names what the latest import has left that rules out its use, if any."""

    def __init__(self, obstacle: Callable[[], str | None] = lambda: None) -> None:
        self.record, self.generators = ImportRecord(), random_streams.UnseededGenerators()
        self.set_variables: dict[str, str] = {}
        self._obstacle = obstacle
        # `import torch` loads the backends of other devices. TorchTPU's starts libtpu, and reads RANK once.
        self._backends = list(importlib.metadata.entry_points(group="torch.backends"))
        self._device_packages = {"torch_tpu", *(preload.package_of(entry.module) for entry in self._backends)}
        self._refused: list[str] = []

    def import_all(self, names: list[str]) -> ImportRecord:
        before = dict(os.environ)
        sys.meta_path.insert(0, hook := ImportHook(self._device_packages, self._refuse))
        with gc_paused():
            for name in names:
                is_new = name not in sys.modules and preload.package_of(name) not in self._device_packages
                if is_new and not self.record.unfit and (why := self._import(name)):
                    self.record.unfit[preload.package_of(name)] = f"importing {name} {why}"
        sys.meta_path.remove(hook)
        self.set_variables.update(os.environ.items() - before.items())
        self.record.modules.update(names, sys.modules)
        importlib.invalidate_caches()  # a child must see the files that are there when it starts
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        return self.record

    def finish(self) -> None:
        """Complete the imports in a child that has been given its Process."""
        if self._backends and "torch" in sys.modules:
            bootstrap.before_script.append(self._load_backends)

    def _import(self, name: str) -> str | None:
        """Import a module. Return why it is unfit, if it is."""
        modules, is_core = set(sys.modules), preload.is_core(name)
        seeds = None if is_core else random_streams.global_seeds()
        with contextlib.ExitStack() as stack:
            if self._backends and name == "torch":
                stack.enter_context(_without_autoload())
            variables = stack.enter_context(inputs.recording_variables())
            stack.enter_context(self.generators.recording())
            if not is_core:
                stack.enter_context(inputs.recording_files(self.record.files))
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:  # a child that needs the module will meet the error, and report it
                if not is_core:
                    return f"raises {type(error).__name__}"
        for variable in variables:
            self.record.variables.setdefault(variable, set()).update([] if is_core else [preload.package_of(name)])
        if self._refused:
            return f"imports {self._refused[0]}, which belongs to a device"
        if own := list(filter(is_project, sys.modules.keys() - modules)):
            return f"imports {min(own)}, which is not installed and so may change"
        if not is_core and random_streams.were_seeded(seeds):
            return "sets a seed"
        return self._obstacle()

    def _refuse(self, name: str, module: object) -> NoReturn:
        self._refused.append(name)
        raise ImportError(f"{name} is never imported ahead of need")

    def _load_backends(self) -> None:
        if os.environ.get(_AUTOLOAD, "1") == "1":
            for entry in self._backends:
                entry.load()()


@contextlib.contextmanager
def _without_autoload() -> Iterator[None]:
    before, os.environ[_AUTOLOAD] = os.environ.get(_AUTOLOAD), "0"
    try:
        yield
    finally:
        os.environ.pop(_AUTOLOAD) if before is None else os.environ.update({_AUTOLOAD: before})
