"""The options of a launch and the variables behind them. A keyword beats its variable."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

T = TypeVar("T")

DEFAULT_GRACE_PERIOD = 30.0
# Set by `spawnsafe check` for the program it runs: the file that takes the first launch's report.
CHECK_VARIABLE = "_SPAWNSAFE_CHECK"

_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_FORK = {"safe": True, "never": False}
_LOG = {"info": True, "warning": False, "off": False}


class Keywords(TypedDict, total=False):
    """The keyword-only options that every launcher takes."""

    kwargs: Mapping[str, Any] | None
    backend: str | None
    fork: Literal["safe", "never"] | None
    warm: bool | None
    grace_period: float | None
    timeout: float | None
    log_dir: str | os.PathLike[str] | None


@dataclass(frozen=True)
class Options:
    may_fork: bool
    warm: bool
    grace_period: float
    timeout: float | None
    log_dir: str | None
    verbose: bool
    check_into: str | None


def read(keywords: Keywords) -> Options:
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
    )


def _setting(keywords: Mapping[str, Any], name: str) -> tuple[str, Any]:
    """The value in force, with the name that the user gave it under."""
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
