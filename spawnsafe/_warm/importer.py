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
from spawnsafe._ipc.protocol import ScriptImportError
from spawnsafe._project.origin import is_project
from spawnsafe._warm import inputs, preload, seeds
from spawnsafe._warm.inputs import ImportRecord

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# What the libraries' imports have set in this process, as they would again in a new one.
set_variables: dict[str, str] = {}


class Importer:
    """Runs in a warm process. `obstacle()` names what the latest import has left that rules out its use, if any."""

    def __init__(self, obstacle: Callable[[], str | None] = lambda: None) -> None:
        self.record, self.generators = ImportRecord(), seeds.UnseededGenerators()
        self.modules: set[str] = set()  # those that this process has, or has tried
        self.packages: set[str] = set()  # of the modules that it was asked for
        self._obstacle = obstacle
        # `import torch` loads the backends of other devices. TorchTPU's starts libtpu, and reads RANK once.
        self._backends = list(importlib.metadata.entry_points(group="torch.backends"))
        self._device_packages = {"torch_tpu", *(preload.package_of(entry.module) for entry in self._backends)}
        self._refused: list[str] = []

    def import_all(self, names: list[str]) -> ImportRecord:
        self.packages.update(map(preload.package_of, names))
        self._import_new({name: preload.unit_of(name) for name in names if name not in self.modules})
        return self.record

    def learn(self, name: str, ranks_variables: dict[str, str]) -> None:
        """Import a module that a rank has imported as it ran, at which time it had set these variables."""
        if name not in self.modules:
            self._import_new({name: preload.LEARNED})
        for variable, value in ranks_variables.items():
            if preload.LEARNED in self.record.variables.get(variable, ()) and os.environ.get(variable) != value:
                self.record.unfit[preload.LEARNED] = f"a late import reads {variable}"

    def load(self, load: Callable[[], None], obstacle: Callable[[], str | None]) -> None:
        """Run the project's code. Record what it reads, and why this process is then of no use, if it isn't."""
        why = None
        with self._recording(with_files=True) as variables:
            try:
                load()
            except BaseException as error:  # a child that starts without this process will meet it, and report it
                why = f"raises {type(error).__name__}"
                self.record.script_has_failed = isinstance(error, ScriptImportError)
        self.generators.forget_restored()
        self.record.variables.update({name: set() for name in variables - self.record.variables.keys()})
        if why := why or obstacle():
            self.record.unfit["load"] = why
        self._settle()

    def finish(self) -> None:
        """Complete the imports in a child that is about to import the script."""
        if self._backends and "torch" in sys.modules:
            bootstrap.before_script.append(self._load_backends)

    def _import_new(self, units: dict[str, str]) -> None:
        """Import modules, each of which is given with what is to be left out if it turns out to be unfit."""
        if not units:
            return
        before = dict(os.environ)
        sys.meta_path.insert(0, hook := ImportHook(self._device_packages, self._refuse))
        with gc_paused():
            for name, unit in units.items():
                is_new = name not in sys.modules and preload.package_of(name) not in self._device_packages
                if is_new and not self.record.unfit and (why := self._import(name, unit)):
                    self.record.unfit[unit] = f"importing {name} {why}"
        sys.meta_path.remove(hook)
        set_variables.update(os.environ.items() - before.items())
        self.modules.update(units)
        self._settle()

    def _settle(self) -> None:
        self.modules.update(sys.modules)
        importlib.invalidate_caches()  # a child must see the files that are there when it starts
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()

    @contextlib.contextmanager
    def _recording(self, with_files: bool) -> Iterator[set[str]]:
        files = inputs.recording_files(self.record.files) if with_files else contextlib.nullcontext()
        with inputs.recording_variables() as variables, self.generators.recording(), files:
            yield variables

    def _import(self, name: str, unit: str) -> str | None:
        """Import a module. Return why it is unfit, if it is."""
        modules, is_learned = set(sys.modules), unit == preload.LEARNED
        is_core = preload.is_core(name) and not is_learned
        before_import = None if is_core else seeds.global_seeds()
        autoload = _without_autoload() if self._backends and name == "torch" else contextlib.nullcontext()
        with autoload, self._recording(with_files=not is_core) as variables:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:  # a child that needs the module will meet the error, and report it
                if not is_core and not is_learned:
                    return f"raises {type(error).__name__}"
        for variable in variables:
            self.record.variables.setdefault(variable, set()).update([] if is_core else [unit])
        if self._refused:
            return f"imports {self._refused[0]}, which belongs to a device"
        own = list(filter(is_project, sys.modules.keys() - modules))
        if own and not preload.is_core(name):
            return f"imports {min(own)}, which is not installed and so may change"
        # Leaving torch out would make every start cold. So what it takes from PYTHONPATH stays, until that changes.
        files = (str(sys.modules[module].__file__) for module in own)
        self.record.files.update({file: inputs.stamp(file) for file in files})
        if not is_core and seeds.were_seeded(before_import):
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
