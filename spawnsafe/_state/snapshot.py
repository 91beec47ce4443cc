"""Writes the parent's state into a payload, as optional steps around the root. Loading them sets it in the child.

The order is: twins, Python's and torch's settings, the project's fields, providers, the root, the script's unread
globals, and the random streams. One pickler writes them all, so a global that is also an argument stays one object.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import definer, globals_read, is_storage, native_base, pickles_itself
from spawnsafe._base.options import Inherit, pass_on
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, Unsendable
from spawnsafe._pickling.pack import NotInherited, Packer, Writer, can_overflow_stack
from spawnsafe._project.modules import Project
from spawnsafe._state import fields, logs, providers, settings
from spawnsafe._state.discovery import Discovery, Step
from spawnsafe._state.libraries import libraries_beside
from spawnsafe._upstream import torch_internals

# A global of the script that no known code reads is sent only up to this many bytes.
_UNREAD_LIMIT = 1 << 18
# These notes tell of a difference from the parent that `inherit` removes.
_OBSOLETE_NOTES = ("inferred-global", "rebound-global")


class Snapshot:
    """The state that is captured once, however many passes the packing takes.

    Ranks continue the random streams, and workers don't. If `inherit` is off, this is the state that a rank of the
    fork fallback has: all but torch's settings and the random streams.
    """

    def __init__(self, inherit: Inherit, to_ranks: bool, copies_tensors: bool) -> None:
        """With `copies_tensors`, the tensors among the arguments are private copies too, as under fork."""
        self.continues_streams, self.copies_tensors = to_ranks and bool(inherit), copies_tensors
        self.project = Project(inherit.packages)
        self.libraries = libraries_beside(inherit.packages)
        self.patches = self.libraries.patches(self.project)
        captured = settings.capture_python() | (settings.capture_torch() if inherit else {})
        self.settings = [Step(Call(pass_on, inherit), "inherit"), *_calls(captured)]
        self.providers: list[Step] = []
        self.failed_providers: list[NotInherited] = []
        self.twins: dict[int, tuple[object, Call]] = {}
        for name, provider in providers.active().items():
            self._capture(name, provider)
        # Last, because restoring a library may set a logger's level.
        self._capture("logging", providers.Provider(lambda: logs.capture(self.twins), _rebuild.ignore, "logging"))
        for_ranks = settings.capture_modes() | settings.capture_random_streams() if self.continues_streams else {}
        self.last = _calls(for_ranks)

    def before_import(self) -> Callable[[], None]:
        return functools.partial(logs.keep_files, logs.files())

    def write(self, packer: Packer, writer: Writer) -> None:
        _Pass(self, packer, writer).write()

    def _capture(self, name: str, provider: providers.Provider) -> None:
        try:
            state = provider.capture()
        except Exception as error:
            self.failed_providers.append(NotInherited("provider-failed", name, type(error)))
            return
        if isinstance(state, providers.Parts):
            self.providers += [Step(call, f"{name}: {key}") for key, call in state.items()]
            self.twins.update(state.twins)
        else:
            self.providers.append(Step(Call(provider.restore, state), name))
        if not provider.package:  # for the child's own children
            register = Call(providers.register_state, name, provider.capture, provider.restore)
            self.providers.append(Step(register, name, silent=True))


def _calls(captured: dict[str, settings.Captured]) -> list[Step]:
    return [Step(Call(restore, value), name) for name, (restore, value) in captured.items()]


def _script_globals(steps: list[Step]) -> frozenset[str]:
    return frozenset(step.name for step in steps if step.name and step.path == f"__main__.{step.name}")


class _TooLarge(Exception):
    pass


class _LimitedStream(io.BytesIO):
    limit = 0

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit:
            raise _TooLarge
        return super().write(data)


class _Pass:
    """One pass of a pickler over the state and the root."""

    def __init__(self, snapshot: Snapshot, packer: Packer, writer: Writer) -> None:
        self._snapshot, self._packer, self._writer = snapshot, packer, writer
        self._payload, self._converter = writer.payload, writer.payload.converter
        self._step: Step | None = None  # None while the root and its extras are written
        self._root_is_written = False
        self._finalized: list[object] = []
        self._displaced = {(patch.module, patch.qualname) for patch in snapshot.patches}
        self._find_stock_conversion = self._converter.find_conversion
        discovery = Discovery(snapshot.project, snapshot.libraries, self._converter, snapshot.continues_streams)
        self._plan = discovery.run(snapshot.patches, snapshot.twins)

    def write(self) -> None:
        snapshot, plan, payload = self._snapshot, self._plan, self._payload
        self._converter.find_conversion = self._find_conversion
        self._converter.conversions.clear()
        try:
            payload.not_inherited += [*plan.not_inherited, *snapshot.failed_providers]
            if not self._writer.try_write([find for _, find in plan.twins.values()], ""):
                raise AssertionError("the calls that find twins hold only names and code")
            self._writer.pickler.alias(plan.twins.values())
            self._write_steps([*snapshot.settings, *plan.simple])
            failed = self._write_steps(plan.copies)
            incomplete = [step.holder for step in failed if step.holder is not None]
            if self._packer.receiver.inherited is None:
                self._packer.receiver.inherited = _script_globals(plan.copies) - _script_globals(failed)
            # Making a class by value runs `__init_subclass__`, which may count or register it a second time.
            again = [step._replace(call=Call(step.call.function, *step.call.args)) for step in plan.simple]
            self._write_steps([*(again if self._made_a_class() else ()), *plan.last, *snapshot.providers])
            self._writer.try_write(Call(fields.retry_imports), "")
            self._writer.write_root(self._packer.root)
            self._root_is_written = True
            if any(id(holder) in self._reachable for holder in incomplete):
                self._blame_root()
            self._write_extras()
            self._converter.speculating = True
            self._write_steps(self._small_ones(plan.unread))
            self._write_extras()
            if self._finalized:
                self._writer.try_write(Call(fields.never_finalize, self._finalized), "")
            self._write_steps(snapshot.last)
            payload.notes[:] = [note for note in payload.notes if note.kind not in _OBSOLETE_NOTES]
        finally:  # the converter outlives this pass, and must not keep the caller's objects alive in a cycle
            self._converter.find_conversion = self._find_stock_conversion
            self._converter.conversions.clear()

    def _write_steps(self, steps: list[Step]) -> list[Step]:
        """Write each step that can be written, and return the others."""
        failed, notes = [], self._payload.notes
        for step in steps:
            matters = not step.silent and (step.name is None or step.name in self._plan.names_used)
            self._step, noted, finalized = step, len(notes), len(self._finalized)
            if not self._writer.try_write(step.call, step.path if matters else ""):
                failed.append(step)
                del self._finalized[finalized:]
                if not step.silent:
                    subject = None if step.value is None else type(step.value)
                    self._payload.not_inherited.append(NotInherited("not-inherited", step.path, subject, matters))
            elif len(notes) > noted:
                # A forked child has its own copy of each lock too, and the name saves a search for the path.
                kept = [note for note in notes[noted:] if matters and note.kind != "idle-primitive"]
                notes[noted:] = [note._replace(name=note.name or step.path) for note in kept]
        self._step = None
        return failed

    def _write_extras(self) -> None:
        for step, _ in self._converter.unwritten_extras() if self._packer.with_extras else ():
            if not self._writer.try_write(step, step.name) and not self._converter.speculating:
                reported = {each.path.removeprefix("__main__.") for each in self._payload.not_inherited if each.matters}
                if step.name.removeprefix("<global ").removesuffix(">") not in reported:
                    self._payload.not_inherited.append(NotInherited("not-inherited", step.name, type(step.args[-1])))

    def _made_a_class(self) -> bool:
        return any(issubclass(note.subject, type) for note in self._payload.notes if note.kind == "by-value")

    def _blame_root(self) -> None:
        """Refuse an argument that can't be sent whole, as without `inherit`, although it is a global too."""
        alone = dataclasses.replace(self._packer, snapshot=None).pack()
        alone.close()
        if alone.culprits and self._payload.tracer is None:
            raise Unsendable("unpicklable")  # the packer goes on to the tracing pickler
        self._payload.culprits.extend(alone.culprits)

    def _small_ones(self, steps: list[Step]) -> list[Step]:
        """Return the steps that are small and can be written. They are tried apart, where a failure costs little."""
        stream = _LimitedStream()
        trial = self._packer.new_payload(stream)
        writer, small = Writer(trial, trace=can_overflow_stack()), []
        for step in steps:
            trial.converter.speculating = True
            stream.limit, attached = stream.tell() + _UNREAD_LIMIT, len(trial.attachments)
            fits = False
            with contextlib.suppress(_TooLarge, RecursionError):
                fits = writer.try_write(step.call, "")
                fits = fits and sum(map(_size, trial.attachments[attached:])) < _UNREAD_LIMIT
            if fits:
                small.append(step)
                continue
            if stream.tell() > stream.limit - _UNREAD_LIMIT:  # or a later step would get this one's objects for free
                trial = self._packer.new_payload(stream := _LimitedStream())
                writer = Writer(trial, trace=can_overflow_stack())
            self._payload.not_inherited.append(NotInherited("unread", step.path, type(step.value), matters=False))
        return small

    # --- Conversions that differ with `inherit` ---

    def _find_conversion(self, cls: type, converter: Converter) -> Conversion | None:
        stock = self._find_stock_conversion(cls, converter)
        special: Callable[[Any], Reduction]
        if "torch" in sys.modules and cls is sys.modules["torch"].UntypedStorage:
            special = self._private_storage
        elif self._displaced and issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType):
            special = self._displaced_original
        elif definer(cls, "__del__") and not issubclass(cls, io.IOBase):
            special = self._note_finalizer
        elif cls in self._snapshot.libraries.types and native_base(cls) is object and not pickles_itself(cls):
            special = self._library_marker
        else:
            return stock

        def convert(obj: Any, converter: Converter) -> Reduction:
            reduction = special(obj)
            return stock(obj, converter) if reduction is NotImplemented and stock else reduction

        return convert

    def _private_storage(self, storage: Any) -> Reduction:
        """Copy a storage that only `inherit` brings. Sharing would move the parent's, and connect the children."""
        identity = torch_internals.storage_identity(storage)
        key = ("private storage", identity)
        is_argument = self._step is None or (
            not self._root_is_written and bool({("storage", identity), id(self._step.value)} & self._reachable)
        )
        if ("storage", identity) in self._converter.attachments:
            return NotImplemented
        if storage.device.type == "meta" or (storage.device.type == "cpu" and storage.is_shared()):
            return NotImplemented
        if is_argument and not self._snapshot.copies_tensors:
            return NotImplemented
        if not is_argument and storage.device.type != "cpu":  # opening it would start the device in each child
            raise Unsendable("live-only")

        def make() -> Call:
            memory = torch_internals.storage_memory(storage.cpu())
            function, args = self._converter.attach(key, pickle.PickleBuffer(memory))
            return Call(fields.private_storage, Call(function, *args), str(storage.device))

        return _rebuild.last, (self._converter.once(key, make),)

    def _displaced_original(self, obj: Any) -> Reduction:
        """Send a library's function or class by name, although a patch has taken that name."""
        name = getattr(obj, "__module__", None), obj.__qualname__
        if name not in self._displaced or self._snapshot.project.owns(obj):
            return NotImplemented
        return fields.original, (*name, fields.describe_layers(obj))

    def _library_marker(self, obj: Any) -> Reduction:
        """Send a library's marker, such as `dataclasses.MISSING`, by name. A copy would not be that marker."""
        names = self._snapshot.libraries.names_of(obj) if self._step and not fields.read(obj, "attribute") else []
        return (fields.library_constant, (names, type(obj))) if names else NotImplemented

    def _note_finalizer(self, obj: Any) -> Reduction:
        if self._step is not None:
            self._finalized.append(obj)
        return NotImplemented

    @functools.cached_property
    def _reachable(self) -> set[object]:
        """The ids of the objects that the root would bring without `inherit`, and the keys of their storages.

        This follows references, which is much quicker than pickling a large dataset a second time.
        """
        torch, receiver, found = sys.modules.get("torch"), self._packer.receiver, set[object]()
        special = (types.FunctionType, type, types.ModuleType, *([torch.Tensor, torch.UntypedStorage] if torch else []))
        level = [self._packer.root]
        while level:
            new = {id(obj): obj for obj in filter(gc.is_tracked, level) if id(obj) not in found}
            found.update(new)
            special_types = {cls for cls in set(map(type, new.values())) if issubclass(cls, special)}
            level = gc.get_referents(*[obj for obj in new.values() if type(obj) not in special_types])
            for obj in [obj for obj in new.values() if type(obj) in special_types]:
                if type(obj) is types.FunctionType:
                    level += self._brought_by(obj)
                elif isinstance(obj, type):
                    in_script = obj.__module__ in _rebuild.MAIN_NAMES
                    by_value = (in_script or self._snapshot.project.owns(obj)) and not receiver.can_import(obj)
                    members = [*vars(obj).values(), *obj.__bases__] if in_script or by_value else []
                    level += [each for each in members if by_value or callable(each)]
                elif is_storage(obj):
                    found.add(("storage", torch_internals.storage_identity(obj)))
                elif not isinstance(obj, types.ModuleType):
                    with contextlib.suppress(RuntimeError, NotImplementedError):  # a sparse tensor has no storage
                        found.add(("storage", torch_internals.storage_identity(obj.untyped_storage())))
                    level += vars(obj).values()
        return found

    def _brought_by(self, function: types.FunctionType) -> list[Any]:
        """Return what sending a function brings along without `inherit`."""
        receiver = self._packer.receiver
        brought = (
            []
            if receiver.can_import(function)
            else [function.__closure__, *fields.read(function, "attribute").values()]
        )
        module, script = receiver.module_of(function.__globals__), receiver.script
        if module is None:
            brought += globals_read(function).values()
        elif module in _rebuild.MAIN_NAMES and script is not None:
            is_code = (type, types.FunctionType)
            reads = globals_read(function).items()
            brought += [value for name, value in reads if not script.binds(name) or isinstance(value, is_code)]
        return brought


def _size(attachment: Any) -> int:
    if is_storage(attachment):
        return 0 if attachment.device.type == "cpu" and attachment.is_shared() else attachment.nbytes()
    return attachment.raw().nbytes if type(attachment) is pickle.PickleBuffer else 0
