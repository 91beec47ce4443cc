"""Has faulthandler write a process's stacks when another process asks, and when a signal is about to end it."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

if sys.platform == "win32":
    import threading
    import time

    from spawnsafe._platform import kernel32
    from spawnsafe._platform.windows import is_alive as exists

    def write_on_request(fd: int, deadline: float | None) -> None:
        kernel32.answer_requests("stacks", lambda: faulthandler.dump_traceback(fd))
        # That answer needs the GIL, and faulthandler's timer does not.
        if deadline is not None and (seconds := deadline - time.monotonic()) < threading.TIMEOUT_MAX:
            faulthandler.dump_traceback_later(max(seconds, 0.01), file=fd)

    def write_on_interrupt(fd: int) -> None:
        """Do nothing: faulthandler has no signal handlers here."""

    def before_fork(callback: Callable[[], object]) -> None:
        """Do nothing: there is no fork."""

    def request(pid: int) -> None:
        kernel32.request("stacks", pid)

else:
    import fcntl

    from spawnsafe._platform.posix import _handler_in_force

    # Not the status signal, which has to cut a blocking call short. After this one, the system restarts the call.
    _REQUEST = signal.SIGIO

    def write_on_request(fd: int, deadline: float | None) -> None:
        """Answer each `request`, with or without the GIL. `deadline` is when a request is to be expected."""
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # the parent may share the position
        faulthandler.unregister(_REQUEST)  # a forked process may have it from its parent
        if not callable(signal.getsignal(_REQUEST)):
            signal.signal(_REQUEST, signal.SIG_IGN)  # what faulthandler puts back at exit
            faulthandler.register(_REQUEST, fd)

    def write_on_interrupt(fd: int) -> None:
        """Write the stacks as SIGINT or SIGTERM arrives, unless the program handles it. Then it takes its course."""
        sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
        for number in (signal.SIGINT, signal.SIGTERM):
            is_default = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
            if is_default and _handler_in_force(number) != _handler_in_force(_REQUEST):
                # faulthandler doesn't notice that its handler has been replaced, and would put back an older one.
                sigaction(number, None, action)
                faulthandler.unregister(number)
                sigaction(number, action, None)
                faulthandler.register(number, fd, chain=True)
                signal.siginterrupt(number, True)

    def before_fork(callback: Callable[[], object]) -> None:
        os.register_at_fork(before=callback)

    def request(pid: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # only Linux has the file, and only there is the signal fatal
            caught = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
            if caught and not int(caught[1], 16) >> (_REQUEST - 1) & 1:
                return
        os.kill(pid, _REQUEST)

    def exists(pid: int) -> bool:
        """Like `system.is_alive`, but a zombie counts, and a new process needn't import psutil."""
        with contextlib.suppress(OSError):
            os.kill(pid, 0)
            return True
        return False


def candidate_files(pid: int) -> list[str]:
    """Return paths to those of a process's open files that may be ours. Only Linux can give those without a name."""
    if sys.platform != "linux":
        import psutil

        return [file.path for file in psutil.Process(pid).open_files() if "spawnsafe" in file.path]
    found = []
    for entry in list(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):  # it has just been closed
            if re.search(r"spawnsafe|\(deleted\)$", os.readlink(entry)) and entry.is_file():
                found.append(str(entry))
    return found
