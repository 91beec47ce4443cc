"""TensorBoard: each process that uses a `SummaryWriter` writes an event file of its own, in the same folder."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import re
from typing import Any

from spawnsafe import _per_process
from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter


@reopening.rebuilds("tensorboard.summary.writer.event_file_writer.EventFileWriter")
def _writer(writer: Any, converter: Converter) -> Call:
    """This is the part of torch's `SummaryWriter` that holds the file and its thread."""
    folder, queue = str(writer.get_logdir()), writer._async_writer
    if "://" not in folder:
        folder = os.path.dirname(reopening.path_of_name(writer._file_name, converter, kept_open=False))
    # The file's name ends with the process id, a counter and the user's suffix.
    suffix = re.split(rf"\.{os.getpid()}\.\d+", os.path.basename(writer._file_name), maxsplit=1)[-1]
    factory = functools.partial(
        _open, type(writer), folder, queue._byte_queue.maxsize, queue._worker._flush_secs, suffix
    )
    # On first use, so that a process that logs nothing leaves no empty file.
    return Call(_per_process.restore, factory, "a SummaryWriter")


def _open(cls: type, *arguments: Any) -> Any:
    writer = cls(*arguments)
    # The program closes only the parent's writer, and the thread of this one would be cut off when the child ends.
    multiprocessing.util.Finalize(None, writer.close, exitpriority=0)
    return writer
