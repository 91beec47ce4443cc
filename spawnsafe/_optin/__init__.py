"""The opt-in: each patch is made when its module is imported, so that this imports no torch."""

from __future__ import annotations

import sys

from spawnsafe._optin import patches
from spawnsafe._optin.watcher import ImportWatcher

_watcher = ImportWatcher(patches.BY_MODULE.keys(), patches.apply)


def install() -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
        patches.switch_on(install)
        _watcher.catch_up()


def uninstall() -> None:
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
        patches.switch_off()
