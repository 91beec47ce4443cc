"""Runs real programs with a time limit, and finds the processes that they leave behind."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import spawnsafe

REPOSITORY = Path(__file__).resolve().parent.parent
# Every process that a test starts has this variable, with the test's own value.
TAG = "SPAWNSAFE_TEST_TAG"
cold = False  # set by the option --cold


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def succeeded(self):
        assert self.code == 0, f"exit code {self.code}\n{self.out}\n{self.err}"
        return self


class _Reader(threading.Thread):
    def __init__(self, pipe):
        super().__init__(daemon=True)
        self.pipe, self.data = pipe, bytearray()
        self.start()

    def run(self):
        with self.pipe:
            while more := self.pipe.read1():
                self.data += more

    def text(self):
        self.join(3)
        return self.data.decode(errors="replace").replace(os.linesep, "\n")


class Programs:
    """Writes files into a test's folder and runs Python there."""

    def __init__(self, folder):
        self.folder = folder
        self.tag = os.urandom(8).hex()

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    def environment(self, **variables):
        return {**os.environ, TAG: self.tag, "GLOO_SOCKET_IFNAME": "lo", **variables}

    def start(self, *arguments, env=None, **options):
        command = [sys.executable, *map(str, arguments)]
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment(**(env or {})), start_new_session=True, **options
        )

    def python(self, *arguments, env=None, stdin="", timeout=150):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.start(*arguments, env=env, **pipes)
        # `communicate` would wait for a leaked process that holds a pipe, and the leak would look like a hang.
        readers = [_Reader(process.stdout), _Reader(process.stderr)]
        try:
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(stdin.encode())
            process.wait(timeout)
        finally:
            process.kill()
            process.wait()
        return Outcome(process.returncode, *(reader.text() for reader in readers))

    def script(self, source, *arguments, **options):
        """Run the source as main.py, and expect it to succeed."""
        return self.python(self.write("main.py", source), *arguments, **options).succeeded()

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(TAG) == self.tag and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def warm_processes():
    """The ids of this process's servers or spares. A warm child has the same command line."""
    client = sys.modules.get("spawnsafe._warm.client")
    held = vars(client._client.source) if client and client._client.source else {}
    templates = client and client._client.templates
    loaded = [templates._project, *templates._templates.values()] if templates else []
    servers = filter(None, [held.get("_server"), *(each.server for each in loaded)])
    return [server.process.pid for server in servers] + [spare.child.popen.pid for spare in held.get("_spares", ())]


def own_ranks():
    """What launches from this very process have left. Its resource tracker and warm processes may stay."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            command = " ".join(process.cmdline())
            lasting = any(name in command for name in ("resource_tracker", "forkserver", "shm_manager"))
            lasting |= process.pid in warm_processes()
            if process.status() != psutil.STATUS_ZOMBIE and not (lasting and process.ppid() == os.getpid()):
                found.append(process)
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def fail_on_leaks(find, patience=8):
    deadline = time.monotonic() + patience
    while (leaked := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    commands = []
    for process in leaked:
        with contextlib.suppress(psutil.Error, OSError):
            commands.append(process.cmdline())
            process.kill()
    assert not commands, f"processes were left behind: {commands}"


def check(*args):
    """Return the report for these arguments, without starting a process."""
    return spawnsafe.check(print, args, load=False)


def kinds(*args):
    return [culprit.kind for culprit in check(*args).culprits]


def in_rank(fn, *args):
    """Call `fn(*args)` in a real rank, on objects that were really sent. It starts warm, unless `--cold` is given."""
    (result,) = spawnsafe.run(lambda rank, *sent: fn(*sent), args, fork="never", warm=not cold)
    return result


def with_torchs_start(fn, *args):
    """Do as `in_rank` does, but leave the parent's state behind, as for a function that torch could have sent."""
    (result,) = spawnsafe.run(lambda rank, *sent: fn(*sent), args, inherit=False, warm=not cold)
    return result
