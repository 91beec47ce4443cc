"""Reads SPAWNSAFE when Python starts. It lies outside the package so that "off" imports nothing more."""

import os

ON = ("1", "true", "yes", "on", "workers")
OFF = ("0", "false", "no", "off", "")


def start() -> None:
    value = os.environ.get("SPAWNSAFE", "")
    word = value.strip().lower()
    if word in ON:
        try:
            import spawnsafe

            spawnsafe.install(workers=word == "workers")
        except Exception as error:
            _stay_off(f"could not be set up ({error!a})")
    elif word not in OFF:
        _stay_off(f"SPAWNSAFE={value!a} is not one of {', '.join(ON + OFF[:-1])}")


def _stay_off(reason: str) -> None:
    # Some environments run a .pth file twice, and every child process would repeat the line.
    os.environ["SPAWNSAFE"] = "0"
    try:  # noqa: SIM105
        os.write(2, f"spawnsafe: {reason}; staying off\n".encode())
    except OSError:  # stderr is closed or full, and an error here would stop the interpreter
        pass
