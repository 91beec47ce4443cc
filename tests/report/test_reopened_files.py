"""Memory maps and the standard library's readers are opened again in a child, where they were."""

import bz2
import gzip
import io
import lzma
import mmap
import operator
import os
import sqlite3
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import check, in_rank, kinds, with_torchs_start

import spawnsafe


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbers(mode="r", name="numbers.npy"):
    np.save(name, np.arange(120_000).reshape(400, 300))
    return np.load(name, mmap_mode=mode)


def database(name="labels.db", address="file:{}?mode=ro", **options):
    writer = sqlite3.connect(name)
    writer.executescript("create table if not exists labels (name word); insert into labels values ('fox'), ('owl')")
    writer.close()
    return sqlite3.connect(address.format(name), uri=True, **options)


def test_views_of_a_map_keep_their_values_and_strides_and_are_not_copied():
    whole = numbers()
    views = [
        whole,
        whole[100:, 7:],
        whole[::-3, ::-1],
        whole.T,
        whole[399, 299:],
        np.asarray(whole[50:]),
        whole.view("u1"),
    ]
    assert check(views).copied_bytes < 10_000
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    seen = in_rank(lambda views: [(type(v), v.strides, v.flags.writeable, np.array(v)) for v in views], views)
    for view, (cls, strides, is_writable, values) in zip(views, seen, strict=True):
        assert (cls, strides, is_writable) == (type(view), view.strides, True) and np.array_equal(values, view)


def test_each_view_is_private_however_many_there_are():
    whole = numbers("r+")

    def write(rows, windows):
        for view in (*rows, *windows):
            view += 1
            getattr(view, "flush", int)()
        return [int(view.flat[0]) for view in (*rows, *windows)]

    rows, windows = list(whole), [whole[n : n + 2] for n in range(100)]
    assert check(rows).copied_bytes < 100_000
    assert with_torchs_start(write, rows, windows) == [300 * n + 1 for n in (*range(400), *range(100))]
    assert np.array_equal(np.load("numbers.npy").ravel(), np.arange(120_000))
    assert "SPAWNSAFE_INHERIT=1" in str(check(whole)) and check(whole).left_behind[0].path == "args[0]"


@pytest.mark.linux
def test_map_that_no_longer_shows_a_file_is_copied():
    private, deleted, replaced = numbers("c"), numbers(name="deleted.npy"), numbers(name="replaced.npy")
    private[0, 0] = -1
    os.remove("deleted.npy")
    np.save("new.npy", np.zeros((400, 300), int)), os.replace("new.npy", "replaced.npy")
    swapped = np.memmap("swapped", ">i4", "w+", shape=3)
    arrays = (private, deleted, replaced, private + 1, swapped)
    seen = with_torchs_start(
        lambda *arrays: [(int(a.flat[0]), int(a.flat[-1]), a.dtype.isnative) for a in arrays], *arrays
    )
    assert seen == [(-1, 119_999, True), (0, 119_999, True), (0, 119_999, True), (0, 120_000, True), (0, 0, True)]


@pytest.mark.linux
def test_file_may_be_deleted_once_the_launch_has_returned():
    def work(rank, whole):
        Path("sum").write_text(str(whole.sum()))

    ranks = spawnsafe.spawn(work, (numbers(),), join=False, warm=True)
    os.remove("numbers.npy")
    while not ranks.join():
        pass
    assert int(Path("sum").read_text()) == sum(range(120_000))


@pytest.mark.linux
def test_rank_sends_its_map_on_without_a_copy_until_it_writes():
    def work(whole):
        before = spawnsafe.check(print, (whole,), load=False).copied_bytes
        whole[0, 0] = 5
        return before, spawnsafe.check(print, (whole,), load=False).copied_bytes, whole

    before, after, returned = in_rank(work, numbers())
    assert before < 10_000 and after > 960_000 and returned[0, 0] == 5 and returned.filename is None


def test_checkpoint_holds_values_and_never_a_path():
    spawnsafe.save({"map": numbers(), "hook": lambda: 0}, file := io.BytesIO())
    assert b"numbers.npy" not in file.getvalue()
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)["map"][1, 0] == 300
    with pytest.raises(spawnsafe.PreflightError):
        spawnsafe.save(database(), io.BytesIO())


