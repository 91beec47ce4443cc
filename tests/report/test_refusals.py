"""An `except` clause that catches the error of plain pickle catches the refusal too."""

import errno
import multiprocessing
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest

from spawnsafe import PreflightError
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings


class Raises:
    def __init__(self, error):
        self.error = error

    def __getstate__(self):
        raise self.error


class Coded(Exception):
    def __new__(cls, code, text):
        return super().__new__(cls)

    def __init__(self, code, text):
        self.code = code


class Final(KeyError):
    def __init_subclass__(cls):
        raise TypeError("final")


def refusal(obj):
    report = findings.describe(Packer(obj, Destination.CHILD, ReceiverImports(None)).pack())
    return findings.refusal(report)


def local_function():
    return lambda: 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: (n for n in ()),
        threading.Thread,
        lambda: [local_function(), Raises(OSError(errno.EIO, "no"))][::-1],
        lambda: [threading.Lock(), Raises(ValueError())],
        lambda: [local_function(), (n for n in ())],
        lambda: Raises(NotImplementedError()),
        lambda: Raises(pickle.PicklingError()),
        lambda: Raises(pickle.UnpicklingError()),
        lambda: Raises(UnicodeDecodeError("ascii", b"x", 0, 1, "bad")),
        lambda: Raises(Coded(3, "x")),
        lambda: Raises(multiprocessing.ProcessError()),
    ],
)
def test_refusal_is_an_instance_of_stocks_error(make):
    obj = make()
    with pytest.raises(Exception) as stock:
        ForkingPickler.dumps(obj)
    refused = refusal(obj)
    for error in (refused, pickle.loads(pickle.dumps(refused))):
        assert isinstance(error, PreflightError) and isinstance(error, stock.type)
        assert "can't be sent" in str(error) and type(error).__name__ == "PreflightError"


def test_original_is_the_cause_and_lends_its_attributes():
    original = FileNotFoundError(errno.ENOENT, "gone")
    refused = refusal(Raises(original))
    assert refused.__cause__ is original and refused.errno == errno.ENOENT and not isinstance(refused, TypeError)
    assert refusal(Raises(Coded(3, "x"))).code == 3


def test_class_that_cannot_be_subclassed_or_pickled_gives_way_to_its_base():
    class Local(ZeroDivisionError):
        pass

    assert isinstance(refusal(Raises(Final())), KeyError)
    refused = refusal(Raises(Local()))
    assert isinstance(refused, Local) and isinstance(pickle.loads(pickle.dumps(refused)), ZeroDivisionError)
