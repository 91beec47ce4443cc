"""Handles on processes, their environment, and what multiprocessing shares between them."""

from __future__ import annotations

import os
import subprocess
import sys
from multiprocessing import connection, synchronize
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Conversion, Converter, Destination, Reduction, Unsendable
from spawnsafe._pickling.inspection import pickles_itself


def handle_types() -> tuple[type, ...]:
    """What stands for a running child. A `Process` that has not been started holds none of these."""
    popen = sys.modules.get("multiprocessing.popen_fork")
    return (subprocess.Popen, popen.Popen) if popen else (subprocess.Popen,)


def _handle(handle: Any, converter: Converter) -> Reduction:
    raise Unsendable("process")


def _semaphore(semaphore: Any, converter: Converter) -> Reduction:
    # A lock from the fork context refuses to be pickled, but a forked child has it already.
    if converter.destination is Destination.FORKED_CHILD:
        return converter.attach(id(semaphore), semaphore)
    return NotImplemented


def _link(link: Any, converter: Converter) -> Reduction:
    # Outside multiprocessing's pickler these go quietly, as a descriptor's number or a server's address.
    if not converter.destination.is_child and converter.destination is not Destination.NESTED:
        raise Unsendable("live-only")
    return NotImplemented


def _manager_proxy(proxy: Any, converter: Converter) -> Reduction:
    # `portable` is mostly used between live processes, where plain pickle sends a proxy well.
    return NotImplemented if converter.destination is Destination.BYTES else _link(proxy, converter)


def _environment(environment: Any, converter: Converter) -> Reduction:
    """A copy would be cut off from the child's own, which starts out the same."""
    if environment is not os.environ or not converter.destination.is_child:
        return NotImplemented
    converter.note("environment", environment)
    return _rebuild.imported_global, ("os", "environ")


BY_TYPE: dict[type, Conversion] = {type(os.environ): _environment}


def by_shape(cls: type) -> Conversion | None:
    managers = sys.modules.get("multiprocessing.managers")
    if issubclass(cls, handle_types()) and not pickles_itself(cls):
        return _handle
    if issubclass(cls, synchronize.SemLock):
        return _semaphore
    if issubclass(cls, connection.Connection):
        return _link
    return _manager_proxy if managers and issubclass(cls, managers.BaseProxy) else None
