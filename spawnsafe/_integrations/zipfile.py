"""zipfile: an archive gets a new lock without a warning, since the lock guards only this process's file position."""

from __future__ import annotations

import threading
import zipfile
from typing import Any

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, by_fields


def _archive(archive: Any, converter: Converter) -> Reduction:
    if converter.destination.outlives_process or reopening.user_pickles(type(archive), zipfile.ZipFile, converter):
        return NotImplemented
    fields = {**vars(archive), "_lock": Call(threading.RLock)}
    return by_fields(archive, fields)


registry.register_conversion(zipfile.ZipFile, _archive, subclasses=True)
