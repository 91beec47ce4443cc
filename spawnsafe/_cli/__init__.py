"""The `spawnsafe` command."""

from __future__ import annotations

import argparse
import io
import os
import sys

import spawnsafe
from spawnsafe._cli import doctor


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a report may hold letters that the console's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    if sys.argv[1:2] == ["stacks"]:
        from spawnsafe._cli import stacks

        return stacks.main(parser.parse_args().pid)
    own, program = _split(sys.argv[1:])
    # A bare --inherit keeps the packages that the variable names.
    named = os.environ.get("SPAWNSAFE_INHERIT", "").strip()
    packages = "1" if named.lower() in ("", "0", "false", "no", "off") else named
    options = parser.parse_args([f"{word}={packages}" if word == "--inherit" else word for word in own])
    if options.command == "doctor":
        return doctor.main() if not program else parser.error("doctor takes no arguments")
    if not program or program == ["-m"]:
        parser.error(f"name a program: spawnsafe {options.command} train.py, or spawnsafe {options.command} -m module")
    if not doctor.hook_is_active():
        parser.error(f"the start-up hook does not run in this Python. {doctor.HOOK_FIX}")
    moves_workers = options.workers or os.environ.get("SPAWNSAFE", "").strip().lower() == "workers"
    command, environment = [sys.executable, *program], {**os.environ, "SPAWNSAFE": "workers" if moves_workers else "1"}
    if options.inherit:
        environment["SPAWNSAFE_INHERIT"] = options.inherit
    if getattr(options, "warm", False):
        environment["SPAWNSAFE_WARM"] = "1"
    if options.command == "check":
        from spawnsafe._cli import check

        return check.main(command, environment, options.strict, options.json)
    from spawnsafe._platform import system

    system.exec_program(command, environment)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Split our options from the program's. Ours end where the program begins; all the rest is its own."""
    for index, word in enumerate(words[1:], start=1):
        if word == "--":
            return words[:index], words[index + 1 :]
        if word == "-m" or not word.startswith("-"):
            return words[:index], words[index:]
    return words, []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spawnsafe", description="Launch PyTorch ranks with any Python object.")
    parser.add_argument("--version", action="version", version=f"spawnsafe {spawnsafe.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    program = "[--workers] [--inherit[=PACKAGES]] (SCRIPT | -m MODULE) [ARGS ...]"
    running = commands.add_parser(
        "run", help="run a program with SPAWNSAFE=1", usage=f"spawnsafe run [--warm] {program}"
    )
    running.add_argument("--warm", action="store_true", help="start ranks from a process that has imported torch")
    checking = commands.add_parser(
        "check",
        help="run a program up to its first launch or DataLoader workers, and report on both",
        usage=f"spawnsafe check [--strict] [--json] {program}",
        epilog="Exits with 0 if they would run, 1 if not, and 2 if the program failed or had neither.",
    )
    checking.add_argument("--strict", action="store_true", help="also fail on what stock torch could not send")
    checking.add_argument("--json", action="store_true", help="print the report as JSON, and all else to stderr")
    for command in (running, checking):
        command.add_argument("--workers", action="store_true", help="DataLoaders without a context use get_context()")
        explained = (
            "children always start with the parent's state; --inherit=a,b treats those packages as the project's own"
        )
        command.add_argument("--inherit", nargs="?", const="1", metavar="PACKAGES", help=explained)
    showing = commands.add_parser("stacks", help="show where the ranks and workers of a live job are")
    showing.add_argument("pid", type=int, metavar="PID", help="the job's main process, or any process above it")
    commands.add_parser("doctor", help="check this machine and this installation")
    return parser
