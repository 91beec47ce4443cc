"""Faiss: binary indexes and vector transforms travel in Faiss's own format. Other indexes pickle by themselves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import faiss

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._project.reimport.libraries import register_writer


@reopening.rebuilds(faiss.IndexBinary, faiss.VectorTransform, subclasses=True)
def _saved(obj: Any, converter: Converter) -> Call | None:
    if not type(obj).__module__.startswith("faiss."):
        return None
    if isinstance(obj, faiss.IndexBinary):
        return Call(_configure, Call(faiss.deserialize_index_binary, faiss.serialize_index_binary(obj)), _settings(obj))
    writer = faiss.VectorIOWriter()
    faiss.write_VectorTransform(obj, writer)
    saved = faiss.vector_to_array(writer.data)
    if not obj.is_trained and type(_read_transform(saved)) is not type(obj):  # an OPQMatrix loses its way of training
        raise Unsendable("hidden-state")
    return Call(_configure, Call(_read_transform, saved), _settings(obj))


def _read_transform(saved: Any) -> Any:
    reader = faiss.VectorIOReader()
    faiss.copy_array_to_vector(saved, reader.data)
    return faiss.read_VectorTransform(reader)


def _fields(obj: Any) -> Iterator[tuple[str, Any, str]]:
    """Yield the path, owner and name of each number and switch of an object and its parts. The format omits many."""
    obj = faiss.downcast_IndexBinary(obj) if type(obj) is faiss.IndexBinary else obj
    for name in dir(type(obj)):
        if getattr(getattr(type(obj), name), "fset", None) and "own" not in name:  # not those that say who frees what
            if isinstance(value := getattr(obj, name), int | float):
                yield name, obj, name
            elif isinstance(value, faiss.IndexBinary | faiss.HNSW | faiss.ClusteringParameters):
                yield from ((f"{name}.{path}", owner, last) for path, owner, last in _fields(value))


def _settings(obj: Any) -> dict[str, float]:
    return {path: getattr(owner, name) for path, owner, name in _fields(obj)}


def _configure(obj: Any, settings: dict[str, float]) -> Any:
    for path, owner, name in _fields(obj):
        setattr(owner, name, settings.get(path, getattr(owner, name)))
    return obj


register_writer("faiss", "write_index")
register_writer("faiss", "write_index_binary")
