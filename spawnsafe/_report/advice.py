"""The reason and the fix for each kind of finding. docs/errors.md or objects.md has an entry for every kind here."""

from __future__ import annotations

import io
import mmap
import socket
import sys
import types
from multiprocessing import pool
from typing import NamedTuple

from spawnsafe._upstream import python_internals


class Advice(NamedTuple):
    """Why something is a finding, and what to do about it.

    In either, {detail} is the finding's own detail. A line of a fix is a sentence, or code with a comment. The other
    fields come from fix_code.py, and a line is printed only if all of its fields are known.
    """

    reason: str
    fix: str = ""


PER_PROCESS = (
    "Have each process make its own: give spawnsafe.per_process a function that creates it and sets it up.\n"
    "import spawnsafe  # at the top of {file_without_import}\n"
    "{attribute} = spawnsafe.per_process(lambda: {made})  # in class {maker}\n"
    "# At {place}, put `spawnsafe.per_process(lambda: ` before what is assigned to {attribute}, and `)` after it."
)
LEAVE_OUT = (
    "If only this process uses it, leave it out of what you send.\n"
    "def __getstate__(self): return {{**vars(self), {dropped}}}  # in class {owner}"
)
# In place of any fix that makes the object again.
PARTLY_READ = (
    "It may have been read in part, and a new one would start over. If it ends, send the items that are left: "
    "just before the launch, replace it with iter(list(it)).\n"
    "If it never ends, send the number of items read, and have the child make it again and skip those.\n"
    f"{LEAVE_OUT}"
)
_OWN_OR_NONE = f"{PER_PROCESS}\n{LEAVE_OUT}"
_SPAWN_CONTEXT = 'torch.multiprocessing.get_context("spawn")'
_OWN_FILE = "To write from several processes, give spawnsafe.per_process a function that opens a file for each one."

CULPRITS = {
    "generator": Advice(
        "A generator or coroutine is a paused frame, which only this process can resume.",
        f"{PER_PROCESS}\nOr keep its items in a list.\n{{attribute}} = list({{made}})  # in class {{maker}}",
    ),
    "held-lock": Advice(
        "The lock is held, and nothing in a rank would ever release a copy.",
        f"Launch while nothing holds it, or use a lock that processes share: {_SPAWN_CONTEXT}.Lock()",
    ),
    "thread": Advice("A thread runs in this process only.", f"Start it in the rank.\n{LEAVE_OUT}"),
    "process": Advice(
        "Only the process that started a child or a pool can control it.", f"Start it in the rank.\n{LEAVE_OUT}"
    ),
    "pending-future": Advice(
        "The future is not done, and nothing in a rank would finish a copy.",
        "Wait for it before the launch, by calling its result().",
    ),
    "written-file": Advice(
        "The file is open for writing, so ranks would write over each other.",
        f'Open it for appending, with mode "a".\n{_OWN_FILE}\n{LEAVE_OUT}',
    ),
    "written-handle": Advice(
        "It is open for writing, and only what is read-only is opened again in another process.",
        f"If other processes only read it, close it and open it read-only before the launch.\n{_OWN_FILE}\n{LEAVE_OUT}",
    ),
    "open-file": Advice("It has no path by which it could be opened again, as with a pipe.", _OWN_OR_NONE),
    "file-gone": Advice(
        "Its file has been deleted, moved or replaced since it was opened: {detail}",
        f"Leave the file in place until the launch, or open it again after the change.\n{LEAVE_OUT}",
    ),
    "unknown-file": Advice(
        "It does not tell exactly which file it reads, and either no file or several files fit.", _OWN_OR_NONE
    ),
    "shared-memory": Advice(
        "It lies in shared memory that a new process can't map, and writes to a copy would reach nobody.",
        "Keep the data in a multiprocessing.RawArray, or in a numpy.memmap of a file that stays in place.",
    ),
    "hidden-state": Advice("It has state that can't be read, so a copy would behave differently.", _OWN_OR_NONE),
    "connection": Advice(
        "A connection has state, here and at its other end, that two processes can't both keep.", _OWN_OR_NONE
    ),
    "pointer": Advice("It points into this process's memory.", f"Send the data that it points to.\n{_OWN_OR_NONE}"),
    "frame": Advice(
        "A frame or traceback belongs to this process's stack.",
        "Send it as text, which the traceback module's format_stack and format_tb give.",
    ),
    "weak-target": Advice(
        "It refers weakly to an object that stays behind, so it would arrive dead.",
        f"Send that object too, as another argument.\n{LEAVE_OUT}",
    ),
    "fork-context": Advice(
        "It was made by multiprocessing's fork context. Such an object reaches only a child that has the parent's "
        "state, and only if no thread holds it or waits on it, and no forked process shares it.",
        f"Make each Value, Queue or Lock with the spawn context, as in {_SPAWN_CONTEXT}.Lock()",
    ),
    "live-only": Advice("It means something only inside running processes, not in a file or a result.", _OWN_OR_NONE),
    "credential": Advice(
        "Code that is saved by value would bring {detail} into the file.",
        "Have the code read it from a variable when it runs, through `import os` and `os.environ[name]`.",
    ),
    "device-tensor": Advice(
        "torch can't share this tensor's device memory with another process. That is so on every device but CUDA, "
        "on Windows and WSL, and for CUDA memory that came from another process or from cudaMallocAsync.",
        "Send its cpu(), and move that to the device in the child. For a model, call its cpu() before the launch.",
    ),
    "endless-reduce": Advice(
        "Its __reduce__ or __getstate__ never ends: it gives another object of its kind each time.", PER_PROCESS
    ),
    "bad-reduce": Advice(
        "Its __reduce__ returns neither a name nor a callable with a tuple of arguments.", PER_PROCESS
    ),
    "native-class": Advice(
        "The class is made by native code, and can't be imported under its own name.",
        f"Look it up in the rank.\n{LEAVE_OUT}",
    ),
    "unpicklable": Advice("Pickling it fails{detail}.", _OWN_OR_NONE),
    "library-object": Advice("It holds a part that can't be pickled: {detail}.", _OWN_OR_NONE),
    "load-failed": Advice("It pickles, but loading it in a new process fails{detail}.", _OWN_OR_NONE),
    "start-failed": Advice(
        "A new process fails before it can load anything{detail}.",
        'Move what must run only once under `if __name__ == "__main__":`',
    ),
}

