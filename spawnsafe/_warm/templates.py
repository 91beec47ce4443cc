"""Forks a DataLoader's workers from a process that has loaded the dataset, and keeps that process between epochs.

    warm server (libraries) -> project server (the script) -> template (state and dataset) -> workers

Each is a fork of the one before. If a template can't be forked safely, workers are forked from the project server and
load the dataset themselves. If that can't either, they come from the warm server.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import util
from typing import Any

import xxhash

from spawnsafe._base.inspection import is_storage
from spawnsafe._child import bootstrap, worker
from spawnsafe._ipc.payload_file import WHOLE, Part, PayloadFile
from spawnsafe._ipc.process_stub import main_script_import
from spawnsafe._ipc.protocol import ScriptImportError
from spawnsafe._pickling.pack import Payload
from spawnsafe._upstream import torch_internals
from spawnsafe._warm import idle
from spawnsafe._warm.fork_server import GONE, ForkServer, Server
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.load_hooks import may_read_unseen
from spawnsafe._warm.server import LoadRequest, Role
from spawnsafe._warm.source import LoaderStart, Request

# A program may have a loader for each of a hundred test sets, and each template holds a copy of the state.
_MOST_KEPT = 8
# The kinds of note for other libraries' handles, which must not cross a fork.
_HANDLES = ("reopened", "rebuilt")
# Makes a request for the libraries that the workers need. Gives None if no process can import them ahead of need.
WithImports = Callable[[Callable[[Request], Server]], Server | None]


@dataclass
class _Loaded:
    """A server, if there is one, and what it has loaded."""

    server: Server | None = None
    contents: object = None
    is_unfit: bool = False
    # Whether the latest start found other contents, as each does if the dataset is told its epoch.
    has_changed: bool = False
    # Shared storages are compared by address, so they must not be freed.
    storages: list[Any] = field(default_factory=list)
    # Waits for workers that were asked for before it was known whether the contents still hold.
    ahead: Callable[[], list[IdleChild]] | None = None

    def fork(self, contents: object, count: int, role: Role) -> list[IdleChild]:
        """Return idle children, or none unless the server has these contents."""
        if self.server is None or self.contents != contents or not self.server.is_current():
            return []
        wait, self.ahead = self.ahead or self.server.fork(count, role), None
        return wait()

    def replace(self, idle_children: list[IdleChild], modules: list[str], contents: object, load: Any) -> None:
        """Make an idle child the server, and have it call `load`."""
        self.close()
        if not idle_children:
            return
        self.server, self.contents = Server(*idle_children[0], modules), contents
        is_ready = False
        try:
            with main_script_import(False):
                self.server.ask(LoadRequest(idle.surroundings("spawnsafe-template"), load))
            if (record := self.server.wait_for_record()).script_has_failed:
                raise ScriptImportError
            for why in record.unfit.values():
                util.info("spawnsafe: workers can't be forked after this load, which %s", why)
                self.is_unfit = True
            is_ready = not self.is_unfit
        except GONE:
            pass
        finally:
            if not is_ready:
                self.close()

    def close(self) -> None:
        wait, self.ahead = self.ahead, None
        for child in wait() if wait else ():
            child.discard()
        server, self.server, self.storages = self.server, None, []
        if server is not None:
            server.close()


class Templates:
    """The project server, and a template for each live loader."""

    def __init__(self, source: ForkServer) -> None:
        self._source, self._project = source, _Loaded()
        self._templates: dict[int, _Loaded] = {}  # by the id of the loader
        util.Finalize(None, self.close, exitpriority=-100)

    def fork_ahead(self, loader: Any, count: int) -> None:
        """Have a loader's template fork, on another core, while this process packs the dataset to compare it."""
        template = self._template_of(loader)
        if template.server is not None and template.ahead is None and not template.has_changed:
            template.ahead = template.server.fork(count, Role.WORKER)

    def drop_ahead(self, loader: Any) -> None:
        if (template := self._template_of(loader)).ahead is not None:
            template.close()

    def fork(self, start: LoaderStart, with_imports: WithImports) -> tuple[list[IdleChild], Part] | None:
        """Return a loader's workers, and the part of the payload that they have yet to load."""
        project = start.config.main_script, start.config.setup, start.config.before_import
        template = self._template_of(start.loader)
        root = None if template.is_unfit else _contents(start.payload)
        children = template.fork((project, root), start.count, Role.WORKER)
        template.has_changed = template.server is not None and not children
        if not children:
            template.close()
        if not children and root is not None:
            part = Part.through_root(start.payload)
            file = start.stack.enter_context(contextlib.closing(PayloadFile(start.payload, 1, "spawn", part=part)))
            forked = self._fork_project(start, project, with_imports, 1, Role.SERVER)
            modules = self._project.server.modules if self._project.server else []
            template.replace(forked, modules, (project, root), functools.partial(worker.load_template, file))
            template.storages = list(filter(is_storage, start.payload.attachments[part.attachments]))
            children = template.server.fork(start.count, Role.WORKER)() if template.server else []
        if not children:
            children = self._fork_project(start, project, with_imports, start.count, Role.WORKER)
            return (children, WHOLE) if children else None
        converter = start.payload.converter
        is_unsure = any(may_read_unseen(cls, converter.start.packages) for cls in converter.met_types)
        is_for_one_epoch = start.loader.persistent_workers or is_unsure
        if is_for_one_epoch or sum(bool(t.server) for t in list(self._templates.values())) > _MOST_KEPT:
            start.stack.callback(template.close)
        return children, Part.after_root(start.payload)

    def close(self) -> None:
        for loaded in [*self._templates.values(), self._project]:
            loaded.close()

    def close_after_fork(self) -> None:
        for loaded in [*self._templates.values(), self._project]:
            if loaded.server is not None:
                loaded.server.close_after_fork()
                loaded.server = loaded.ahead = None

    def _template_of(self, loader: Any) -> _Loaded:
        if (key := id(loader)) not in self._templates:
            self._templates[key] = _Loaded()
            util.Finalize(loader, lambda: self._templates.pop(key).close())
        return self._templates[key]

    def _fork_project(
        self, start: LoaderStart, contents: object, with_imports: WithImports, count: int, role: Role
    ) -> list[IdleChild]:
        project = self._project
        project.is_unfit &= project.contents == contents
        if project.is_unfit:
            return []
        if children := project.fork(contents, count, role):
            return children
        project.close()
        if (warm := with_imports(self._source.server_for)) is not None:
            load = functools.partial(bootstrap.bootstrap, start.config)
            project.replace(warm.fork(1, Role.SERVER)(), warm.modules, contents, load)
        return project.server.fork(count, role)() if project.server else []


def _contents(payload: Payload) -> object:
    """Return what tells a payload, up to the end of its root, from any other. None if each worker must load it."""
    part = Part.through_root(payload)
    attachments = list(map(_identity, payload.attachments[part.attachments]))
    if None in attachments or not payload.root_notes.isdisjoint(_HANDLES):
        return None
    statuses = (os.fstat(file.fileno()) for file in list(payload.descriptors.values())[part.descriptors])
    stream = xxhash.xxh3_128_digest(payload.stream.getbuffer()[: payload.segments[0][0].stop])
    files = [(status.st_dev, status.st_ino) for status in statuses]
    return stream, attachments, files


def _identity(attachment: Any) -> object:
    if type(attachment) is pickle.PickleBuffer:
        return xxhash.xxh3_128_digest(attachment.raw())
    # Memory that is shared by name counts its users, and a template ends without freeing its objects.
    is_countless = (
        is_storage(attachment) and sys.modules["torch"].multiprocessing.get_sharing_strategy() != "file_system"
    )
    return torch_internals.storage_identity(attachment) if is_countless and attachment.device.type == "cpu" else None
