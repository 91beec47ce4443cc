"""Everything that the parent and its children say to each other.

The parent gives each child a config, which is pickled into the child's start-up pipe. From then on, ranks and parent
write `Status` files into the launch's status folder.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from spawnsafe._fork.fallback_rank import Fallback
    from spawnsafe._ipc.payload_file import PayloadFile, PayloadHandle
    from spawnsafe._project.sources import KeptFinder

# For a rank that did not finish, and whose real exit code was collected by someone else.
LOST_EXIT_CODE = 255
# A rank in a process group sets these before it imports the script.
GROUP_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class ScriptImportError(Exception):
    """Says that the script's top has failed in a child with fork's start. Under fork it would not have run again."""


class Job(NamedTuple):
    """What each rank runs: `fn(rank, *args, **kwargs)`."""

    fn: Callable[..., Any]
    args: Any
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class ChildConfig:
    """What any spawned child, rank or worker, needs in order to load its objects."""

    payload: PayloadFile | PayloadHandle  # the first in the parent, the second once it has been unpickled
    main_script: Mapping[str, str]  # how to import the main script; empty if its code comes by value
    setup: Callable[[], None]  # installs the parent's patches
    before_import: Callable[[], KeptFinder] | None = None  # only for fork's start
    names_to_confirm: tuple[tuple[str, str], ...] = ()  # globals, by module and name, that the import must bind
    start: str = ""  # which start this is, and why


@dataclass(frozen=True)
class ForkConfig:
    """Takes the place of a ChildConfig for forked ranks, which have their objects already."""

    job: Job
    setup: Callable[[], None]
    fallback: Fallback | None = None  # None if the user has asked for a fork
    start: str = ""


@dataclass(frozen=True)
class GroupConfig:
    """The process group that `backend=` asks for."""

    backend: str
    device_type: str | None  # set if rank i must select device i of this type
    threads: int
    port: int


@dataclass(frozen=True)
class RankConfig:
    """What all ranks of a launch are told."""

    source: ChildConfig | ForkConfig
    nprocs: int
    parent_pid: int
    deadline: float | None = None  # on the monotonic clock
    group: GroupConfig | None = None
    join: bool = True  # if not, the ranks release each other, because the parent may be busy elsewhere
    keep_results: bool = False
    dry_run: bool = False  # only load, and report what fails


class Status(enum.Enum):
    """A kind of file in the status folder. Each file has an index, which is the process's unless stated."""

    # Written by the parent, or with `join=False` by a rank, under index 0.
    PIDS = "pids"  # the ranks' process ids
    GO = "go"  # the ranks may enter `fn`
    CANCELLED = "cancelled"  # a rank failed to load, so the others leave

    LOADED = "loaded"  # what the rank has to say about loading
    RESULT = "result"  # by rank: the return value of `fn`
    DONE = "done"  # the rank has finished; needed only if its exit code gets lost
    FAILED = "failed"  # by rank: a RankFailure
    EXCEPTION = "exception"  # by rank: the exception itself
    EXCEPTION_SENT = "exception_sent"  # by rank: that file is complete, or will never be
    STATE = "state"  # by rank: its manifest, after a failure or a dry run with torch's start
    STORE = "store"  # under index 0: the process group's FileStore
    STACK = "stack"  # the rank's stack file

    # Answers to a status request.
    HANDLING = "handling"  # a RankFailure for the exception that the rank is handling
    INTERRUPTED = "interrupted"  # by process id: the rank is handling a KeyboardInterrupt

    # Under XLA a process runs several ranks. Both are by ordinal.
    DEVICE_STARTED = "device_started"  # the index of the process that runs it
    DEVICE_DONE = "device_done"


class Stage(enum.Enum):
    """What a rank was doing when it failed."""

    START = enum.auto()  # importing the script, or anything else that is not an object's fault
    IMPORT = enum.auto()  # the script must go by value: its import has reached a launch, or is a ScriptImportError
    LOAD = enum.auto()
    RUN = enum.auto()


@dataclass(frozen=True)
class RankFailure:
    process: int
    rank: int  # the same as `process`, except under XLA
    when: float  # on the monotonic clock
    stage: Stage
    text: str = ""  # the traceback; empty if the process exited or was killed
    summary: str = ""
    lost_peer: bool = False  # the error only says that another rank has gone
    # What the rank gave to `sys.exit`, which stands even if the rank then has to be stopped.
    chosen_code: int | None = None
