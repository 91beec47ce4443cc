"""The conversions that apply only beside the parent's state, such as a private copy of a tensor."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import sys
import types
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import (
    definer,
    has_user_hooks,
    instance_dict,
    is_storage,
    native_base,
    pickles_itself,
    slots,
)
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, Unsendable, first_of, then
from spawnsafe._pickling.mapped_memory import shared_buffer
from spawnsafe._pickling.pack import Packer
from spawnsafe._pickling.reducers import files, tensors
from spawnsafe._project.functions import assigns_own_dict
from spawnsafe._state import distributed, fields, random_streams
from spawnsafe._state.plan import Captured, Step
from spawnsafe._upstream import torch_internals


class StateConversions:
    """They depend on what is being written, which the writer keeps up to date here."""

    def __init__(self, state: Captured, packer: Packer, converter: Converter) -> None:
        self._state, self._packer, self._converter = state, packer, converter
        self._displaced = {(patch.module, patch.qualname) for patch in state.patches}
        self.find_stock = converter.find_conversion
        self.step: Step | None = None  # None while the root and its optional steps are written
        self.root_is_written = False
        self.finalized: list[object] = []

    def find(self, cls: type, converter: Converter) -> Conversion | None:
        return first_of(self._special_conversion(cls), self.find_stock(cls, converter))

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
            return lambda file, converter: files.with_shared_position(file, converter) if self.step else NotImplemented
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
        if not is_on_cpu and self.step is not None and not (start.for_ranks and self.step.is_read):
            raise Unsendable("live-only")  # opening it would start the device in a child that has no use for it
        return tensors.private_copy(storage, converter)

    def _is_argument(self, storage_identity: int) -> bool:
        if self.step is None or self.root_is_written:
            return self.step is None
        return not self.held_by_root.isdisjoint({("storage", storage_identity), id(self.step.value)})

    def _displaced_original(self, obj: Any, converter: Converter) -> Reduction:
        """Send a library's function or class by name, although a patch has taken that name."""
        name = getattr(obj, "__module__", None), obj.__qualname__
        if name not in self._displaced or self._state.project.owns(obj):
            return NotImplemented
        return fields.original, (*name, fields.describe_layers(obj))

    def _library_marker(self, obj: Any, converter: Converter) -> Reduction:
        """Send a library's marker, such as `dataclasses.MISSING`, by name. A copy would not be that marker."""
        names = self._state.libraries.names_of(obj) if self.step and not fields.read(obj, "attribute") else []
        return (fields.library_constant, (names, type(obj))) if names else NotImplemented

    def _note_finalizer(self, obj: Any, converter: Converter) -> Reduction:
        if self.step is not None or self._state.project.owns(type(obj)):
            self.finalized.append(obj)
        return NotImplemented

    @functools.cached_property
    def held_by_root(self) -> set[object]:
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
