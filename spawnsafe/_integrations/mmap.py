"""mmap: a read-only map of a file is mapped again, at its position, and may be inherited by a forked child."""

from __future__ import annotations

import mmap

from spawnsafe._pickling import mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._platform import open_files


@reopening.reopens(mmap.mmap, subclasses=True)
def _map(memory: mmap.mmap, converter: Converter) -> Call | None:
    if memory.closed:
        return Call(reopening.closed, Call(mmap.mmap, -1, 1))
    if (place := mapped_memory.place_of(memory, converter)) is None:
        return None
    if not mapped_memory.is_read_only(memory):
        raise Unsendable("written-handle")
    cls = mapped_memory.FileMap if type(memory) is mmap.mmap else type(memory)
    mapped = mapped_memory.Mapper.of(converter).map(*place, mmap.ACCESS_READ, cls)
    return Call(reopening.at_position, mapped, memory.tell())


def _across_fork(memory: mmap.mmap) -> registry.AcrossFork | None:
    if memory.closed:
        return registry.AcrossFork(safe=True)
    if not mapped_memory.is_read_only(memory):
        return None
    found = open_files.OpenFiles().start_of(memory)
    return registry.AcrossFork(safe=True, path=found.file.path if found else None)


registry.register_fork_rule(mmap.mmap, _across_fork)
