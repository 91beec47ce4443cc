"""Sending or checking an object does not keep it alive."""

import gc
import io
import threading
import weakref

import pytest
import torch
from harness import in_rank

import spawnsafe


class Held:
    def __getstate__(self):
        return {"copy": torch.ones(1)}


class Refuses:
    def __getstate__(self):
        raise ValueError("no")


def by_value_code(held):
    namespace = {"__name__": "plugin", "held": held}
    exec("def use(*_):\n    return held is not None", namespace)
    return namespace["use"]


def launch_beside_a_thread(held):
    threading.Thread(target=(finished := threading.Event()).wait).start()
    try:
        return in_rank(id, [held])
    finally:
        finished.set()


USES = {
    "launch": lambda held: in_rank(id, held),
    "launch beside a thread": launch_beside_a_thread,
    "check": lambda held: spawnsafe.check(print, (held,), load=False),
    "save": lambda held: spawnsafe.save([held], io.BytesIO()),
    "converted save": lambda held: spawnsafe.save([held, lambda: 1], io.BytesIO()),
}


@pytest.mark.parametrize("use", USES)
def test_an_argument_is_freed_without_the_collector(use):
    reference = weakref.ref(held := Held())
    gc.disable()
    try:
        kept = USES[use](held)  # noqa: F841
        del held
        assert reference() is None
    finally:
        gc.enable()


def test_a_report_that_is_kept_does_not_keep_the_arguments():
    reference = weakref.ref(held := Held())
    report = spawnsafe.check(print, (held, Refuses()))
    with pytest.raises(spawnsafe.PreflightError) as caught:
        spawnsafe.spawn(print, (held, Refuses()), fork="never")
    reports = report, caught.value.report
    del held, caught
    gc.collect()
    assert reference() is None and all(report.culprits for report in reports)


def test_globals_that_went_by_value_are_freed_on_both_sides():
    reference = weakref.ref(held := Held())
    sent = by_value_code(held)
    returned, made = in_rank(lambda use: (use, by_value_code(Held())), sent)
    assert returned.__globals__ is sent.__globals__ and made()
    references = [reference, weakref.ref(made.__globals__["held"])]
    del held, sent, returned, made
    gc.collect()
    assert [reference() for reference in references] == [None, None]
