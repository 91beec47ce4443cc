"""Pickling for queues, pipes and pools, where only functions and classes are converted.

A copied `threading.Event` would be waited on for ever, so other objects fail there as they always have.
"""

from __future__ import annotations

import contextlib
import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

from spawnsafe._pickling.converter import Converter, Destination, Reduction
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._pickling.reducers import CODE_CONVERSIONS, find_code_conversion
from spawnsafe._rebuild import MAIN_NAMES

_TWIN = ReceiverImports.with_all_names()


class _MessagePickler(ForkingPickler):
    receiver: ReceiverImports
    converter: Converter | None = None

    def reducer_override(self, obj: Any) -> Reduction:
        cls = type(obj)
        if cls not in CODE_CONVERSIONS and not issubclass(cls, type):
            return NotImplemented
        # Every batch from a DataLoader names a few of torch's functions, so those get a short cut.
        if getattr(obj, "__module__", "__main__") not in MAIN_NAMES and self.receiver.can_import(obj):
            return NotImplemented
        if self.converter is None:
            self.converter = Converter(Destination.MESSAGE, self.receiver, find_code_conversion)
        return self.converter.reduce(obj)


def dumps(obj: Any, protocol: int | None, children: ReceiverImports | None) -> memoryview:
    """`children` is what the children that this process has spawned can find by name, if there are any.

    The reader is unknown. What those children lack is sent by value, and a reader that has it keeps its own.
    """
    if children is not None:
        with contextlib.suppress(Exception):
            return _dumps(obj, protocol, children)
    return _dumps(obj, protocol, _TWIN)


def _dumps(obj: Any, protocol: int | None, receiver: ReceiverImports) -> memoryview:
    stream = io.BytesIO()
    pickler = _MessagePickler(stream, protocol)
    pickler.receiver = receiver
    pickler.dump(obj)
    return stream.getbuffer()
