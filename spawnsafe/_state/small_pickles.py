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

# A global that no known code reads is sent only up to this many bytes.
LIMIT = 1 << 18


class TooLarge(Exception):
    pass


class LimitedStream(io.BytesIO):
    limit = LIMIT

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit:
            raise TooLarge
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    without: Container[str] | None

    def reducer_override(self, obj: Any) -> Reduction:
        cls = type(obj)
        is_trusted = self.without is not None and not is_project(str(cls.__module__))
        if (has_user_hooks(cls) and not is_trusted) or definer(cls, "__del__"):  # either may have side effects
            raise Unsendable("live-only")
        if issubclass(cls, type | types.FunctionType) and obj.__module__ in (self.without or ()):
            raise Unsendable("live-only")
        return NotImplemented


def plain_pickle(value: Any, without: Container[str] | None = None) -> bytes | None:
    """Return a value's pickle, if that is small and takes no conversion and no hook.

    Given the modules that it must do `without`, it is for a copy that is soon dropped, so libraries' hooks may run.
    """
    pickler = _PlainPickler(stream := LimitedStream())
    pickler.without = without
    with contextlib.suppress(Exception):
        pickler.dump(value)
        return stream.getvalue()
    return None
