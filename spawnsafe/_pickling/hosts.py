"""Packages that run the user's code, and so matter to a launch even if none of their objects is sent."""

import sys

from spawnsafe._pickling import plugins

_HOSTS = ("IPython", "ipykernel")


def activate_hosts() -> None:
    for package in _HOSTS:
        if package in sys.modules:
            plugins.activate(package)
