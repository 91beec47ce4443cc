"""Copies this machine's pip settings into a folder, so that a build behind a mirror or a TLS proxy can install too.

usage: pip_settings.py FOLDER MOUNT_POINT
"""

import ast
import configparser
import shutil
import subprocess
import sys
from pathlib import Path

ADDRESSES = ("index-url", "extra-index-url", "proxy", "trusted-host")
FILES_OR_ADDRESSES = ("cert", "client-cert", "find-links")


def settings_in_force() -> dict[str, str]:
    """What `pip install` would use. A machine without pip has no settings."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    entries = [line.split("=", 1) for line in listing.splitlines()]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # the last one wins
        for key, value in entries
        if key.startswith(section)
    }


def carry(location: str, copy: Path, mount_point: Path) -> str:
    """Copy a local file or folder, and say where the build finds it. An address stays as it is."""
    source = Path(location.removeprefix("file://")).expanduser()
    if not source.exists():
        return location
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, copy.with_suffix(source.suffix))
    return str(mount_point / copy.with_suffix(source.suffix).name)


def main(folder: Path, mount_point: Path) -> None:
    folder.mkdir()
    carried = {}
    for name, value in settings_in_force().items():
        if name in FILES_OR_ADDRESSES:
            values = [carry(item, folder / f"{name}-{n}", mount_point) for n, item in enumerate(value.split())]
        elif name in ADDRESSES:  # an index on disk links to files anywhere, so it can't be copied
            values = [item for item in value.split() if not item.startswith(("file:", "/"))]
        else:
            continue
        if values:
            carried[name] = " ".join(values)
    config = configparser.RawConfigParser()
    config["global"] = carried
    with (folder / "pip.conf").open("w") as file:
        config.write(file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
