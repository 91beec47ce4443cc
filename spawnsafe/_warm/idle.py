"""An idle child: one that has imported the libraries, and waits to be given a Process."""

from __future__ import annotations

import os
import pickle
from multiprocessing import spawn
from typing import Any, NamedTuple

from spawnsafe._pickling.converter import Call
from spawnsafe._platform import running_child
from spawnsafe._warm.importer import Importer, set_variables


class IdleChild(NamedTuple):
    """The parent's end."""

    popen: Any
    link: Any

    def start(self, process: Any) -> Any:
        """Have the child run a Process, and return its popen object. This takes the place of `Popen(process)`."""
        try:
            running_child.send(self.link, (surroundings(process.name), process), self.popen)
        except (EOFError, ConnectionError):  # it has been killed, which the caller learns as it would a moment later
            self.popen.kill()
        return self.popen

    def discard(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.popen.close()
        self.link.close()


def surroundings(name: str) -> object:
    """Return an object whose loading gives a running child the streams, variables and settings of this moment."""
    preparation = Call(spawn.prepare, spawn.get_preparation_data(name))
    return running_child.StandardStreams(), Call(_set_environment, running_child.environment()), preparation


def wait_for_process(link: Any, importer: Importer) -> Any:
    """Return the Process that the parent sends. Exit if it sends none."""
    try:
        message = running_child.receive(link)
    except (EOFError, OSError, KeyboardInterrupt):
        os._exit(0)
    importer.finish()
    return pickle.loads(message)[-1]


# The environment with which this child started.
given_variables: dict[str, str] = {}


def _set_environment(parents: dict[str, str]) -> None:
    given_variables.clear()
    given_variables.update(parents | set_variables)
    running_child.set_environment(given_variables)
