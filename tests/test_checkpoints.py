import errno
import io
import multiprocessing
import os
import pickle
import zipfile

import pytest
import torch

import spawnsafe
from spawnsafe import _rebuild


def load(file, **options):
    return torch.load(file, weights_only=False, **options)


def test_saved_by_one_program_and_used_by_another(programs):
    programs.script("""
        import torch, spawnsafe

        class Wrapper:
            def __init__(self, inner):
                self.inner = inner
            def __getattr__(self, name):
                return getattr(self.inner, name)

        class Step:
            def __init__(self, before):
                self.before = before

        SCALE, chain = 3, None
        for _ in range(100_000):
            chain = Step(chain)
        model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: SCALE**-step)
        spawnsafe.save([model, Wrapper(optimizer), schedule, chain, model.bias.data[1:]], "all.pt")
    """)
    model, optimizer, schedule, chain, tied = load(programs.folder / "all.pt", map_location="cpu")
    assert optimizer.inner is schedule.optimizer and optimizer.param_groups[0]["params"][0] is model.bias
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    schedule.step()
    assert schedule.get_last_lr() == [1 / 3] and tied.data_ptr() == model.bias[1:].data_ptr()
    for _ in range(100_000):
        chain = chain.before
    assert chain is None


def test_map_location_and_file_objects():
    spawnsafe.save({"weights": torch.ones(2), "hook": lambda: 1}, file := io.BytesIO())
    file.seek(0)
    assert load(file, map_location="meta")["weights"].is_meta


def test_plain_object_gives_torchs_own_file(tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "step": 1, "parameter": torch.nn.Parameter(torch.ones(1))}
    state["parameter"].note = "kept"
    spawnsafe.save(state, ours := io.BytesIO())
    torch.save(state, theirs := io.BytesIO())
    assert zipfile.ZipFile(ours).read("archive/data.pkl") == zipfile.ZipFile(theirs).read("archive/data.pkl")
    del state["parameter"]
    spawnsafe.save(state, tmp_path / "plain é.pt")
    assert torch.load(tmp_path / "plain é.pt", weights_only=True)["step"] == 1


def test_what_only_lives_in_a_process_is_a_culprit(tmp_path):
    path, context = tmp_path / "old.pt", multiprocessing.get_context("spawn")
    path.write_bytes(b"old")
    with open(__file__) as file, pytest.raises(spawnsafe.PreflightError) as caught:
        spawnsafe.save([file, {"queue": context.Queue()}, (context.Pipe()[0],)], path)
    assert [(found.kind, found.path) for found in caught.value.report.culprits] == [
        ("live-only", "obj[0]"),
        ("live-only", "obj[1]['queue']"),
        ("live-only", "obj[2][0]"),
    ]
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["old.pt"]


def test_full_disk_and_kill_leave_the_old_file_whole(programs):
    path = programs.folder / "out" / "model.pt"
    path.parent.mkdir()
    spawnsafe.save("old", path)
    script = programs.write(
        "main.py",
        """
        import os, resource, signal, torch, spawnsafe

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            spawnsafe.save([torch.ones(1 << 20), lambda: 1], "out/model.pt")
        except OSError as error:
            print(error.errno, os.listdir("out"), flush=True)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        spawnsafe.save(torch.ones(1 << 20), "out/model.pt")
        """,
    )
    outcome = programs.python(script)
    assert outcome.code < 0 and outcome.out == f"{errno.EFBIG} ['model.pt']\n", outcome.err
    assert load(path) == "old"


def test_link_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target.pt", tmp_path / "latest.pt"
    target.touch(0o600)
    link.symlink_to(target)
    spawnsafe.save(1, link)
    assert link.is_symlink() and load(target) == 1 and target.stat().st_mode & 0o777 == 0o600


def test_bad_destinations(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        spawnsafe.save(1, tmp_path / "absent" / "file.pt")
    with pytest.raises(TypeError, match="path or a binary file"):
        spawnsafe.save("model.pt", {"swapped": "arguments"})


def test_loading_does_not_rewrite_a_live_class():
    class Local:
        version = 1

    spawnsafe.save(Local(), file := io.BytesIO())
    Local.version = 2
    file.seek(0)
    assert type(load(file)) is Local and Local.version == 2


def test_newer_format_says_so(monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(_rebuild, "FORMAT", _rebuild.FORMAT + 1)
        spawnsafe.save(lambda: 1, file := io.BytesIO())
    file.seek(0)
    with pytest.raises(pickle.UnpicklingError, match="upgrade spawnsafe"):
        load(file)


def test_an_error_names_the_users_file_and_not_the_draft():
    with pytest.raises(OSError, match="/proc/model") as caught:  # a folder that even root can't write to
        spawnsafe.save(1, "/proc/model.pt")
    assert ".tmp" not in str(caught.value)
