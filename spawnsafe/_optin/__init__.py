"""The opt-in: each patch is made when its module is imported, so that this imports no torch."""

from __future__ import annotations

import sys

from spawnsafe._import_hooks import ImportHook
from spawnsafe._optin import patches

_hook = ImportHook(patches.BY_MODULE.keys(), patches.after_import)


def install() -> None:
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
        patches.switch_on(install)
        for name in patches.BY_MODULE:
            if sys.modules.get(name) is not None:
                patches.apply(name, sys.modules[name])


def uninstall() -> None:
    if _hook in sys.meta_path:
        sys.meta_path.remove(_hook)
        patches.switch_off()
