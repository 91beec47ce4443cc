"""RDKit: a fingerprint generator is made again from its settings."""

from __future__ import annotations

import importlib
from typing import Any

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter

_MODULE = "rdkit.Chem.rdFingerprintGenerator"


@reopening.rebuilds(f"{_MODULE}.FingerprintGenerator64")
def _generator(generator: Any, converter: Converter) -> Call | None:
    settings = generator.ToJSON()
    return Call(_make, settings) if _make(settings).GetInfoString() == generator.GetInfoString() else None


def _make(settings: str) -> Any:
    return importlib.import_module(_MODULE).FingerprintGeneratorFromJSON(settings)
