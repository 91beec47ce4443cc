"""A checkpoint that can't be replaced, such as one with two names, is whole at every moment of a save."""

import os
import shutil
import sys

import pytest
import torch
from harness import in_rank

import spawnsafe
from spawnsafe._saving import in_place


def linked(folder, size):
    first, second = folder / "first.pt", folder / "second.pt"
    torch.save(torch.zeros(size), first)
    os.link(first, second)
    return first, second


@pytest.mark.parametrize(("old", "new"), [(100_000, 50_000), (50_000, 100_000)])
def test_a_kill_at_any_moment_leaves_the_old_or_the_new(old, new, tmp_path):
    """A kill leaves what the system has been given, so the file is loaded after each call that a save makes."""
    first, second = linked(tmp_path, old)
    states = [second.read_bytes()]

    def look(frame, event, function):
        is_writing = event == "c_return" and frame.f_globals["__name__"] in (in_place.__name__, shutil.__name__)
        if is_writing and (state := second.read_bytes()) != states[-1]:
            states.append(state)

    sys.setprofile(look)
    try:
        spawnsafe.save(torch.ones(new), first)
    finally:
        sys.setprofile(None)
    seen = []
    for number, state in enumerate(states):
        (left := tmp_path / f"{number}.pt").write_bytes(state)
        seen += [(len(tensor), tensor.sum().item()) for tensor in (torch.load(left), torch.load(left, mmap=True))]
    assert len(states) > 5 and list(dict.fromkeys(seen)) == [(old, 0), (new, new)]
    assert first.samefile(second) and len(states[-1]) < 4 * new + 4096


@pytest.mark.linux
def test_without_room_for_both_the_file_stays_as_it_was(tmp_path):
    def save_within_a_limit(path):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
        with pytest.raises(OSError, match="too large"):
            spawnsafe.save(torch.ones(100_000), path)

    first, second = linked(tmp_path, 100_000)
    before = first.read_bytes()
    in_rank(save_within_a_limit, first)
    assert second.read_bytes() == before and sorted(os.listdir(tmp_path)) == ["first.pt", "second.pt"]


def test_the_old_format_is_refused_with_the_file_intact(tmp_path):
    first, _ = linked(tmp_path, 1)
    spawnsafe.install()
    try:
        with pytest.raises(RuntimeError, match="can't be replaced"):
            torch.save(lambda: 1, first, _use_new_zipfile_serialization=False)
    finally:
        spawnsafe.uninstall()
    assert torch.load(first).tolist() == [0]
