"""Objects that plain pickle writes without complaint and then loads wrongly."""

import collections
import copy
import json
import subprocess

import pytest
import torch
from harness import in_rank

import spawnsafe


class Forwarding:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


class SlottedForwarding:
    __slots__ = ("_inner",)
    __init__, __getattr__ = Forwarding.__init__, Forwarding.__getattr__


class WithOwnState(Forwarding):
    def __getstate__(self):
        return {"_inner": self._inner}


class ThroughDict:
    def __init__(self, inner):
        vars(self)["_inner"] = inner

    def __getattr__(self, name):
        return getattr(self.__dict__["_inner"], name)

    def __setattr__(self, name, value):
        setattr(self._inner, name, value)


class SubclassOfWrapped(torch.optim.Optimizer):
    __init__, __getattr__ = Forwarding.__init__, Forwarding.__getattr__


class RaisesKeyError(dict):
    __getattr__ = dict.__getitem__


class GivesNone(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class GrowsChildren(collections.OrderedDict):
    def __getattr__(self, name):
        return self.setdefault(name, GrowsChildren())


class IsItsOwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Careful:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)


@pytest.mark.parametrize("wrapper", [Forwarding, SlottedForwarding, WithOwnState, ThroughDict, SubclassOfWrapped])
def test_wrappers(wrapper):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.5)
    wrapped = optimizer.defaults["cycle"] = wrapper(optimizer)

    def probe(wrapped, optimizer):
        assert type(wrapped) is wrapper and wrapped._inner is optimizer and optimizer.defaults["cycle"] is wrapped
        return wrapped.defaults["lr"], hasattr(wrapped, "absent")

    assert in_rank(probe, wrapped, optimizer) == (0.5, False)


@pytest.mark.parametrize("cls", [RaisesKeyError, GivesNone, GrowsChildren, IsItsOwnDict])
def test_attribute_dicts(cls):
    config = cls(rate=1, nested=cls(depth=2))
    if cls is not IsItsOwnDict:
        vars(config)["extra"] = 3

    def probe(config):
        config["late"] = 4
        return type(config), config.rate, config.nested.depth, config.late, list(config)

    assert in_rank(probe, config) == (cls, 1, 2, 4, ["rate", "nested", "late"])
    assert list(config) == ["rate", "nested"]


class Reconnects:
    def __getstate__(self):
        return {}

    def __setstate__(self, state):
        self.link = "reconnected"


class ForwardsToItsLink(Reconnects):
    def __getattr__(self, name):
        return getattr(self.link, name)


class MultiDict(dict):
    __getattr__ = dict.__getitem__

    def __setitem__(self, key, value):
        super().__setitem__(key, [value])

    def items(self):
        return ((key, values[0]) for key, values in super().items())


class CorrectAttributeDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def test_a_classs_own_ideas_about_its_state_are_kept():
    store, multi = ForwardsToItsLink(), MultiDict()
    store.link, multi["a"] = (x for x in ()), 1
    assert in_rank(lambda store, multi: (store.upper(), multi.a), store, multi) == ("RECONNECTED", [1])


def test_packing_calls_no_constructor():
    class Counted(Exception):
        made = 0

        def __init__(self, message):
            Counted.made += 1

    assert spawnsafe.check(print, (Counted("once"),), load=False) and Counted.made == 1


def test_well_behaved_getattr_is_left_to_pickle():
    careful = Careful()
    careful._inner = [1]
    assert (
        spawnsafe.check(
            print, (careful, CorrectAttributeDict(a=1), torch.nn.Linear(1, 1), copy.copy), load=False
        ).conversions
        == []
    )


class SeveralArguments(Exception):
    def __init__(self, shard, attempts):
        super().__init__(f"{shard} after {attempts}")
        self.shard = shard


class Formatting(KeyError):
    def __init__(self, shard):
        super().__init__(f"no {shard}")


class KeywordsOnly(OSError):
    def __init__(self, *, path):
        super().__init__(2, "gone", path)


class NeverCallsSuper(Exception):
    def __init__(self, code, *, hint):
        self.code, self.hint = code, hint


def test_exceptions():
    errors = [
        SeveralArguments(1, 2),
        Formatting(1),
        KeywordsOnly(path="p"),
        NeverCallsSuper(1, hint="h"),
        json.JSONDecodeError("bad", "{", 0),
        subprocess.CalledProcessError(returncode=1, cmd="ls"),
    ]
    errors[0].itself = errors[0]
    describe = lambda errors: [(type(e), str(e), e.args, sorted(vars(e))) for e in errors]
    assert in_rank(lambda sent: (describe(sent), sent[0].itself is sent[0]), errors) == (describe(errors), True)


def test_exception_keeps_the_fields_of_its_builtin_base():
    class MissingBackend(ImportError):
        def __init__(self, backend, hint):
            super().__init__(f"{backend}: {hint}", name=backend)

    assert in_rank(lambda error: (error.name, error.msg), MissingBackend("nccl", "no")) == ("nccl", "nccl: no")
