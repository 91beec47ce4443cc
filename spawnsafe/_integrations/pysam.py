"""pysam: indexed FASTA files, and BAM files open for reading, are opened again."""

from __future__ import annotations

import functools
import os
from typing import Any

import pysam

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable


@reopening.reopens(pysam.FastaFile)
def _sequences(file: Any, converter: Converter) -> Call | None:
    path = reopening.path_of_name(file.filename, converter)
    # The file does not tell where its index is, and without one beside it every child would write one.
    return Call(pysam.FastaFile, reopening.same_file(path)) if os.path.exists(f"{path}.fai") else None


@reopening.reopens(pysam.AlignmentFile)
def _alignments(file: Any, converter: Converter) -> Call | None:
    if file.is_write:
        raise Unsendable("written-handle")
    if not file.is_bam:  # only BAM can go back to a position
        return None
    index = file.index_filename and reopening.path_of_name(file.index_filename, converter, kept_open=False)
    opener = functools.partial(pysam.AlignmentFile, index_filename=index, check_sq=False, threads=file.threads)
    opened = Call(opener, reopening.same_file(reopening.path_of_name(file.filename, converter)), "rb")
    return Call(reopening.at_position, opened, file.tell())
