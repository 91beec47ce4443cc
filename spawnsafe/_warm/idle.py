"""An idle child: one that has imported the libraries, and waits to be given a Process."""

from __future__ import annotations

import os
import pickle
from multiprocessing import spawn
from typing import Any, NamedTuple

from spawnsafe._pickling.converter import Call
from spawnsafe._platform import running_child
from spawnsafe._warm.importer import Importer


class IdleChild(NamedTuple):
    """The parent's end."""

    popen: Any
    link: Any

    def start(self, process: Any) -> Any:
        """Have the child run a Process, and return its popen object. This takes the place of `Popen(process)`."""
        preparation = Call(spawn.prepare, spawn.get_preparation_data(process.name))
        surroundings = (running_child.StandardStreams(), Call(_set_environment, running_child.environment()))
        running_child.send(self.link, (surroundings, preparation, process), self.popen)
        return self.popen

    def discard(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.popen.close()
        self.link.close()


_set_by_imports: dict[str, str] = {}


def wait_for_process(link: Any, importer: Importer) -> Any:
    """Return the Process that the parent sends. Exit if it sends none."""
    try:
        message = running_child.receive(link)
    except (EOFError, OSError, KeyboardInterrupt):
        os._exit(0)
    _set_by_imports.update(importer.set_variables)
    importer.finish()
    return pickle.loads(message)[-1]


def _set_environment(parents: dict[str, str]) -> None:
    wanted = parents | _set_by_imports
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())
