"""RDKit: a fingerprint generator is made again from its settings."""

from __future__ import annotations

import importlib
from typing import Any

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter

_MODULE = "rdkit.Chem.rdFingerprintGenerator"


@reopening.rebuilds(f"{_MODULE}.FingerprintGenerator64")
def _generator(generator: Any, converter: Converter) -> Call | None:
    # The JSON leaves out some options, such as `includeRedundantEnvironments`.
    saved, options = generator.ToJSON(), generator.GetOptions()
    switches = {
        name: value for name in dir(options) if name[0] != "_" and type(value := getattr(options, name)) is bool
    }
    is_same = _make(saved, switches).GetInfoString() == generator.GetInfoString()
    return Call(_make, saved, switches) if is_same else None


def _make(saved: str, switches: dict[str, bool]) -> Any:
    generator = importlib.import_module(_MODULE).FingerprintGeneratorFromJSON(saved)
    for name, value in switches.items():
        setattr(generator.GetOptions(), name, value)
    return generator
