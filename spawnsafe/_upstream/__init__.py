"""The private names of Python, torch and torch_xla that spawnsafe relies on.

tests/upstream exercises each one, so that a new release breaks a test and not a user.
"""

from typing import Any


class _Torch:
    """Imports torch on first use, because processes that never need it load these modules too."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that inspect every object ask for such names
            raise AttributeError(name)
        return getattr(__import__("torch"), name)


torch: Any = _Torch()
