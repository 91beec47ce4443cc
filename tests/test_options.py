import math
import os

import pytest

import spawnsafe
from spawnsafe._base.options import Options, read_options


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("FORK", "WARM", "GRACE_PERIOD", "LOG", "INHERIT"):
        monkeypatch.delenv(f"SPAWNSAFE_{name}", raising=False)


def test_the_defaults():
    assert read_options({}) == Options(
        may_fork=True, warm=False, grace_period=30, timeout=None, log_dir=None, verbose=False, check_into=None
    )


@pytest.mark.parametrize(
    ("variable", "text", "field", "value"),
    [
        ("FORK", " Never\r", "may_fork", False),
        ("FORK", "safe", "may_fork", True),
        ("FORK", " ", "may_fork", True),
        *(("WARM", word, "warm", True) for word in ("1", "TRUE", " yes ", "On")),
        *(("WARM", word, "warm", False) for word in ("0", "False", "no", "OFF", "")),
        ("GRACE_PERIOD", " 0.5 ", "grace_period", 0.5),
        ("GRACE_PERIOD", "0", "grace_period", 0),
        ("GRACE_PERIOD", "inf", "grace_period", math.inf),
        ("LOG", "INFO", "verbose", True),
        ("LOG", "off", "verbose", False),
    ],
)
def test_variables_in_any_case_and_with_stray_spaces(monkeypatch, variable, text, field, value):
    monkeypatch.setenv(f"SPAWNSAFE_{variable}", text)
    assert getattr(read_options({}), field) == value


def test_a_keyword_beats_its_variable_even_when_it_is_false_or_zero(monkeypatch):
    for name, value in {"FORK": "nonsense", "WARM": "1", "GRACE_PERIOD": "9"}.items():
        monkeypatch.setenv(f"SPAWNSAFE_{name}", value)
    options = read_options({"fork": "never", "warm": False, "grace_period": 0})
    assert (options.may_fork, options.warm, options.grace_period) == (False, False, 0)
    assert read_options({"fork": "safe", "warm": None}).warm


def test_log_dir_is_fixed_before_a_rank_can_change_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_options({"log_dir": "logs"}).log_dir == os.path.join(os.getcwd(), "logs")


@pytest.mark.parametrize(
    ("variable", "text"),
    [("FORK", "always"), ("WARM", "hot"), ("LOG", "loud"), *(("GRACE_PERIOD", t) for t in ("5s", "-1", "nan", "1,5"))],
)
def test_a_launch_names_a_bad_variable_and_its_value(monkeypatch, variable, text):
    monkeypatch.setenv(f"SPAWNSAFE_{variable}", text)
    with pytest.raises(ValueError, match=f"^SPAWNSAFE_{variable} must be .*got '{text}'"):
        spawnsafe.spawn(print)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("fork", True), ("warm", "hot"), ("grace_period", True), ("timeout", [1]), ("timeout", 10**400), ("log_dir", 3)],
    ids=lambda value: str(value)[:12],
)
def test_a_launch_names_a_bad_keyword(keyword, value):
    with pytest.raises((TypeError, ValueError), match=f"^{keyword} must be"):
        spawnsafe.spawn(print, **{keyword: value})


@pytest.mark.parametrize(
    ("text", "keyword", "expected"),
    [
        ("", None, (None, set())),
        (" True ", None, (True, set())),
        ("OFF", None, (False, set())),
        (" pytest , psutil,", None, (True, {"pytest", "psutil"})),
        ("Pytest-Timeout", None, (True, {"pytest_timeout"})),
        ("psutil", True, (True, {"psutil"})),
        ("psutil", False, (False, set())),
        ("0", ["pytest"], (True, {"pytest"})),
    ],
)
def test_inherit_is_a_switch_or_names_packages(monkeypatch, text, keyword, expected):
    monkeypatch.setenv("SPAWNSAFE_INHERIT", text)
    inherit = read_options({"inherit": keyword}).inherit
    assert (inherit.on, inherit.packages) == expected


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("psutil,no_such_package", "'no_such_package', and no package of that name is installed"),
        ("torch", "without 'torch'"),
        ("logging", "without 'logging'"),
        (2.5, "True, False or names"),
        ([os], "True, False or names"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_value_of_inherit_is_named(value, words):
    with pytest.raises((TypeError, ValueError), match=f"^inherit must be .*{words}"):
        spawnsafe.spawn(print, inherit=value)