def test_mmap_and_views_of_it():
    Path("blob").write_bytes(bytes(mmap.ALLOCATIONGRANULARITY) + b"first\nsecond\n")
    with open("blob", "r+b") as file:
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        tail = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=mmap.ALLOCATIONGRANULARITY)
        assert kinds(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)) == ["pointer"]
    tail.readline()
    parts = (tail, memoryview(whole)[-7:-1], np.frombuffer(whole, "u1")[-7:-1], memoryview(numbers()[1]))
    seen = in_rank(lambda tail, view, array, row: (tail.read(), bytes(view), array.tobytes(), row[2]), *parts)
    assert seen == (b"second\n", b"second", b"second", 302)


def test_compressed_readers_go_on_where_they_were():
    readers = []
    for module in (gzip, bz2, lzma):
        with module.open(module.__name__, "wb") as written:
            written.write("".join(f"é{n}\r\n" for n in range(5000)).encode())
            assert kinds(written) == ["written-handle"]
        binary, text, iterated = (
            module.open(module.__name__, m, encoding=e) for m, e in [("rb", None), *[("rt", "utf-8")] * 2]
        )
        binary.readline(), text.readline(), next(iterated)
        readers += [binary, text, iterated]
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    expected = ["é1\r\n".encode(), "é1\n", "é1\n"] * 3
    assert in_rank(lambda readers: [next(reader) for reader in readers], readers) == expected
    assert [next(reader) for reader in readers] == expected


def test_compressed_reader_that_began_in_the_middle_of_its_file_is_a_culprit():
    first = gzip.compress(b"first")
    Path("both.gz").write_bytes(first + gzip.compress(b"second"))
    with open("both.gz", "rb") as file:
        file.seek(len(first))
        reader = gzip.GzipFile(fileobj=file)
        assert kinds(reader) == ["hidden-state"] and reader.read() == b"second"


@pytest.mark.linux
def test_sending_a_reader_keeps_the_lock_on_its_file():
    import fcntl

    Path("lines").write_text("a\nb\n"), Path("lines.gz").write_bytes(gzip.compress(b"a\nb\n"))
    with open("lines") as plain, gzip.open("lines.gz", "rt") as packed:
        for reader in (plain, packed):
            fcntl.lockf(reader, fcntl.LOCK_SH), next(reader)
        assert kinds(plain, packed) == []
        locks = Path("/proc/locks").read_text()
        assert [f":{os.fstat(reader.fileno()).st_ino} " in locks for reader in (plain, packed)] == [True, True]


def test_archives_and_layered_or_closed_readers():
    Path("lines.gz").write_bytes(gzip.compress(b"first\nsecond\n"))
    with zipfile.ZipFile("all.zip", "w") as zipped, tarfile.open("all.tgz", "w:gz") as tarred:
        zipped.writestr("word", "fox"), tarred.add("lines.gz")
        assert kinds(zipped, tarred) == ["written-handle"] * 2
    with gzip.open("lines.gz", "rt") as closed:
        buffered = io.BufferedReader(gzip.open("lines.gz"))
        buffered.readline()
    parts = (zipfile.ZipFile("all.zip"), tarfile.open("all.tgz"), buffered, closed)
    assert not check(*parts).warnings
    seen = in_rank(lambda z, t, b, c: (z.read("word"), t.extractfile("lines.gz").read(2), b.read(), c.closed), *parts)
    assert seen == (b"fox", b"\x1f\x8b", b"second\n", True)


def test_subclasses_keep_their_class_and_attributes():
    class Lines(gzip.GzipFile):
        def __init__(self, split):
            super().__init__(f"{split}.gz")
            self.split = split

    class Tokens(np.memmap):
        pass

    class Blob(mmap.mmap):
        pass

    Path("train.gz").write_bytes(gzip.compress(b"line"))
    with open("train.gz", "rb") as file:
        parts = (Lines("train"), numbers().view(Tokens), Blob(file.fileno(), 0, access=mmap.ACCESS_READ))
    assert spawnsafe.check(print, parts, load=False, inherit=False).copied_bytes < 10_000

    def use(lines, tokens, blob):
        return [type(part).__name__ for part in (lines, tokens, blob)], lines.split, lines.read(), tokens[1, 0], blob[0]

    assert in_rank(use, *parts) == (["Lines", "Tokens", "Blob"], "train", b"line", 300, 0x1F)


