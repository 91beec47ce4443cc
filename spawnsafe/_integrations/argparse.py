"""argparse tests for `SUPPRESS` by identity, so a copy of a parser must hold that very string."""

from __future__ import annotations

import argparse
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import pickles_itself
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call, Converter, Reduction, by_fields


def _with_suppress(obj: Any, converter: Converter) -> Reduction:
    if not converter.start.has_parents_state or pickles_itself(type(obj)):
        return NotImplemented
    suppress = Call(_rebuild.imported_global, "argparse", "SUPPRESS")
    state = {name: suppress if value is argparse.SUPPRESS else value for name, value in vars(obj).items()}
    return by_fields(obj, state)


registry.register_conversion(argparse.Action, _with_suppress, subclasses=True)
registry.register_conversion(argparse.ArgumentParser, _with_suppress, subclasses=True)
