"""The options of a launch and the variables behind them. A keyword beats its variable."""

from __future__ import annotations

import functools
import math
import numbers
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

T = TypeVar("T")

DEFAULT_GRACE_PERIOD = 30.0
# Set by `spawnsafe check` for the program it runs: the file that takes the first launch's report.
CHECK_VARIABLE = "_SPAWNSAFE_CHECK"

_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_FORK = {"safe": True, "never": False}
_LOG = {"info": True, "warning": False, "off": False}
# Their globals describe one process, such as whether CUDA has started there.
NEVER_INHERITED = frozenset({"torch", "torchgen", "functorch", "torch_xla", "torch_tpu", "spawnsafe"})


class Keywords(TypedDict, total=False):
    """The keyword-only options that every launcher takes."""

    kwargs: Mapping[str, Any] | None
    backend: str | None
    fork: Literal["safe", "never"] | None
    warm: bool | None
    inherit: bool | str | Iterable[str] | None
    grace_period: float | None
    timeout: float | None
    log_dir: str | os.PathLike[str] | None


@dataclass(frozen=True)
class Inherit:
    """The value of the `inherit` option. It is true if children take on the parent's state."""

    on: bool | None = None  # None if the user has not chosen
    # The installed packages to treat as the project's own.
    packages: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.on)


# The option of the launch that started this process. Its workers get it too, unless they are told otherwise.
_started_with = Inherit()


@dataclass(frozen=True)
class Options:
    may_fork: bool
    warm: bool
    grace_period: float
    timeout: float | None
    log_dir: str | None
    verbose: bool
    check_into: str | None
    inherit: Inherit = Inherit()
    # Set by `get_context()`, and where a framework's launch is spawned in place of a fork.
    replaces_fork: bool = False


def read_options(keywords: Keywords, for_workers: bool = False) -> Options:
    grace_period = _seconds(*_setting(keywords, "grace_period"))
    log_dir = keywords.get("log_dir")
    if not isinstance(log_dir, str | os.PathLike | None):
        raise TypeError(f"log_dir must be a path, not {type(log_dir).__name__}")
    return Options(
        may_fork=_choice(*_setting(keywords, "fork"), _FORK, default=True),
        warm=_choice(*_setting(keywords, "warm"), _SWITCH, default=False),
        grace_period=DEFAULT_GRACE_PERIOD if grace_period is None else grace_period,
        timeout=_seconds("timeout", keywords.get("timeout")),
        log_dir=None if log_dir is None else os.path.abspath(log_dir),
        verbose=_choice(*_setting(keywords, "log"), _LOG, default=False),
        check_into=os.environ.get(CHECK_VARIABLE),
        inherit=read_inherit(keywords.get("inherit"), for_workers),
    )


def pass_on(inherit: Inherit) -> None:
    """Make this the default for the workers of this process."""
    global _started_with
    _started_with = inherit


def read_inherit(keyword: object = None, for_workers: bool = False) -> Inherit:
    if keyword is not None and keyword is not True and (chosen := _inherit("inherit", keyword)).on is not None:
        return chosen
    is_passed_on = _started_with and (for_workers or keyword is True)
    default = _started_with if is_passed_on else _inherit(*_setting({}, "inherit"))
    return Inherit(True, default.packages) if keyword is True else default


def _inherit(name: str, value: object) -> Inherit:
    if value is None:
        return Inherit()
    if isinstance(value, str | int) and (word := str(value).strip().lower()) in _SWITCH:
        return Inherit(_SWITCH[word])
    given: Any = value.replace(",", " ").split() if isinstance(value, str) else value
    words: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, bytes | Mapping) else [given]
    )
    if not all(isinstance(word, str) for word in words):
        raise TypeError(f"{name} must be True, False or names of installed packages, such as 'a,b'; got {value!r}")
    if not words:
        return Inherit()
    return Inherit(True, frozenset(package for word in words for package in _packages(name, word.strip())))


@functools.cache
def _packages(option: str, word: str) -> list[str]:
    """Return the import names for a word, which may also be the name under which pip installs a package."""
    import importlib.metadata
    import importlib.util

    def normalized(name: str) -> str:
        return name.lower().replace("_", "-").replace(".", "-")

    try:
        found = [word] if word in sys.modules or importlib.util.find_spec(word) else []
    except (ImportError, ValueError):
        found = []
    if not found:
        installed = importlib.metadata.packages_distributions().items()
        found = [top for top, names in installed if normalized(word) in map(normalized, [top, *filter(None, names)])]
    if not found:
        raise ValueError(
            f"{option} must be 1, 0, true, false or names of installed packages, such as 'a,b'; "
            f"got {word!r}, and no package of that name is installed"
        )
    if any((top := name.partition(".")[0]) in NEVER_INHERITED or top in sys.stdlib_module_names for name in found):
        raise ValueError(
            f"{option} must be without {word!r}, whose globals belong to one process. "
            "The settings of Python and torch are inherited anyway; for others, use spawnsafe.register_state()."
        )
    return found


def _setting(keywords: Mapping[str, Any], name: str) -> tuple[str, Any]:
    """Return the name under which the user gave an option, and its value."""
    if keywords.get(name) is not None:
        return name, keywords[name]
    variable = f"SPAWNSAFE_{name.upper()}"
    return variable, os.environ.get(variable, "").strip() or None


def _choice(name: str, value: object, choices: Mapping[str, T], default: T) -> T:
    if value is None:
        return default
    try:
        return choices[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}") from None


def _seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    try:
        seconds = float(value) if isinstance(value, str | numbers.Real) else math.nan
    except (ValueError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not seconds >= 0:
        raise ValueError(f"{name} must be a number of seconds, zero or more; got {value!r}")
    return seconds
