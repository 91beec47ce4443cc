"""Pickles that stand apart from a payload's, and that are given up once they grow large."""

from __future__ import annotations

import contextlib
import io
import pickle
import types
from collections.abc import Container
from typing import Any

from spawnsafe._base.inspection import definer, has_user_hooks
from spawnsafe._pickling.converter import Reduction, Unsendable
from spawnsafe._project.origin import is_project
from spawnsafe._state.checksums import size_of_data

# Also the limit for a global that no known code reads.
MOST_BYTES = 1 << 18


class TooLarge(Exception):
    pass


class LimitedStream(io.BytesIO):
    limit = MOST_BYTES

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit:
            raise TooLarge
        return super().write(data)


def plain_pickle(value: Any, runs_library_hooks: bool = False, excluded_modules: Container[str] = ()) -> bytes | None:
    """Return a value's pickle, if that is small and takes no conversion and no hook of the project's."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Reduction:
            cls = type(obj)
            if size_of_data(obj) > MOST_BYTES:  # its hook would copy it all before the stream sees a byte
                raise TooLarge
            is_trusted = runs_library_hooks and not is_project(str(cls.__module__))
            is_excluded = issubclass(cls, type | types.FunctionType) and obj.__module__ in excluded_modules
            # A hook, or the finalizer of a copy, may have side effects.
            if is_excluded or (has_user_hooks(cls) and not is_trusted) or definer(cls, "__del__"):
                raise Unsendable("live-only")
            return NotImplemented

    with contextlib.suppress(Exception):
        Pickler(stream := LimitedStream()).dump(value)
        return stream.getvalue()
    return None
