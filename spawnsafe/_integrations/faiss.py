"""Faiss: binary indexes and vector transforms travel in Faiss's own format. Other indexes pickle by themselves."""

from __future__ import annotations

from typing import Any

import faiss

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter


@reopening.rebuilds(faiss.IndexBinary, subclasses=True)
def _binary_index(index: Any, converter: Converter) -> Call | None:
    is_faiss_class = type(index).__module__.startswith("faiss.")
    return Call(faiss.deserialize_index_binary, faiss.serialize_index_binary(index)) if is_faiss_class else None


@reopening.rebuilds(faiss.VectorTransform, subclasses=True)
def _transform(transform: Any, converter: Converter) -> Call | None:
    if not type(transform).__module__.startswith("faiss."):
        return None
    writer = faiss.VectorIOWriter()
    faiss.write_VectorTransform(transform, writer)
    return Call(_read_transform, faiss.vector_to_array(writer.data))


def _read_transform(saved: Any) -> Any:
    reader = faiss.VectorIOReader()
    faiss.copy_array_to_vector(saved, reader.data)
    return faiss.read_VectorTransform(reader)
