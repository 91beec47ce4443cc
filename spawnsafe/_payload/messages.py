"""Pickling for queues, pipes and pools, where only functions and classes are converted.

A copied `threading.Event` would be waited on for ever, so other objects fail there as they always have.
"""

from __future__ import annotations

import contextlib
import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

from spawnsafe._payload.call import Reduction
from spawnsafe._payload.conversions import CODE_CONVERSIONS, find_code_conversion
from spawnsafe._payload.converter import Converter, Destination
from spawnsafe._payload.homes import Homes
from spawnsafe._rebuild import MAIN_NAMES

_TWIN = Homes.of_a_twin()


class _MessagePickler(ForkingPickler):
    homes: Homes
    converter: Converter | None = None

    def reducer_override(self, obj: Any) -> Reduction:
        cls = type(obj)
        if cls not in CODE_CONVERSIONS and not issubclass(cls, type):
            return NotImplemented
        # Every batch from a DataLoader names a few of torch's functions, so those get a short cut.
        if getattr(obj, "__module__", "__main__") not in MAIN_NAMES and self.homes.has(obj):
            return NotImplemented
        if self.converter is None:
            self.converter = Converter(Destination.MESSAGE, self.homes, find_code_conversion)
        return self.converter.reduce(obj)


def dumps(obj: Any, protocol: int | None, children: Homes | None) -> memoryview:
    """`children` is what the children that this process has spawned can find by name, if there are any.

    The reader is unknown. What those children lack is sent by value, and a reader that has it keeps its own.
    """
    if children is not None:
        with contextlib.suppress(Exception):
            return _dumps(obj, protocol, children)
    return _dumps(obj, protocol, _TWIN)


def _dumps(obj: Any, protocol: int | None, homes: Homes) -> memoryview:
    stream = io.BytesIO()
    pickler = _MessagePickler(stream, protocol)
    pickler.homes = homes
    pickler.dump(obj)
    return stream.getbuffer()
