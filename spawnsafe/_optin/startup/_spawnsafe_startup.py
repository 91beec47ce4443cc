"""Reads SPAWNSAFE when Python starts. It lies outside the package so that "off" imports nothing more."""

import os
import sys

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off", "")


def start() -> None:
    value = os.environ.get("SPAWNSAFE", "")
    word = value.strip().lower()
    if word in ON:
        import spawnsafe

        spawnsafe.install()
    elif word not in OFF:
        sys.stderr.write(f"spawnsafe: SPAWNSAFE={value!r} is not one of {', '.join(ON + OFF[:-1])}; staying off\n")
        # Some environments run a .pth file twice, and every child process would repeat the line.
        os.environ["SPAWNSAFE"] = "0"
