"""The reason and the fix for each kind of finding. docs/findings.md has an entry for every kind here."""

from __future__ import annotations

import io
import mmap
import socket
import types
from multiprocessing import pool, synchronize
from typing import NamedTuple

from spawnsafe._upstream import python_internals


class Advice(NamedTuple):
    """In a fix, {name} is the culprit's attribute, and {drop} is a line that leaves it out of the pickle."""

    reason: str
    fix: str = ""


CULPRITS = {
    "generator": Advice(
        "A generator or coroutine is a paused frame, which only this process can resume.",
        "Keep what makes it, and call that where it is used: {name} = make_{name}()\nOr keep its items: list({name})",
    ),
    "held-lock": Advice(
        "The lock is held, and nothing in a rank would ever release a copy.",
        "Launch outside the `with {name}:` block. For a lock between ranks:\n"
        '{name} = torch.multiprocessing.get_context("spawn").Lock()',
    ),
    "thread": Advice("A thread runs in this process only.", "Start it in the rank, and leave it out here:\n{drop}"),
    "process": Advice(
        "Only the process that started a child or a pool can control it.",
        "Start it in the rank, and leave it out here:\n{drop}",
    ),
    "pending-future": Advice(
        "The future is not done, and nothing in a rank would finish a copy.", "Pass its value: {name} = {name}.result()"
    ),
    "written-file": Advice(
        "The file is open for writing, so ranks would write over each other.",
        'Open it for appending, {name} = open(path, "a"), or open one in each rank.',
    ),
    "open-file": Advice(
        "The file can't be opened again by a path: it is a pipe, deleted, compressed or in a temporary state.",
        "Keep its path and open it in the rank, leaving it out here:\n{drop}",
    ),
    "connection": Advice(
        "A connection has state, here and at its other end, that two processes can't both keep.",
        "Leave it out, and connect on first use:\n{drop}\nif self.{name} is None: self.{name} = connect(...)",
    ),
    "pointer": Advice(
        "It points into this process's memory.",
        "Pass the data itself: {name} = bytes({name})\nOr make it again in the rank, leaving it out here:\n{drop}",
    ),
    "frame": Advice(
        "A frame or traceback belongs to this process's stack.",
        'Pass it as text: {name} = "".join(traceback.format_tb({name}))',
    ),
    "weak-target": Advice(
        "It refers weakly to an object that stays behind, so it would arrive dead.",
        "Pass the target too, args=(..., {name}()), or leave the reference out:\n{drop}",
    ),
    "fork-context": Advice(
        "It was made by multiprocessing's fork context, so only a forked child can use it.",
        'Make it from the spawn context: torch.multiprocessing.get_context("spawn").Queue()',
    ),
    "live-only": Advice(
        "It means something only inside running processes, not in a file or a result.",
        "Leave it out, and make it again after loading:\n{drop}",
    ),
    "endless-reduce": Advice(
        "Its __reduce__ or __getstate__ never ends: it gives another object of its kind each time.",
        "Return only its parts: def __reduce__(self): return type(self), (self.field,)",
    ),
    "bad-reduce": Advice(
        "Its __reduce__ returns neither a name nor a callable with a tuple of arguments.",
        "def __reduce__(self): return type(self), (self.field,)",
    ),
    "native-class": Advice(
        "The class is made by native code, and can't be imported under its own name.",
        "Import it in the rank, and pass only its name.",
    ),
    "unpicklable": Advice(
        "Pickling it fails{detail}.",
        "Teach spawnsafe the type: spawnsafe.register({cls}, lambda obj: (rebuild, (obj.settings,)))\n"
        "Or make it in the rank, leaving it out here:\n{drop}",
    ),
    "load-failed": Advice(
        "It pickles, but loading it in a new process fails{detail}.",
        "Correct its __setstate__ or __reduce__, or replace them:\n"
        "spawnsafe.register({cls}, lambda obj: (rebuild, (obj.settings,)))",
    ),
    "start-failed": Advice(
        "A new process fails before it can load anything{detail}.",
        'Move what must run only once under `if __name__ == "__main__":`',
    ),
}

# What forked ranks would inherit from the arguments.
HAZARDS = {
    "inherited-file": Advice(
        "Forked ranks would share this file's offset and its unwritten buffer.",
        "Open it inside fn, or close it before the launch: {name}.close()",
    ),
    "inherited-connection": Advice(
        "Forked ranks would all talk through this one connection.",
        "Connect inside fn, or close it before the launch: {name}.close()",
    ),
    "inherited-lock": Advice(
        "The lock is held, and would stay held in a forked rank.", "Launch outside the `with {name}:` block."
    ),
    "inherited-task": Advice(
        "A forked rank would get the handle, but not the thread or process behind it.",
        "Start it inside fn, and remove it before the launch: {name} = None",
    ),
    "inherited-handle": Advice(
        "Its library does not allow this object to be used across a fork.",
        "Make it inside fn, or close it before the launch: {name}.close()",
    ),
    "opaque-object": Advice(
        "This native object may be what holds {detail}, which forked ranks would share.",
        "Make it inside fn. If that descriptor is something else's, closing it before the launch is enough.",
    ),
}

