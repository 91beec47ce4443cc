"""Writes the parent's state into a payload, as optional steps around the root. Loading them sets it in the child.

The order is: counterparts, Python's and torch's settings, the project's fields, providers, the root, the globals that
no code reads, and the random streams. One pickler writes them all, so a global that is an argument too stays one.
What comes after the root may change from epoch to epoch without costing a new template.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import inspect
import io
import pickle
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import (
    definer,
    has_user_hooks,
    instance_dict,
    is_storage,
    namespace_of,
    native_base,
    pickles_itself,
    slots,
)
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, Unsendable, first_of, then
from spawnsafe._pickling.mapped_memory import shared_buffer
from spawnsafe._pickling.pack import NotInherited, Packer, Writer, can_overflow_stack
from spawnsafe._pickling.reducers import files, inferred, tensors
from spawnsafe._project.functions import CODE_TYPES, assigns_own_dict, unwrap_descriptor
from spawnsafe._project.modules import Project
from spawnsafe._report.placeholder import Placeholder
from spawnsafe._state import distributed, fields, findings, random_streams
from spawnsafe._state.checksums import digest, is_changed_in_place
from spawnsafe._state.discovery import Discovery, Step, is_simple, state_by_path
from spawnsafe._state.libraries import Libraries, Patch
from spawnsafe._state.usage import Usage
from spawnsafe._upstream import torch_internals
from spawnsafe._upstream.python_internals import global_uses

# A global that no known code reads is sent only up to this many bytes.
_UNREAD_LIMIT = 1 << 18


@dataclass
class Captured:
    """What `ParentState` has found."""

    project: Project
    libraries: Libraries
    patches: list[Patch]
    usage: Usage
    settings: list[Step] = field(default_factory=list)
    providers: list[Step] = field(default_factory=list)
    last: list[Step] = field(default_factory=list)
    failed_providers: list[NotInherited] = field(default_factory=list)
    counterparts: dict[int, tuple[object, Call]] = field(default_factory=dict)


class _TooLarge(Exception):
    pass


class _LimitedStream(io.BytesIO):
    limit = _UNREAD_LIMIT

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit:
            raise _TooLarge
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Reduction:
        if has_user_hooks(type(obj)):  # a hook may have side effects
            raise Unsendable("live-only")
        return NotImplemented


class StateWriter:
    """One pass of a pickler over the state and the root."""

    def __init__(self, state: Captured, packer: Packer, writer: Writer) -> None:
        self._state, self._packer, self._writer = state, packer, writer
        self._payload, self._converter = writer.payload, writer.payload.converter
        self._step: Step | None = None  # None while the root and its optional steps are written
        self._root_is_written = False
        self._finalized: list[object] = []
        self._displaced = {(patch.module, patch.qualname) for patch in state.patches}
        self._find_stock_conversion = self._converter.find_conversion
        discovery = Discovery(state.project, state.libraries, self._converter, state.usage)
        self._plan = discovery.run(state.patches, state.counterparts)

    def write(self) -> list[tuple[Any, bool]]:
        """Write everything, and return the code that the root has brought."""
        converter = self._converter
        converter.find_conversion = self._find_conversion
        converter.conversions.clear()
        try:
            incomplete = self._write_state()
            known = len(converter.code)
            converter.conversions.clear()  # so that it lists the root's types, whose classes the state may have sent
            self._writer.write_root(self._packer.root)
            self._root_is_written = True
            code_of_root = [*converter.code[known:], *((cls, True) for cls in converter.conversions)]
            if not converter.start.allows_placeholders and any(id(each) in self._reachable for each in incomplete):
                self._blame_root()
            self._write_optional_steps()
            self._write_unread()
            if self._finalized:
                self._writer.try_write(Call(fields.never_finalize, self._finalized), "")
            self._write_steps(self._state.last)
            return code_of_root
        finally:  # the converter outlives this pass, and must not keep the caller's objects alive in a cycle
            converter.find_conversion = self._find_stock_conversion
            converter.conversions.clear()

    def _write_state(self) -> list[object]:
        """Write all that comes before the root. Return the containers and instances that stay incomplete."""
        state, plan, receiver = self._state, self._plan, self._packer.receiver
        self._payload.not_inherited += [*plan.not_inherited, *state.failed_providers]
        if not self._writer.try_write([find for _, find in plan.counterparts.values()], ""):
            raise AssertionError("the calls that find counterparts hold only names and code")
        self._writer.pickler.alias(plan.counterparts.values())
        self._writer.try_write(inferred.imports_for(state.usage.code, self._converter), "")
        self._write_steps([*plan.imports, *state.settings, *plan.simple])
        failed = self._write_steps(plan.copies)
        for step in failed:
            self._write_stand_in(step, "not-inherited")
        receiver.inherit(filter(None, map(_script_global, plan.copies)))
        # Making a class by value runs `__init_subclass__`, which may count or register it a second time.
        again = [step._replace(call=Call(step.call.function, *step.call.args)) for step in plan.simple]
        self._write_steps([*(again if self._made_a_class() else ()), *plan.last, *state.providers])
        self._writer.try_write(Call(fields.retry_imports), "")
        return [step.holder for step in failed if step.holder is not None]

    def _write_steps(self, steps: list[Step]) -> list[Step]:
        """Write each step that can be written, and return the others."""
        failed, notes = [], self._payload.notes
        for step in steps:
            matters = step.is_read and not step.silent
            self._step, noted, finalized = step, len(notes), len(self._finalized)
            if not self._writer.try_write(step.call, step.path if matters else ""):
                failed.append(step)
                del self._finalized[finalized:]
                if not step.silent:
                    subject = None if step.value is None else type(step.value)
                    self._payload.not_inherited.append(NotInherited("not-inherited", step.path, subject, matters))
            elif len(notes) > noted:
                # Every log handler has a stream, which is no news. The name saves a search for the path.
                kept = [note for note in notes[noted:] if matters and note.kind != "standard-stream"]
                notes[noted:] = [note._replace(name=note.name or step.path) for note in kept]
        self._step = None
        return failed

    def _write_optional_steps(self) -> None:
        for step, _ in self._converter.unwritten_optional_steps():
            if not self._writer.try_write(step, step.name) and not self._converter.speculating:
                lost = NotInherited("not-inherited", step.name, type(step.args[-1]))
                self._payload.not_inherited.append(lost)
                if step.function is setattr:  # or `getattr` with a default would take it for absent
                    self._writer.try_write(Call(setattr, *step.args[:-1], _placeholder(lost)), "")

    def _write_unread(self) -> None:
        """Write what is small of the globals that no known code reads."""
        converter, script = self._converter, self._packer.receiver.script
        if script is not None:
            imported = self._state.project.modules.keys() - self._plan.unimported.keys()
            converter.imported_anyway = {*script.imported_names, *(name.partition(".")[0] for name in imported)}
        small, others = self._split_by_size(self._plan.unread)
        converter.speculating = True
        failed, receiver = self._write_steps(small), self._packer.receiver
        written = set(map(_script_global, small)) - set(map(_script_global, failed))
        receiver.inherit(filter(None, written))
        for step in others + failed:
            self._payload.not_inherited.append(NotInherited("unread", step.path, type(step.value), matters=False))
            self._write_stand_in(step, "unread")
        self._write_optional_steps()
        converter.speculating = False
        if self._plan.unimported:
            calls = {name: dict(self._after_import(name, each)) for name, each in self._plan.unimported.items()}
            self._writer.try_write(Call(fields.set_when_imported, calls), "")

    def _after_import(self, module: str, namespace: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Yield the calls for `set_when_imported`. A value goes as its own pickle, so that it imports nothing yet."""
        for path, value in state_by_path(namespace, self._state.project).items():
            if namespace_of(value) or _is_code_named(value, path.rpartition(".")[2]):
                continue
            if id(value) in self._plan.counterparts:
                yield path, (fields.put_result, _rebuild.last, value)
            elif (data := _plain_pickle(value)) is not None:
                yield path, (fields.put_result, pickle.loads, data)
            else:
                expected = digest(value) if self._is_data(value) or type(value) in CODE_TYPES else None
                stand_in = _placeholder(NotInherited("unread", f"{module}.{path}", type(value)))
                yield path, (fields.keep_or_replace, type(value).__qualname__, expected, True, stand_in)

    def _is_data(self, value: Any) -> bool:
        """Whether to compare a value with the child's. A library's handle differs in each process."""
        return is_changed_in_place(value, self._state.project) or inspect.isgenerator(value)

    def _write_stand_in(self, step: Step, kind: str) -> None:
        """Keep a child from using its import's value in place of one that is not sent, unless the two are alike."""
        if step.silent or (step.place is None and step.holder is not step.value):
            return
        value, script = step.value, self._packer.receiver.script
        stand_in = _placeholder(NotInherited(kind, step.path, type(value)))
        if step.place is None:
            items = fields.read(value, "item") if isinstance(value, dict) else dict(enumerate(value))
            items = {key: each if is_simple(each) else stand_in for key, each in items.items()}
            contents = items if isinstance(value, dict) else list(items.values())
            call = Call(fields.keep_or_fill, value, digest(value), contents)
        elif kind != "unread" and self._is_made_on_first_use(step.place):
            return
        elif (name := _script_global(step)) and not (script and script.binds(name)):
            if not step.is_read:
                return
            call = Call(fields.put, *step.place, stand_in)
        elif step.place[2] in self._assigned_names and kind != "unread":
            call = Call(fields.put, *step.place, stand_in)
        else:
            expected = digest(value) if kind == "unread" or self._is_data(value) else None
            call = Call(fields.keep_or_replace, step.place, type(value).__qualname__, expected, step.is_read, stand_in)
        self._writer.try_write(call, "")

    @functools.cached_property
    def _assigned_names(self) -> set[str]:
        """The names whose values may not be those that the child's own code would give them."""
        reached = {function.__code__.co_name for function in self._state.usage.code.functions}
        return self._state.project.assigned_names(except_by=reached)

    def _is_made_on_first_use(self, place: fields.Place) -> bool:
        """Whether only code that the child runs assigns a global, so that the child can make its own."""
        written = (global_uses(function.__code__).written for function in self._state.usage.code.functions)
        return any(place[2] in names for names in written) and place[2] not in self._assigned_names

    def _made_a_class(self) -> bool:
        return any(issubclass(note.subject, type) for note in self._payload.notes if note.kind == "by-value")

    def _blame_root(self) -> None:
        """Refuse an argument that can't be sent whole, as with torch's start, although it is a global too."""
        alone = dataclasses.replace(self._packer, state=None).pack()
        alone.close()
        if alone.culprits and self._payload.tracer is None:
            raise Unsendable("unpicklable")  # the packer goes on to the tracing pickler
        self._payload.culprits.extend(alone.culprits)

    def _split_by_size(self, steps: list[Step]) -> tuple[list[Step], list[Step]]:
        """Return the steps that are small and can be written, and the others. They are tried in a pass apart."""
        small: list[Step] = []
        others: list[Step] = []
        writer = None
        for step in steps:
            is_small = is_simple(step.value) and sys.getsizeof(step.value) < _UNREAD_LIMIT
            if is_small or id(step.value) in self._plan.counterparts:
                small.append(step)
                continue
            if writer is None:
                writer = Writer(self._packer.new_payload(stream := _LimitedStream()), trace=can_overflow_stack())
                writer.payload.converter.speculating = True
                writer.payload.converter.imported_anyway = self._converter.imported_anyway
            stream.limit, attached, fits = stream.tell() + _UNREAD_LIMIT, len(writer.payload.attachments), False
            with contextlib.suppress(_TooLarge, RecursionError):
                fits = writer.try_write([step.value], "")
                fits = fits and sum(map(_size, writer.payload.attachments[attached:])) < _UNREAD_LIMIT
            (small if fits else others).append(step)
            if not fits and stream.tell() > stream.limit - _UNREAD_LIMIT:
                writer = None  # or a later step would get this one's objects for free
        return small, others

    # --- Conversions that differ with the parent's state ---

    def _find_conversion(self, cls: type, converter: Converter) -> Conversion | None:
        return first_of(self._special_conversion(cls), self._find_stock_conversion(cls, converter))

    def _special_conversion(self, cls: type) -> Conversion | None:
        if "torch" in sys.modules and cls is sys.modules["torch"].UntypedStorage:
            return self._private_storage
        if self._displaced and issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType):
            return self._displaced_original
        if distributed.is_group_type(cls) and not self._converter.start.for_ranks:
            return lambda group, _: distributed.stand_in(group).__reduce__()
        if cls in map(type, random_streams.global_generators()):
            return lambda generator, _: random_streams.by_name(generator)
        if cls in (io.TextIOWrapper, io.BufferedWriter, io.FileIO):  # among the arguments, a written one is a culprit
            return lambda file, converter: files.with_shared_position(file, converter) if self._step else NotImplemented
        if self._state.project.owns(cls) and (conversion := self._by_fields(cls)):
            return first_of(self._note_finalizer if definer(cls, "__del__") else None, conversion)
        if definer(cls, "__del__") and not issubclass(cls, io.IOBase):
            return self._note_finalizer
        is_marker = cls in self._state.libraries.types and native_base(cls) is object and not pickles_itself(cls)
        return self._library_marker if is_marker else None

    def _by_fields(self, cls: type) -> Conversion | None:
        """Return the conversion for a plain class of the project whose instances would otherwise lose something."""
        is_borg = native_base(cls) is object and not hasattr(cls, "__slots__") and assigns_own_dict(cls)
        has_hook = has_user_hooks(cls) or definer(cls, "__setstate__") or cls in self._converter.dispatch_table
        if not (is_borg or files.is_abstract_stream(cls)) or has_hook or registry.find(cls, self._converter):
            return None
        if is_borg:  # pickle would copy the items out of the dictionary
            return lambda obj, _: then(fields.empty, (cls,), fields.set_dict, instance_dict(obj))
        # The one in `sys.stdout` would arrive as the child's own.
        return lambda obj, _: then(fields.empty, (cls,), _rebuild.set_fields, (instance_dict(obj), slots(obj)))

    def _private_storage(self, storage: Any, converter: Converter) -> Reduction:
        """Copy a storage that fork would not have shared, unless it is a rank's argument."""
        identity, is_on_cpu = torch_internals.storage_identity(storage), storage.device.type == "cpu"
        start = converter.start
        if ("storage", identity) in converter.attachments or storage.device.type == "meta":
            return NotImplemented
        if is_on_cpu and (storage.is_shared() or shared_buffer(storage.data_ptr(), storage.nbytes(), converter)):
            return NotImplemented
        # A forked worker has no use of a device, so there spawn is the reference, and shares its memory.
        if (start.shares_arguments or not (is_on_cpu or start.for_ranks)) and self._is_argument(identity):
            return NotImplemented
        if not is_on_cpu and self._step is not None and not (start.for_ranks and self._step.is_read):
            raise Unsendable("live-only")  # opening it would start the device in a child that has no use for it
        return tensors.private_copy(storage, converter)

    def _is_argument(self, storage_identity: int) -> bool:
        if self._step is None or self._root_is_written:
            return self._step is None
        return not self._reachable.isdisjoint({("storage", storage_identity), id(self._step.value)})

    def _displaced_original(self, obj: Any, converter: Converter) -> Reduction:
        """Send a library's function or class by name, although a patch has taken that name."""
        name = getattr(obj, "__module__", None), obj.__qualname__
        if name not in self._displaced or self._state.project.owns(obj):
            return NotImplemented
        return fields.original, (*name, fields.describe_layers(obj))

    def _library_marker(self, obj: Any, converter: Converter) -> Reduction:
        """Send a library's marker, such as `dataclasses.MISSING`, by name. A copy would not be that marker."""
        names = self._state.libraries.names_of(obj) if self._step and not fields.read(obj, "attribute") else []
        return (fields.library_constant, (names, type(obj))) if names else NotImplemented

    def _note_finalizer(self, obj: Any, converter: Converter) -> Reduction:
        if self._step is not None or self._state.project.owns(type(obj)):
            self._finalized.append(obj)
        return NotImplemented

    @functools.cached_property
    def _reachable(self) -> set[object]:
        """The ids of the objects that the root holds, other than through a global, and the keys of their storages.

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
                    by_value = not receiver.can_import(obj)
                    level += [obj.__closure__, *fields.read(obj, "attribute").values()] if by_value else []
                elif isinstance(obj, type):
                    by_value = self._state.project.owns(obj) and not receiver.can_import(obj)
                    level += [*vars(obj).values(), *obj.__bases__] if by_value else []
                elif is_storage(obj):
                    found.add(("storage", torch_internals.storage_identity(obj)))
                elif not isinstance(obj, types.ModuleType):
                    with contextlib.suppress(RuntimeError, NotImplementedError):  # a sparse tensor has no storage
                        found.add(("storage", torch_internals.storage_identity(obj.untyped_storage())))
                    level += vars(obj).values()
        return found


def _placeholder(lost: NotInherited) -> Call:
    return Call(Placeholder, *findings.not_inherited([lost]))


def _is_code_named(value: Any, name: str) -> bool:
    """Whether a value is a function or class of this name, which a definition or an import has then bound."""
    code = unwrap_descriptor(value)
    return (issubclass(type(code), type) or type(code) in CODE_TYPES) and getattr(code, "__name__", None) == name


def _plain_pickle(value: Any) -> bytes | None:
    """Return a value's pickle, if that is small and takes no conversion and no hook."""
    with contextlib.suppress(Exception):
        _PlainPickler(stream := _LimitedStream()).dump(value)
        return stream.getvalue()
    return None


def _script_global(step: Step) -> str | None:
    """Return the name of the script's global that a step sets, if it sets one."""
    return step.place[2] if step.place is not None and step.path == f"__main__.{step.place[2]}" else None


def _size(attachment: Any) -> int:
    if is_storage(attachment):
        return 0 if attachment.device.type == "cpu" and attachment.is_shared() else attachment.nbytes()
    return attachment.raw().nbytes if type(attachment) is pickle.PickleBuffer else 0