def test_npz_archive():
    np.savez_compressed("arrays.npz", plain=[4, 5], objects=np.array([{}]))
    archive = np.load("arrays.npz", allow_pickle=True)
    assert not check(archive).warnings
    assert in_rank(lambda archive: (archive.f.plain[1], archive["objects"][0]), archive) == (5, {})


def test_read_only_database_keeps_its_settings(monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "WORD", lambda raw: raw.upper())
    typed = database(detect_types=sqlite3.PARSE_DECLTYPES)
    database("odd %#.db", ":memory:").close()
    guarded = sqlite3.connect("odd %#.db")
    guarded.executescript("pragma query_only = 1; pragma foreign_keys = 1")
    typed.row_factory, guarded.text_factory = lambda cursor, row: list(row), bytes
    database("more.db").close()
    typed.execute("attach 'file:more.db?mode=ro' as more")
    cursor = typed.cursor()
    cursor.execute("select count(*) from labels").fetchall()

    def read(typed, cursor, guarded):
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            typed.execute("delete from labels")
        assert guarded.execute("pragma foreign_keys").fetchone() == (1,)
        rows = [source.execute("select name from labels").fetchone() for source in (typed, cursor, guarded)]
        return rows, cursor.connection is typed, typed.execute("select count(*) from more.labels").fetchone()

    assert in_rank(read, typed, cursor, guarded) == ([[b"FOX"], [b"FOX"], (b"fox",)], True, [2])
    assert "INT" not in sqlite3.converters


def test_database_with_more_than_its_file_stays_a_culprit():
    with_function, with_collation, with_table, traced = (database() for _ in range(4))
    with_function.create_function("lower", 1, len)
    with_collation.create_collation("backwards", lambda a, b: 0)
    with_table.execute("create temp table scratch (x)")
    traced.set_trace_callback(operator.methodcaller("strip"))
    case_sensitive = database()
    case_sensitive.execute("pragma case_sensitive_like = 1")
    half_read = database().execute("select * from labels")
    assert kinds(with_function, with_collation, with_table, case_sensitive, half_read) == ["hidden-state"] * 5
    assert kinds(database(address="{}", name="writable.db"), sqlite3.connect(":memory:")) == ["connection"] * 2
    assert kinds(traced) == ["hidden-state"] or sys.version_info < (3, 11)


@pytest.mark.linux
@pytest.mark.parametrize("change", [os.remove, lambda name: (Path("new").touch(), os.replace("new", name))])
def test_handle_whose_file_is_gone_is_refused_with_its_path(tmp_path, change):
    np.savez("arrays.npz", a=[1])
    Path("lines.gz").write_bytes(gzip.compress(b"line"))
    Path("blob").write_bytes(b"blob")
    with open("blob", "rb") as file:
        blob = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    handles = {"arrays.npz": np.load("arrays.npz"), "lines.gz": gzip.open("lines.gz"), "blob": blob}
    handles["labels.db"] = database()
    for name, handle in handles.items():
        change(name)
        (culprit,) = check(handle).culprits
        assert culprit.kind == "file-gone" and str(tmp_path / name) in culprit.reason


@pytest.mark.linux
def test_file_replaced_while_the_rank_starts_is_refused_with_its_path(tmp_path):
    class Replaces:
        def __reduce__(self):
            return exec, ("import os; open('new', 'w').close(); os.replace('new', 'labels.db')", {})

    with pytest.raises(spawnsafe.PreflightError) as caught:
        spawnsafe.spawn(print, (Replaces(), database()), fork="never", warm=True)
    assert f"{tmp_path / 'labels.db'} has been deleted or replaced" in str(caught.value)


def test_users_own_pickling_stands():
    class Link(sqlite3.Connection):
        def __reduce__(self):
            return str, ("mine",)

    class Labelled(sqlite3.Connection):
        pass

    labelled = database(factory=Labelled)
    labelled.label = "kept"
    seen = in_rank(
        lambda link, labelled: (link, type(labelled).__name__, labelled.label), database(factory=Link), labelled
    )
    assert seen == ("mine", "Labelled", "kept")
