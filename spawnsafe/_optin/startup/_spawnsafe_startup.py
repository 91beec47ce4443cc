"""Reads SPAWNSAFE when Python starts. It lies outside the package so that "off" imports nothing more."""

import os

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off", "")


def start() -> None:
    value = os.environ.get("SPAWNSAFE", "")
    word = value.strip().lower()
    if word in ON:
        import spawnsafe

        spawnsafe.install()
    elif word not in OFF:
        # Some environments run a .pth file twice, and every child process would repeat the line.
        os.environ["SPAWNSAFE"] = "0"
        line = f"spawnsafe: SPAWNSAFE={value!a} is not one of {', '.join(ON + OFF[:-1])}; staying off\n"
        try:  # noqa: SIM105
            os.write(2, line.encode())
        except OSError:  # stderr is closed or full, and an error here would stop the interpreter
            pass
