"""mmap: a read-only or shared map is mapped again, at its position. A forked child may inherit a read-only one."""

from __future__ import annotations

import mmap

from spawnsafe._pickling import mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._platform import open_files


@reopening.reopens(mmap.mmap, subclasses=True)
def _map(memory: mmap.mmap, converter: Converter) -> Call | None:
    if memory.closed:
        return Call(reopening.closed, Call(mmap.mmap, -1, 1))
    cls = mapped_memory.FileMap if type(memory) is mmap.mmap else type(memory)
    mapper = mapped_memory.Mapper.of(converter)
    if mapped_memory.is_read_only(memory) and (place := mapped_memory.place_of(memory, converter)):
        mapped = mapper.map(*place, mmap.ACCESS_READ, cls)
    elif converter.destination.is_child and (start := reopening.files_in_use(converter).start_of(memory)):
        if not start.is_shared:
            return None
        mapped = mapper.map_shared(open_files.address_of(memory), start, len(memory), cls)
    else:
        return None
    return Call(reopening.at_position, mapped, memory.tell())


def _across_fork(memory: mmap.mmap) -> registry.AcrossFork | None:
    if memory.closed:
        return registry.AcrossFork(safe=True)
    if not mapped_memory.is_read_only(memory):
        return None
    found = open_files.OpenFiles().start_of(memory)
    return registry.AcrossFork(safe=True, path=found.file.path if found else None)


registry.register_fork_rule(mmap.mmap, _across_fork)
