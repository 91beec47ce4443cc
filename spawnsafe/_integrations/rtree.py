"""rtree: an index is filled again with its entries. Its own pickling gives an empty one, without a word.

Only rtree's functions and those of the saved format are named, so checkpoints get the entries too.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from rtree import index as rtree

from spawnsafe import _rebuild
from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable, labelled, then


def _index(index: Any, converter: Converter) -> Reduction:
    if reopening.user_pickles(type(index), rtree.Index, converter):
        return NotImplemented
    try:
        # Pickle opens an index's files again by name. That would empty them if this index has created them.
        properties = index.properties
        is_on_disk = properties.storage == rtree.RT_Disk and not properties.overwrite
        if properties.storage == rtree.RT_Custom or (is_on_disk and _has_files_here(properties)):
            return NotImplemented
        steps = _steps(index)
    except Exception as error:
        raise Unsendable("hidden-state") from error
    converter.note("refilled", index)
    return then(_rebuild.blank, (type(index), (), {}), _rebuild.ignore, steps)


def _has_files_here(properties: Any) -> bool:
    return os.path.exists(f"{properties.filename}.{properties.idx_extension}")


def _steps(index: Any) -> list[Call]:
    bounds = rtree.Index.get_bounds(index)
    count = 0 if bounds[0] > bounds[index.properties.dimension if index.interleaved else 1] else len(index)
    items = list(rtree.Index.intersection(index, bounds, objects=True)) if count else []
    if len(items) != count or index.properties.type != rtree.RT_RTree:
        raise ValueError("not every entry can be read")
    entries = [(item.id, item.bbox if index.interleaved else item.bounds, item.object) for item in items]
    properties = rtree.Property(**{**index.properties.as_dict(), "index_id": None})
    options = {"properties": properties, "interleaved": index.interleaved}
    added = {name: value for name, value in vars(index).items() if name not in ("handle", "_objects", *options)}
    steps = [Call(_rebuild.set_fields, index, added)]
    if not isinstance(index, rtree.RtreeContainer):
        stream = [labelled(".<entries>", entries)] if entries else []
        return [*steps, Call(functools.partial(rtree.Index.__init__, **options), index, *stream)]
    # A container's entries are numbered by the addresses of its objects, which are different in each process.
    steps.append(Call(functools.partial(rtree.RtreeContainer.__init__, **options), index))
    return steps + [Call(rtree.RtreeContainer.insert, index, index._objects[key][1], box) for key, box, _ in entries]


registry.register_conversion(rtree.Index, _index, subclasses=True)
