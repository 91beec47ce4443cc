"""Writes the parent's state into a payload, as optional steps around the root. Loading them sets it in the child.

The order is: late imports, counterparts, imports, settings, the project's fields, providers, the root, the globals that
no code reads, and the random streams. One pickler writes them all, so a global that is an argument too stays one.
What comes after the root may change from epoch to epoch without costing a new template.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import is_storage, namespace_of
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call, Unsendable
from spawnsafe._pickling.pack import NotInherited, Packer, Writer, can_overflow_stack
from spawnsafe._pickling.reducers import inferred
from spawnsafe._project.functions import CODE_TYPES, unwrap_descriptor
from spawnsafe._project.later_changes import is_changed_later
from spawnsafe._report.placeholder import Placeholder
from spawnsafe._state import fields, findings, import_inputs
from spawnsafe._state.checksums import digest, digest_or_mismatch, is_changed_in_place
from spawnsafe._state.contents import is_simple, state_by_path
from spawnsafe._state.conversions import StateConversions
from spawnsafe._state.discovery import Discovery
from spawnsafe._state.plan import Captured, Step
from spawnsafe._state.small_pickles import MOST_BYTES, LimitedStream, TooLarge, plain_pickle
from spawnsafe._upstream.python_internals import global_uses


class StateWriter:
    """One pass of a pickler over the state and the root."""

    def __init__(self, state: Captured, packer: Packer, writer: Writer) -> None:
        self._state, self._packer, self._writer = state, packer, writer
        self._payload, self._converter = writer.payload, writer.payload.converter
        self._conversions = StateConversions(state, packer, self._converter)
        discovery = Discovery(state.project, state.libraries, self._converter, state.usage)
        self._plan = discovery.run(state.patches, state.counterparts)

    def write(self) -> list[tuple[Any, bool]]:
        """Write everything, and return the code that the root has brought."""
        converter = self._converter
        converter.find_conversion = self._conversions.find
        converter.conversions.clear()
        try:
            incomplete = self._write_state()
            known = len(converter.code)
            converter.conversions.clear()  # so that it lists the root's types, whose classes the state may have sent
            self._writer.write_root(self._packer.root)
            self._conversions.root_is_written = True
            code_of_root = [*converter.code[known:], *((cls, True) for cls in converter.conversions)]
            if not converter.start.allows_placeholders and any(
                id(each) in self._conversions.held_by_root for each in incomplete
            ):
                self._blame_root()
            self._write_optional_steps()
            self._write_unread()
            if self._conversions.finalized:
                self._writer.try_write(Call(fields.never_finalize, self._conversions.finalized), "")
            self._write_steps(self._state.last)
            return code_of_root
        finally:  # the converter outlives this pass, and must not keep the caller's objects alive in a cycle
            converter.find_conversion = self._conversions.find_stock
            converter.conversions.clear()

    def _write_state(self) -> list[object]:
        """Write all that comes before the root. Return the containers and instances that stay incomplete."""
        state, plan, receiver = self._state, self._plan, self._packer.receiver
        self._payload.not_inherited += [*plan.not_inherited, *state.failed_providers]
        if late_imports := import_inputs.step(state.project, state.usage, receiver):
            self._writer.try_write(late_imports, "")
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
            self._conversions.step, noted, finalized = step, len(notes), len(self._conversions.finalized)
            if not self._writer.try_write(step.call, step.path if matters else ""):
                failed.append(step)
                del self._conversions.finalized[finalized:]
                if not step.silent:
                    subject = None if step.value is None else type(step.value)
                    self._payload.not_inherited.append(NotInherited(step.failure_kind, step.path, subject, matters))
            elif len(notes) > noted:
                # Every log handler has a stream, which is no news. The name saves a search for the path.
                kept = [note for note in notes[noted:] if matters and note.kind != "standard-stream"]
                notes[noted:] = [note._replace(name=note.name or step.path) for note in kept]
        self._conversions.step = None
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
            converter.imported_anyway = {*script.import_words, *(name.partition(".")[0] for name in imported)}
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
            elif (data := plain_pickle(value)) is not None:
                yield path, (fields.put_result, pickle.loads, data)
            else:
                expected = digest_or_mismatch(value) if self._is_data(value) or type(value) in CODE_TYPES else None
                stand_in = _placeholder(NotInherited("unread", f"{module}.{path}", type(value)))
                yield path, (fields.keep_or_replace, type(value).__qualname__, expected, True, stand_in)

    def _is_data(self, value: Any) -> bool:
        """Whether to compare a value with the child's. A library's handle differs in each process."""
        has_fingerprint = registry.fingerprint(value) is not None
        return is_changed_in_place(value, self._state.project) or inspect.isgenerator(value) or has_fingerprint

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
        elif kind != "unread" and self._is_changed_unseen(step, step.place[2]):
            call = Call(fields.put, *step.place, stand_in)
        else:
            expected = (
                digest_or_mismatch(value) if kind == "unread" else digest(value) if self._is_data(value) else None
            )
            call = Call(fields.keep_or_replace, step.place, type(value).__qualname__, expected, step.is_read, stand_in)
        self._writer.try_write(call, "")

    @functools.cached_property
    def _assigned_names(self) -> set[str]:
        """The names whose values may not be those that the child's own code would give them."""
        return self._state.project.assigned_names(except_by=self._reached_names)

    @functools.cached_property
    def _reached_names(self) -> set[str]:
        return {function.__code__.co_name for function in self._state.usage.code.functions}

    def _is_changed_unseen(self, step: Step, name: str) -> bool:
        """Whether code that the child does not run rebinds a field, or changes an object which can't be compared."""
        if step.may_be_rebound and name in self._assigned_names:
            return True
        project = self._state.project
        return not self._is_data(step.value) and is_changed_later(step.value, name, project, self._reached_names)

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
            is_small = is_simple(step.value) and sys.getsizeof(step.value) < MOST_BYTES
            if is_small or id(step.value) in self._plan.counterparts:
                small.append(step)
                continue
            if writer is None:
                writer = Writer(self._packer.new_payload(stream := LimitedStream()), trace=can_overflow_stack())
                writer.payload.converter.speculating = True
                writer.payload.converter.imported_anyway = self._converter.imported_anyway
            stream.limit, attached, fits = stream.tell() + MOST_BYTES, len(writer.payload.attachments), False
            with contextlib.suppress(TooLarge, RecursionError):
                fits = writer.try_write([step.value], "")
                fits = fits and sum(map(_size, writer.payload.attachments[attached:])) < MOST_BYTES
            (small if fits else others).append(step)
            if not fits and stream.tell() > stream.limit - MOST_BYTES:
                writer = None  # or a later step would get this one's objects for free
        return small, others


def _placeholder(lost: NotInherited) -> Call:
    return Call(Placeholder, *findings.not_inherited([lost]))


def _is_code_named(value: Any, name: str) -> bool:
    """Whether a value is a function or class of this name, which a definition or an import has then bound."""
    code = unwrap_descriptor(value)
    return (issubclass(type(code), type) or type(code) in CODE_TYPES) and getattr(code, "__name__", None) == name


def _script_global(step: Step) -> str | None:
    """Return the name of the script's global that a step sets, if it sets one."""
    return step.place[2] if step.place is not None and step.path == f"__main__.{step.place[2]}" else None


def _size(attachment: Any) -> int:
    if is_storage(attachment):
        return 0 if attachment.device.type == "cpu" and attachment.is_shared() else attachment.nbytes()
    return attachment.raw().nbytes if type(attachment) is pickle.PickleBuffer else 0
