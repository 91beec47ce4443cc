"""rasterio: a dataset open for reading is opened again, with its driver, its options and the current `Env`."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from typing import Any

import rasterio

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._project.reimport.libraries import register_writer, writes_by_mode

# What GDAL's configuration, or a file beside the dataset, may change as it is opened.
_DESCRIPTION = ("meta", "nodatavals", "scales", "offsets", "colorinterp", "mask_flag_enums", "block_shapes")


@reopening.reopens(rasterio.io.DatasetReader)
def _reader(reader: Any, converter: Converter) -> Call | None:
    name = os.fspath(reader.name).removeprefix("file://")
    if "/vsimem/" in name:
        return None
    before, path, after = name, "", ""
    if file := _local_file(name):
        path = reopening.path_of_name(file, converter, kept_open=reader.driver == "GTiff" and not reader.closed)
        before, _, after = name.partition(file)
    settings = (reader.driver, dict(reader.options), rasterio.env.getenv() if rasterio.env.hasenv() else {})
    opened = Call(_open, [before, path and reopening.same_file(path), after], *settings)
    if reader.closed:
        return Call(reopening.closed, opened)
    if path and reopening.files_in_use(converter).is_locked(path):
        raise Unsendable("hidden-state")
    # A reader does not keep the `Env` in which it was opened.
    with _open([before, path, after], *settings) as second_reader:
        if _describe(second_reader) != _describe(reader):
            raise Unsendable("hidden-state")
    return opened


def _describe(reader: Any) -> str:
    """Describe a dataset as text, in which a NaN equals itself."""
    overviews = [reader.overviews(band) for band in reader.indexes[:1]]
    return repr([*(getattr(reader, name) for name in _DESCRIPTION), len(reader.gcps[0]), overviews])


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


def _open(parts: list[str], driver: str, options: dict[str, Any], environment: dict[str, Any]) -> Any:
    with warnings.catch_warnings(), rasterio.Env(**environment) if environment else contextlib.nullcontext():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)  # the program has had that warning
        return rasterio.open("".join(parts), driver=driver, **options)


register_writer("rasterio", "open", writes_by_mode)
