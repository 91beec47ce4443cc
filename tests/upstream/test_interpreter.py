"""What `python_internals` takes byte code, closures, the collector and logging to do."""

import collections
import enum
import gc
import logging
import os

import pytest

from spawnsafe._upstream import python_internals


def test_the_globals_that_code_uses():
    source = """def outer():
        global first, later
        first = later
        later = 1
        class Inner:
            own = 1
            copy = own, in_class
        return lambda: nested.attribute
    """
    (code,) = python_internals.nested_code(compile(source, "", "exec"))
    expected = python_internals.GlobalUses(("later", "in_class", "nested"), {"first", "later"}, {"first"})
    assert python_internals.global_uses(code) == expected


@pytest.mark.linux
@pytest.mark.parametrize("when", ["before", "after_in_parent", "after_in_child"])
def test_fork_hook_lists(when):
    hooks = python_internals.fork_hook_lists()[when]
    before = hooks.copy()
    os.register_at_fork(**{when: int})
    assert hooks.pop() is int
    assert python_internals.fork_hook_lists()[when] == before


def test_closure_cells():
    first, second = 1, 2
    cells = python_internals.closure_cells(lambda: second + first)
    assert {name: cell.cell_contents for name, cell in cells.items()} == {"first": 1, "second": 2}


def test_frozen_objects_are_seen_and_frozen_again():
    def is_seen():
        return any(found is holder for found in gc.get_referrers(held))

    holder = [held := []]
    gc.freeze()
    try:
        with python_internals.gc_unfrozen():
            assert is_seen()
        assert not is_seen()
    finally:
        gc.unfreeze()


def test_log_level_names():
    assert python_internals.log_level_names()[logging.ERROR] == "ERROR"


def test_force_attribute_reaches_an_immutable_class():
    items = collections.deque([1, 2])
    stock = collections.deque.count
    assert items.count(1) == 1  # so that the lookup is cached
    python_internals.force_attribute(collections.deque, "count", lambda self, item: "replaced")
    try:
        assert items.count(1) == "replaced"
    finally:
        python_internals.force_attribute(collections.deque, "count", stock)
    assert items.count(1) == 1


def test_an_enum_finds_members_by_their_new_values():
    Split = enum.Enum("Split", {"TRAIN": "old", "TEST": [1]})
    Split.TRAIN._value_ = "new"
    python_internals.index_enum(Split)
    assert (Split("new"), Split([1])) == (Split.TRAIN, Split.TEST)
    Change = enum.Flag("Change", "FLIP CROP")
    both = Change.FLIP | Change.CROP
    python_internals.index_enum(Change)
    assert Change.FLIP | Change.CROP is both
