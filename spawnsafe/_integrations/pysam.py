"""pysam: an indexed FASTA file is opened again. An `AlignmentFile` is not, since its filters can't be read."""

from __future__ import annotations

from typing import Any

import pysam

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable


@reopening.reopens(pysam.FastaFile)
def _sequences(file: Any, converter: Converter) -> Call:
    path = reopening.path_of_name(file.filename, converter)
    # The file does not tell where its index is. Without one beside it this raises, or every child would write one.
    with open(f"{path}.fai") as index:
        listed = [(name, int(length)) for name, length, *_ in (line.split("\t") for line in index)]
    if listed != list(zip(file.references, file.lengths, strict=True)):
        raise Unsendable("hidden-state")
    return Call(pysam.FastaFile, reopening.same_file(path))
