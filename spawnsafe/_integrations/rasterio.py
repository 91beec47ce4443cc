"""rasterio: a dataset open for reading is opened again, with its driver and options."""

from __future__ import annotations

import os
import re
from typing import Any

import rasterio

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable


@reopening.reopens(rasterio.io.DatasetReader)
def _reader(reader: Any, converter: Converter) -> Call | None:
    name = os.fspath(reader.name).removeprefix("file://")
    if "/vsimem/" in name:
        return None
    parts: list[Any] = [name]
    if file := _local_file(name):
        path = reopening.path_of_name(file, converter, kept_open=reader.driver == "GTiff" and not reader.closed)
        before, _, after = name.partition(file)
        parts = [before, reopening.same_file(path), after]
    opened = Call(_open, parts, reader.driver, dict(reader.options))
    return Call(reopening.closed, opened) if reader.closed else opened


def _local_file(name: str) -> str | None:
    """Return the path in a dataset's name, which may be more than a path: `NETCDF:"scene.nc":height`."""
    if "://" in name or name.startswith(("/vsi", "<")):  # remote, in an archive, or a VRT's text
        return None
    if os.path.exists(name) or not re.match(r"\w{2,}:", name):
        return name
    found = re.search(r'(?:[A-Za-z]:[\\/])?[^:"]+\.\w+', name.partition(":")[2])
    return found[0] if found else None


@reopening.reopens(rasterio.io.DatasetWriter, rasterio.io.BufferedDatasetWriter)
def _writer(writer: Any, converter: Converter) -> None:
    raise Unsendable("written-handle")


def _open(parts: list[str], driver: str, options: dict[str, Any]) -> Any:
    return rasterio.open("".join(parts), driver=driver, **options)