# What forked ranks would inherit from the arguments.
HAZARDS = {
    "inherited-file": Advice(
        "Forked ranks would share this file's offset and its unwritten buffer.",
        "Open it inside fn, or close it before the launch.",
    ),
    "inherited-connection": Advice(
        "Forked ranks would all talk through this one connection.", "Connect inside fn, or close it before the launch."
    ),
    "inherited-lock": Advice(
        "The lock is held, and would stay held in a forked rank.", "Launch while nothing holds it."
    ),
    "inherited-task": Advice(
        "A forked rank would get the handle, but not the thread or process behind it.",
        "Start it inside fn, and keep it out of the arguments.",
    ),
    "inherited-handle": Advice(
        "Its library does not allow this object to be used across a fork.",
        "Make it inside fn, or close it before the launch.",
    ),
    "opaque-object": Advice(
        "This native object may be what holds {detail}, which forked ranks would share.",
        "Make it inside fn. If that descriptor is something else's, closing it before the launch is enough.",
    ),
}

WARNINGS = {
    "left-out": Advice(
        "It can't travel and torch would not have sent it, so it is left out.", "If a child needs it, make it there."
    ),
    "needs-spawnsafe": Advice(
        "Plain pickle fails on this object, so spawnsafe wrote the file; loading it needs spawnsafe installed.",
        "Load it with torch.load(path, weights_only=False), or save a state_dict().",
    ),
    "cold-start": Advice("Children start cold, because {detail}.", "Remove that cause, or pass warm=False."),
    "unrecognised": Advice(
        "spawnsafe does not recognise the internals of this release, and leaves it as it is.", "Upgrade spawnsafe."
    ),
    "plugin-failed": Advice(
        "This support for a library could not be loaded, so the launch goes on without it{detail}.",
        "Upgrade or uninstall the package that it comes from.",
    ),
}

# What `check` lists under `left_behind`, from the notes of a pass.
LEFT_BEHIND_NOTES = {
    "private-map": Advice(
        "What a rank writes to this memory map stays in the rank, as under torch, and does not reach the file.",
        "To have it reach the file, pass inherit=True or set SPAWNSAFE_INHERIT=1.",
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
    "idle-primitive": "each process's own, as under fork",
    "non-leaf": "sent without its history, so that a backward pass through it raises",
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
    "mapped": "mapped again",
    "refilled": "filled again with its entries",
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
]
# The kinds of a part that say nothing about what to do with the library object around it.
_ONLY_OF_A_PART = (
    "fork-context",
    "frame",
    "generator",
    "native-class",
    "open-file",
    "pointer",
    "unpicklable",
    "weak-target",
)


def kind_of(cls: type, error: BaseException) -> str:
    """Return the kind of a culprit that no reducer has named."""
    if "through inheritance" in str(error.args[:1]):
        return "live-only"
    if "in a fork context" in str(error.args[:1]):
        return "fork-context"
    if isinstance(error, RecursionError):
        return "endless-reduce"
    if cls is getattr(sys.modules.get("torch"), "UntypedStorage", None):
        return "device-tensor"
    if hasattr(cls, "cursor") and hasattr(cls, "commit"):  # the shape of every DB-API connection
        return "connection"
    return next((kind for bases, kind in _BY_TYPE if issubclass(cls, bases)), "unpicklable")


def kind_of_whole(cls: type, kind: str) -> str:
    """Return the kind of a library's object that has a culprit of this kind inside, where the user can't change it."""
    if kind == "fork-context" and "multiprocessing" in cls.__module__.split("."):
        return kind
    if kind == "written-file":
        return "written-handle"
    return "library-object" if kind in _ONLY_OF_A_PART else kind
