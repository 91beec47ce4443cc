"""fastText: a model travels in the form that `save_model` writes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import fasttext
import numpy

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter

_MODEL = fasttext.FastText._FastText


@reopening.rebuilds(_MODEL, subclasses=True)
def _model(model: Any, converter: Converter) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(Path(folder, "model")))
        # As an array, the bytes travel beside the stream, where all ranks share them.
        return Call(_load, type(model), numpy.fromfile(Path(folder, "model"), numpy.uint8))


def _load(cls: type, saved: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        saved.tofile(Path(folder, "model"))
        return reopening.construct(cls, _MODEL, (str(Path(folder, "model")),), {})
