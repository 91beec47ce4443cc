import collections
import errno
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
import weakref
import zipfile

import numpy
import pytest
import torch
from harness import in_rank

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


def test_a_reader_uses_its_own_function_if_that_is_the_saved_one(programs):
    functions = """
        import pickle, torch, spawnsafe

        def same(x, times=1):
            return [each * SCALE for each in [x]][0] * times

        def lacks_a_global(x):
            return x * OFFSET
    """
    programs.script(f"""{functions}
        def edited(x):
            return x * SCALE

        SCALE, OFFSET = 1, 5
        spawnsafe.save([same, edited, lacks_a_global, lambda: None, pickle.dumps(spawnsafe.portable(same))], "all.pt")
    """).succeeded()
    outcome = programs.script(f"""\n\n{functions}
        def edited(x):
            return -x

        SCALE = 2
        *loaded, _, portable = torch.load("all.pt", weights_only=False)
        SCALE = 3
        print(loaded[0] is same, [function(1) for function in (*loaded, pickle.loads(portable))])
    """)
    assert outcome.succeeded().out == "True [3, 1, 5, 1]\n"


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
    assert os.listdir(path.parent) == ["model.pt"] or sys.platform != "linux"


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


class Journal:
    """Hands its entries over to whoever saves it."""

    def __init__(self):
        self.pending, self.asked = [torch.ones(2)], 0

    def __getstate__(self):
        self.asked += 1
        handed, self.pending = self.pending, []
        return {"pending": handed}


@pytest.fixture
def stock_save():
    """Opt in, and give the `torch.save` from before."""
    stock = torch.save
    spawnsafe.install()
    yield stock
    spawnsafe.uninstall()


@pytest.mark.filterwarnings("ignore::spawnsafe.SpawnSafeWarning")
@pytest.mark.parametrize("beside", ["nothing", "lambda", "weak reference", "deep list", "portable"])
@pytest.mark.parametrize("saver", [spawnsafe, torch])
def test_a_save_asks_each_object_once(saver, beside, stock_save, tmp_path):
    journal, deep = Journal(), []
    for _ in range(20_000):
        deep = [deep]
    others = {"lambda": lambda: 1, "weak reference": weakref.ref(journal), "deep list": deep, "portable": lambda: 1}
    first = spawnsafe.portable(lambda: journal) if beside == "portable" else journal
    saver.save([first, others.get(beside)], tmp_path / "journal.pt")
    loaded = load(tmp_path / "journal.pt")[0]
    assert journal.asked == 1 and (loaded() if beside == "portable" else loaded).pending[0].tolist() == [1, 1]


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_a_torch_save_that_works_writes_the_same_records(options, stock_save, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    state = [model, model.state_dict(), model[0].weight.data[1], numpy.arange(3), collections.Counter("aab"), 1j]
    contents = []
    for folder, save in {"stock": stock_save, "ours": torch.save}.items():
        (path := tmp_path / folder / "state.pt").parent.mkdir()
        save(state, path, **options)
        contents.append(path.read_bytes())
    assert contents[0] == contents[1]


def test_a_failed_torch_save_raises_what_stock_raises(stock_save, tmp_path):
    path, journal = tmp_path / "old.pt", Journal()
    with pytest.raises(RuntimeError, match="does not exist"):
        torch.save(journal, tmp_path / "absent" / "file.pt")
    assert journal.asked == 0
    for bad in ((x for x in ()), [lambda: 1, (x for x in ())], multiprocessing.get_context("spawn").Lock()):
        with pytest.raises(Exception) as expected:
            stock_save(bad, io.BytesIO())
        path.write_bytes(b"old")
        for save in (torch.save, spawnsafe.save):
            with pytest.raises(expected.type) as caught:
                save(bad, path)
            assert isinstance(caught.value, spawnsafe.PreflightError) and path.read_bytes() == b"old"


def test_hard_links_and_open_readers_see_the_new_contents(tmp_path):
    first, second, alone = tmp_path / "first.pt", tmp_path / "second.pt", tmp_path / "alone.pt"
    first.write_bytes(bytes(10_000))
    os.link(first, second)
    spawnsafe.save(1, first)
    spawnsafe.save(0, alone)
    with open(alone, "rb"):  # on Windows, this keeps it from being replaced
        spawnsafe.save(2, alone)
    assert (load(second), load(alone), len(os.listdir(tmp_path))) == (1, 2, 3)


def test_a_file_that_cannot_be_replaced_is_written_into(tmp_path, monkeypatch):
    def busy(*paths):  # what a bind-mounted file answers; mounting one takes privileges
        raise OSError(errno.EBUSY, "Device or resource busy")

    (path := tmp_path / "mounted.pt").touch()
    monkeypatch.setattr(os, "replace", busy)
    spawnsafe.save(3, path)
    assert load(path) == 3 and os.listdir(tmp_path) == ["mounted.pt"]


@pytest.mark.linux
def test_permissions_and_owner_count_as_under_torch():
    def as_an_ordinary_user(folder):
        read_only, in_locked, foreign = (os.path.join(folder, name) for name in ("kept.pt", "locked/a.pt", "other.pt"))
        os.mkdir(os.path.dirname(in_locked))
        for path, mode in {read_only: 0o444, in_locked: 0o666, foreign: 0o666}.items():
            spawnsafe.save("old", path)
            os.chmod(path, mode)
        os.chmod(os.path.dirname(in_locked), 0o555)
        if is_root := os.geteuid() == 0:
            os.chown(foreign, 1234, 1234)
            spawnsafe.save("by root", foreign)
        owner, _ = os.stat(foreign)[4:6], load(foreign)
        assert not is_root or owner == (1234, 1234)
        os.seteuid(4321 if is_root else os.geteuid())
        try:
            for path in (read_only, os.path.join(folder, "locked/new.pt")):
                with pytest.raises(PermissionError) as caught:
                    spawnsafe.save("new", path)
                assert isinstance(caught.value, RuntimeError) and caught.value.filename == path
            for path in (in_locked, foreign):
                spawnsafe.save("new", path)
        finally:
            os.seteuid(os.getuid())
            os.chmod(os.path.dirname(in_locked), 0o755)
        return [load(path) for path in (read_only, in_locked, foreign)], os.stat(foreign)[4:6] == owner

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        assert in_rank(as_an_ordinary_user, folder) == (["old", "new", "new"], True)
        assert sorted(os.listdir(folder)) == ["kept.pt", "locked", "other.pt"]
