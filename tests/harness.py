"""Runs real programs with a time limit, and finds the processes that they leave behind."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import spawnsafe

REPOSITORY = Path(__file__).resolve().parent.parent
# Every process that a test starts has this variable, with the test's own value.
TAG = "SPAWNSAFE_TEST_TAG"


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def succeeded(self):
        assert self.code == 0, f"exit code {self.code}\n{self.out}\n{self.err}"
        return self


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
        inherited = {name: value for name, value in os.environ.items() if name != "SPAWNSAFE"}
        return {**inherited, TAG: self.tag, "GLOO_SOCKET_IFNAME": "lo", **variables}

    def start(self, *arguments, env=None, **options):
        command = [sys.executable, *map(str, arguments)]
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment(**(env or {})), start_new_session=True, **options
        )

    def python(self, *arguments, env=None, stdin="", timeout=150):
        # Files, not pipes: a leaked process would keep a pipe open and be taken for a hang.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = self.start(*arguments, env=env, stdin=subprocess.PIPE, stdout=out, stderr=err)
            try:
                process.communicate(stdin.encode(), timeout)
            finally:
                process.kill()
                process.wait()
            out.seek(0)
            err.seek(0)
            return Outcome(process.returncode, *(file.read().decode(errors="replace") for file in (out, err)))

    def script(self, source, *arguments, **options):
        """Run the source as main.py, and expect it to succeed."""
        return self.python(self.write("main.py", source), *arguments, **options).succeeded()

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(TAG) == self.tag and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def own_ranks():
    """What launches from this very process have left. Its resource tracker and warm helper may stay."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            lasting = any(
                name in command for name in ("resource_tracker", "spawnsafe-warm", "forkserver", "shm_manager")
            )
            if process.status() != psutil.STATUS_ZOMBIE and not (lasting and process.ppid() == os.getpid()):
                found.append(process)
    return found


def fail_on_leaks(find, patience=8):
    deadline = time.monotonic() + patience
    while (leaked := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    commands = []
    for process in leaked:
        with contextlib.suppress(psutil.Error):
            commands.append(process.cmdline())
            process.kill()
    assert not commands, f"processes were left behind: {commands}"


def in_rank(fn, *args):
    """Call `fn(*args)` in a real rank, on objects that were really sent. Warm, to keep the suite quick."""
    (result,) = spawnsafe.run(lambda rank, *sent: fn(*sent), args, fork="never", warm=True)
    return result
