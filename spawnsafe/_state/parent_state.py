"""The parent's state, as it is when a start is fork's. writer.py puts it into a payload."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.options import Inherit, pass_on
from spawnsafe._pickling import identities
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.pack import NotInherited, Packer, Writer
from spawnsafe._platform import signal_handlers
from spawnsafe._project import sources
from spawnsafe._project.bytecode import strings_compared_by_identity
from spawnsafe._project.modules import Project
from spawnsafe._project.receiver_imports import is_registered_by_value
from spawnsafe._project.reimport.libraries import replacements
from spawnsafe._state import distributed, fork_hooks, logs, providers, random_streams, settings, streams
from spawnsafe._state.findings import REGISTERED_STATE
from spawnsafe._state.libraries import libraries_beside
from spawnsafe._state.plan import Captured, Step
from spawnsafe._state.usage import Usage
from spawnsafe._state.writer import StateWriter


@dataclass(frozen=True)
class BeforeImport:
    """What a child needs before it imports the script. Calling it sets that up, and returns the finder of the code."""

    code: Any  # a KeptSources, which loads as a KeptFinder
    log_files: tuple[str, ...]
    group: distributed.GroupStandIn | None
    packages: frozenset[str]
    writers: dict[str, Any]  # the libraries' functions that a repeated import replaces

    def __call__(self) -> sources.KeptFinder:
        sys.meta_path.insert(0, self.code)
        replacements.update(self.writers)
        logs.keep_files(self.log_files)
        fork_hooks.drop_while_loading(self.packages)
        if self.group is not None:
            distributed.install(self.group)
        return self.code


class ParentState:
    """Captures the state once, however many passes the packing takes."""

    def __init__(self, packer: Packer, runs_anything: bool) -> None:
        start, self._for_ranks = packer.start, packer.start.for_ranks
        project, libraries = Project(start.packages), libraries_beside(start.packages)
        self._edited = sources.keep(project)
        patches, handlers = libraries.patches(project), own_signal_handlers(project)
        outputs, hooks = streams.replaced(project), fork_hooks.of_project(project)
        roots = [packer.root, *(patch.value for patch in patches), *handlers.values(), *outputs.values(), *hooks]
        usage = Usage(project, packer.receiver.script, roots, runs_anything)
        self._captured = captured = Captured(project, libraries, patches, usage)
        python = {"inherit": Call(pass_on, Inherit(True, start.packages)), **settings.capture_python()}
        python |= {f"sys.{name}": Call(streams.reset, name, type(each).__qualname__) for name, each in outputs.items()}
        captured.settings += _steps(python | settings.capture_torch())
        self._log_files: list[tuple[Any, str]] = []
        for name, provider in providers.active().items():
            self._capture(name, provider)
        # Last, because restoring a library may set a logger's level.
        logging = providers.Provider(lambda: logs.capture(captured.counterparts), _rebuild.ignore, "logging")
        self._capture("logging", logging)
        usage.code.add(captured.settings, captured.providers)
        self._complete_usage()
        last = settings.capture_modes(start.for_ranks)
        last |= {name: Call(restore) for name, restore in random_streams.capture(start.for_ranks).items()}
        last |= {f"signal {number}": Call(signal_handlers.install, {number: each}) for number, each in handlers.items()}
        last |= {f"sys.{name}": Call(setattr, sys, name, each) for name, each in outputs.items()}
        if start.for_ranks:
            last["logging.basicConfig"] = Call(logs.replace_handlers_on_basic_config)
        captured.last += _steps(last)
        captured.last += map(_hook_step, hooks)

    def before_import(self, is_trial: bool) -> Callable[[], Any]:
        for stream, path in () if is_trial else self._log_files:
            logs.append_from_now_on(stream, path)
        group = None if self._for_ranks else distributed.default_group()
        project = self._captured.project
        return BeforeImport(sources.KeptSources.of(project), tuple(logs.files()), group, project.packages, replacements)

    def write(self, packer: Packer, writer: Writer) -> None:
        self._code_of_root = StateWriter(self._captured, packer, writer).write()

    def takes_in_late_code(self) -> bool:
        """Allow for code that a pass has met too deep in the root for the search. Return whether that adds anything."""
        code = self._captured.usage.code
        before = len(code.reads), self._captured.usage.modules()
        code.add_sent_code(self._code_of_root)
        self._complete_usage()
        return before != (len(code.reads), self._captured.usage.modules())

    def edited_files(self) -> list[str]:
        """Return the files that a child would import although they have changed."""
        modules = self._captured.project.modules
        imported = (name for name in self._edited if name in self._captured.usage.modules())
        return [modules[name]["__file__"] for name in imported if not is_registered_by_value(name)]

    def _complete_usage(self) -> None:
        (usage := self._captured.usage).complete()
        for function in usage.code.functions:
            identities.register_literals(strings_compared_by_identity(function.__code__))

    def _capture(self, name: str, provider: providers.Provider) -> None:
        captured = self._captured
        try:
            state = provider.capture()
        except Exception as error:
            kind = "provider-failed" if provider.package else REGISTERED_STATE
            captured.failed_providers.append(NotInherited(kind, name, type(error)))
            return
        if isinstance(state, providers.Parts):
            captured.providers += [Step(call, f"{name}: {key}") for key, call in state.items()]
            captured.counterparts.update(state.counterparts)
            self._log_files += state.log_files
        else:
            step = Step(Call(providers.restore_or_exit, name, provider.restore, state), name)
            captured.providers.append(step if provider.package else step._replace(failure_kind=REGISTERED_STATE))
        if not provider.package:  # for the child's own children
            register = Call(providers.register_state, name, provider.capture, provider.restore)
            captured.providers.append(Step(register, name, silent=True))


def own_signal_handlers(project: Project) -> dict[int, Any]:
    installed = signal_handlers.installed().items()
    return {number: each for number, each in installed if project.owns(each) or project.owns(type(each))}


def _hook_step(hook: fork_hooks.Hook) -> Step:
    """A hook that can't be sent is no loss if it is the parent's, or belongs to an object that can't travel either."""
    path = f"<the hook {getattr(hook.function, '__qualname__', type(hook.function).__name__)} for a fork>"
    step = Step(Call(fork_hooks.add, hook), path, hook.function, silent=hook.when == "after_in_parent")
    return step if hook.args or hasattr(hook.function, "__self__") else step._replace(failure_kind=REGISTERED_STATE)


def _steps(calls: dict[str, Call]) -> list[Step]:
    return [Step(call, name) for name, call in calls.items()]