WARNINGS = {
    "idle-primitive": Advice(
        "Each process gets its own copy of this thread primitive; the copies are not connected.",
        'To share one between processes, take it from torch.multiprocessing.get_context("spawn").',
    ),
    "non-leaf": Advice(
        "The tensor arrives detached from its autograd history, still requiring grad.",
        "Compute it again in the rank, or pass {name}.detach().",
    ),
    "left-out": Advice(
        "It can't travel and torch would not have sent it, so it is left out.", "If a rank needs it, make it there."
    ),
    "rebound-global": Advice(
        "The script gave this global a new value after it was imported; ranks see the first one.",
        "Pass the value in args, or assign it only under the main guard.",
    ),
    "needs-spawnsafe": Advice(
        "Plain pickle fails on this object, so spawnsafe wrote the file; loading it needs spawnsafe installed.",
        "Load it with torch.load(path, weights_only=False), or save a state_dict().",
    ),
    "cold-start": Advice(
        "The ranks start cold, because {detail}.", "Import that library inside fn, or leave warm off."
    ),
    "unrecognised": Advice(
        "spawnsafe does not recognise the internals of this release, and leaves it as it is.", "Upgrade spawnsafe."
    ),
    "plugin-failed": Advice(
        "This support for a library could not be loaded, so the launch goes on without it{detail}.",
        "Upgrade or uninstall the package that it comes from.",
    ),
    "class-keywords": Advice(
        "The class is rebuilt, but any keywords of its class statement can't be given to __init_subclass__ again.",
        "If the base registers its subclasses, define this one at the top of a module.",
    ),
    "proxy-copied": Advice(
        "The weak proxy's target was not among the arguments, so a copy of it takes the proxy's place.",
        "Pass the target too.",
    ),
    "weak-members-lost": Advice(
        "Members of this WeakSet stay behind, so they are missing from the copy.", "Pass the members too."
    ),
}

CONVERSIONS = {
    "registered-callable": "rebuilt on its module's globals",
    "by-value": "sent by value",
    "bound-method": "sent as its function and its object",
    "module": "imported, or sent by value",
    "cache": "rebuilt with an empty cache",
    "view": "a view of the copied mapping",
    "weak": "linked to the copy of its target",
    "thread-local": "a new one, with this thread's values",
    "standard-stream": "the receiver's own stream",
    "environment": "the receiver's own os.environ",
    "file": "opened again",
    "forwarding": "loaded without its __getattr__",
    "exception": "rebuilt without its __init__",
    "tensor-attributes": "sent with its attributes",
    "tensor-kind": "sent with its conjugation or quantization",
    "generator-state": "a copy that continues the same stream",
    "parametrized": "sent with its parametrizations",
    "torchscript": "sent as a TorchScript archive",
    "compiled": "compiled again on first use",
    "registered-reducer": "sent by its registered reducer",
    "per-process": "made again on first use",
    "reopened": "opened again",
    "rebuilt": "built again from its settings",
    "inferred-global": "sent, because code that travels reads it",
    "code": "sent by value",
    "process-primitive": "shared, though xmp.spawn refuses it",
    "deep": "too deep for pickle, so written without recursion",
}

_BY_TYPE: list[tuple[tuple[type, ...], str]] = [
    ((types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType), "generator"),
    ((types.FrameType, types.TracebackType), "frame"),
    ((memoryview, mmap.mmap, python_internals.ctypes_data_type()), "pointer"),
    ((socket.socket,), "connection"),
    ((io.IOBase,), "open-file"),
    ((pool.Pool,), "process"),
    ((synchronize.SemLock,), "fork-context"),
]


def kind_of(cls: type, error: BaseException) -> str:
    """The kind of a culprit that no conversion recognised."""
    if "through inheritance" in str(error.args[:1]):
        return "live-only"
    if isinstance(error, RecursionError):
        return "endless-reduce"
    if hasattr(cls, "cursor") and hasattr(cls, "commit"):  # the shape of every DB-API connection
        return "connection"
    return next((kind for bases, kind in _BY_TYPE if issubclass(cls, bases)), "unpicklable")
