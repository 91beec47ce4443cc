"""Describes a value by numbers that two processes can compare, and that tell nothing of the value itself."""

from __future__ import annotations

import collections
import contextlib
import logging
import marshal
import sys
import types
import zlib
from itertools import islice
from typing import Any

import xxhash

from spawnsafe._base.inspection import definer, instance_dict, slots
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call
from spawnsafe._project.functions import CODE_TYPES, layers_of
from spawnsafe._project.modules import ATOMS, Project
from spawnsafe._upstream.torch_internals import storage_memory

_MOST_LEAVES, _MOST_ITEMS, _MOST_DEPTH, _MOST_BYTES = 2000, 300, 7, 4096
_MOST_COMPARED_ITEMS, _MOST_COMPARED_BYTES = 300_000, 1 << 25
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
_NO_DIGEST = -1  # `hash` never returns it


def checksums(root: Any, thorough: bool = False) -> frozenset[int]:
    """Return a checksum for each simple value inside an object, with its path. A large object is only sampled."""
    return _walk(root, thorough)[0]


def _walk(root: Any, thorough: bool) -> tuple[frozenset[int], bool]:
    """Return the checksums, and whether they are only those of a sample."""
    found: set[int] = set()
    is_sample = False
    pending, seen = collections.deque([("", root, 0)]), set[int]()
    room = _MOST_COMPARED_BYTES
    while pending and len(found) < _MOST_LEAVES:
        path, value, depth = pending.popleft()
        with contextlib.suppress(Exception):
            leaves, inner = _contents(value)
            if thorough:
                leaves += (further := _further_contents(value, room))
                room -= size_of_data(value)
                is_sample |= room < 0 or (not further and _is_long(value))
            found.update(zlib.crc32(f"{path}:{leaf}".encode(errors="replace")) for leaf in leaves)
            if inner and id(value) not in seen:
                if depth < _MOST_DEPTH and len(pending) < _MOST_LEAVES:
                    seen.add(id(value))
                    pending.extend((f"{path}/{key}", each, depth + 1) for key, each in inner)
                else:
                    is_sample = True
    return frozenset(found), is_sample or bool(pending)


def digest(value: Any) -> int:
    """Return one number by which a child can tell whether its import has made the parent's value."""
    return hash(checksums(value, thorough=True))


def digest_or_mismatch(value: Any) -> int:
    """Return the digest, or a number that no digest equals if a change could lie outside its sample."""
    found, is_sample = _walk(value, thorough=True)
    return _NO_DIGEST if is_sample else hash(found)


def is_changed_in_place(value: Any, project: Project) -> bool:
    """Whether a value is of a kind that programs edit: a container, a namespace, a model or an object of their own."""
    cls = type(value)
    if project.owns(cls) or cls.__hash__ is None:
        return True
    return cls.__module__.startswith("torch") and hasattr(cls, "to")


def _contents(value: Any) -> tuple[list[object], list[tuple[object, Any]]]:
    """Return what describes an object itself, and the objects inside it with their keys."""
    cls = type(value)
    if cls in ATOMS:
        return [(len(value), value[:_MOST_BYTES]) if cls in (str, bytes) else value], []
    if cls in CODE_TYPES or issubclass(cls, type):
        # Without the bytecode, which pytest rewrites in the parent alone.
        return [list(map(_code_name, layers_of(value)))], []
    if _is_tensor(value):
        # Its values may be random or on a device, so count the changes in place. A rank adds its own.
        return [value.shape, value.dtype, *range(min(value._version, _MOST_ITEMS) + 1)], []
    if _is_array(value):
        return [value.shape, b"" if value.dtype.hasobject else value.flat[:_MOST_ITEMS].tobytes()], []
    if issubclass(cls, types.ModuleType | logging.Logger):
        return [cls.__qualname__], []
    if cls is types.GeneratorType:  # where it is paused, and with which variables
        frame = value.gi_frame
        return ([frame.f_lasti], list(frame.f_locals.items())) if frame else ([None], [])
    if cls is Call:
        return [], list(enumerate(value.args))
    if cls.__module__.startswith(("torch", "pathlib")) and definer(cls, "__hash__"):  # a dtype, a device or a path
        return [str(value)], []
    inner: list[tuple[object, Any]] = [*islice(instance_dict(value).items(), _MOST_ITEMS), *slots(value).items()]
    for base in _CONTAINERS:
        if issubclass(cls, base):
            size = base.__len__(value)
            if base is dict:
                items = list(islice(dict.items(value), _MOST_ITEMS))
                inner += [(key if type(key) in ATOMS else getattr(key, "__name__", ""), each) for key, each in items]
            elif base in (set, frozenset):  # their order differs between processes
                inner += [("", each) for each in list(value)] if size <= _MOST_ITEMS else []
            else:
                inner += enumerate(islice(base.__iter__(value), _MOST_ITEMS))
            return [cls.__qualname__, max(size, _MOST_ITEMS)], inner
    return [cls.__qualname__], inner


def _is_long(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) > _MOST_BYTES
    bases = (base for base in _CONTAINERS if issubclass(type(value), base))
    return any(base.__len__(value) > _MOST_ITEMS for base in bases) or (_is_array(value) and value.dtype.hasobject)


def _is_array(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def size_of_data(value: Any) -> int:
    """Return the bytes of an array or a CPU tensor, and 0 for anything else."""
    if _is_tensor(value) and value.is_cpu and value.layout is sys.modules["torch"].strided and not value.is_nested:
        return value.untyped_storage().nbytes()
    return value.nbytes if _is_array(value) else 0


def _further_contents(value: Any, room: int) -> list[object]:
    """Return what a sample of the first items would miss: all of an array, of a tensor or of plain data."""
    cls = type(value)
    if describe := registry.fingerprint(value):
        return [describe(value)]
    if _is_tensor(value) and size_of_data(value):
        memory = storage_memory(value.untyped_storage()).cast("B")
        sample = memory if len(memory) <= room else memory[:: len(memory) // _MOST_BYTES | 1].tobytes()
        return [xxhash.xxh3_64_intdigest(sample)]
    if _is_array(value) and not value.dtype.hasobject:
        compared = value if value.nbytes <= room else value.flat[:: value.size // _MOST_ITEMS + 1]
        return [xxhash.xxh3_64_intdigest(compared.tobytes())]
    if cls in (str, bytes) and _MOST_BYTES < len(value) <= room:
        return [xxhash.xxh3_64_intdigest(marshal.dumps(value, 2))]
    if cls in (list, tuple, dict) and _MOST_ITEMS < len(value) <= _MOST_COMPARED_ITEMS:
        items = [*value, *value.values()] if cls is dict else value
        return [xxhash.xxh3_64_intdigest(marshal.dumps(items, 2))] if ATOMS.issuperset(map(type, items)) else []
    return []


def _code_name(layer: Any) -> str:
    if type(layer) is types.FunctionType:
        return f"{layer.__code__.co_name} {layer.__code__.co_varnames}"
    return (layer if isinstance(layer, type) else type(layer)).__qualname__
