"""Each integration against its real library: the object does in a rank what it does here."""

import io
import operator
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import pytest
import torch
from harness import check, in_rank, kinds

import spawnsafe


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_in_rank(use, *objects):
    """The rank goes first, so that sending is also seen to leave the originals where they were."""
    np.testing.assert_equal(in_rank(use, *objects), use(*objects))


def leave_folder():
    os.mkdir("elsewhere")
    os.chdir("elsewhere")


def test_h5py():
    import h5py

    class Split(h5py.File):
        def __init__(self, split):
            super().__init__(f"{split}.h5", "r")
            self.split = split

    with h5py.File("train.h5", "w") as written:
        written["group/numbers"], written["words"], written.attrs["unit"] = [1, 2, 3], [b"fox"], "m"
        assert kinds(written, written["group"], written["words"]) == ["written-handle"] * 3
    file = h5py.File("train.h5", rdcc_nbytes=1 << 22)
    orphan, in_memory, split = h5py.File("train.h5")["words"], h5py.File("train.h5", driver="core"), Split("train")

    def use(file, group, numbers, attributes, words, split, closed):
        cache = file.id.get_access_plist().get_cache()
        shared = group.file.id.id == numbers.file.id.id == file.id.id
        return (
            list(group),
            numbers[1:],
            attributes["unit"],
            words[0],
            split.split,
            list(split),
            bool(closed),
            cache,
            shared,
        )

    assert_same_in_rank(lambda file: file["words"][0], in_memory)
    leave_folder()
    assert_same_in_rank(use, file, file["group"], file["group/numbers"], file.attrs, orphan.asstr(), split, written)


def test_h5py_datasets_whose_file_object_was_dropped_share_a_handle():
    import h5py

    class Images(h5py.Dataset):
        pass

    with h5py.File("train.h5", "w") as written:
        written["images"], written["labels"] = [1], [2]
    file = h5py.File("train.h5")
    images, labels = Images(file["images"].id), file["labels"]
    del file

    def use(images, labels):
        files = images.file, labels.file
        return type(images).__name__, images[0], labels[0], files[0].id.id == files[1].id.id

    assert in_rank(use, images, labels) == ("Images", 1, 2, True)


@pytest.mark.linux
def test_h5py_file_that_is_gone(tmp_path):
    import h5py

    h5py.File("gone.h5", "w").close()
    gone = h5py.File("gone.h5")
    os.remove("gone.h5")
    (culprit,) = check(gone["/"]).culprits
    assert culprit.kind == "file-gone" and str(tmp_path / "gone.h5") in culprit.reason


@pytest.mark.filterwarnings("error:(?s).*start cold")
def test_pytables():
    import pandas
    import tables

    with tables.open_file("tiles.h5", "w") as written:
        written.create_table("/", "rows", np.array([(4,), (5,)], [("label", "i4")]))
        assert kinds(written, written.create_array("/", "images", [1, 2])) == ["written-handle"] * 2
    pandas.DataFrame({"label": [3]}).to_hdf("frames.h5", key="train")

    def use(file, images, rows, store):
        return images[:], rows[1]["label"], file.root.images is images, store["train"].label[0]

    with tables.open_file("tiles.h5") as file, pandas.HDFStore("frames.h5", "r") as store:
        leave_folder()
        assert_same_in_rank(use, file, file.root.images, file.root.rows, store)


def test_openslide():
    import openslide
    import tifffile
    from openslide.deepzoom import DeepZoomGenerator

    def use(slide, tiles):
        return np.array(slide.read_region((30, 30), 0, (4, 4))), np.array(tiles.get_tile(6, (0, 0)))

    tifffile.imwrite("slide.tif", np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), tile=(32, 32))
    slide = openslide.OpenSlide("slide.tif")
    assert_same_in_rank(use, slide, DeepZoomGenerator(slide, 16))


def write_lmdb(path, **options):
    import lmdb

    with lmdb.open(path, max_dbs=3, **options) as environment:
        for name in (None, b"first", b"second"):
            database = environment.open_db(name, dupsort=name == b"second")
            with environment.begin(database, write=True) as transaction:
                transaction.put(b"key", name or b"main")
                assert kinds(environment, database, transaction) == ["written-handle"] * 3


def test_lmdb():
    import lmdb

    write_lmdb("store"), write_lmdb("single.mdb", subdir=False)
    environment = lmdb.open("store", readonly=True, max_dbs=1)
    second = environment.open_db(b"second")
    alone = lmdb.open("single.mdb", readonly=True, subdir=False, lock=False).begin()

    def use(environment, second, transaction, alone):
        values = environment.begin().get(b"key", db=second), transaction.get(b"key"), alone.get(b"key")
        return [(type(value), bytes(value)) for value in values], environment.flags()

    leave_folder()
    assert_same_in_rank(use, environment, second, environment.begin(second, buffers=True), alone)
    with lmdb.open("closed") as closed, closed.begin() as ended:
        pass

    def use_closed(closed, ended):
        for method in (closed.stat, ended.id):
            with pytest.raises(lmdb.Error, match="closed"):
                method()

    in_rank(use_closed, closed, ended)


@pytest.mark.linux
def test_lmdb_rules_out_fork():
    import lmdb

    write_lmdb("store")
    environment = lmdb.open("store", readonly=True)
    blockers = check(environment, (n for n in ())).fork_blockers
    assert "inherited-handle" in [blocker.kind for blocker in blockers]


def test_lmdb_that_the_scripts_import_has_opened(programs):
    write_lmdb("store")
    programs.script(
        """
        import lmdb, spawnsafe

        class Words:
            def __init__(self):
                self.transaction = lmdb.open("store", readonly=True).begin()

        WORDS = Words()

        def work(rank, words):
            return words.transaction.get(b"key")

        if __name__ == "__main__":
            assert spawnsafe.run(work, (WORDS,), fork="never") == [b"main"]
        """
    )


def test_one_dataset_reaches_the_workers_of_a_rank(programs):
    write_lmdb("store")
    programs.script(
        """
        import gzip, mmap, os, sqlite3
        import h5py, lmdb, numpy as np, spawnsafe
        from torch.utils.data import DataLoader, Dataset

        class Everything(Dataset):
            def __init__(self):
                self.numbers, self.file = h5py.File("numbers.h5")["x"], h5py.File("numbers.h5")
                store = lmdb.open("store", readonly=True, max_dbs=2)
                self.words = store.begin(store.open_db(b"first"))
                self.labels = sqlite3.connect("file:labels.db?mode=ro", uri=True)
                self.tokens, self.lines = np.load("tokens.npy", mmap_mode="r")[::-1], gzip.open("lines.gz", "rt")
                next(self.lines)
                with open("labels.db", "rb") as file:
                    blob = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.head, self.owner = lambda: blob[:3], spawnsafe.per_process(lambda: [os.getpid()])

            def __len__(self):
                return 1

            def __getitem__(self, index):
                numbers = [self.numbers[0], self.file["x"][1], GUARDED["x"][2], self.tokens[0]]
                words = [self.words.get(b"key"), *self.labels.execute("select * from labels").fetchone(), self.head()]
                return [*map(int, numbers), *words, next(self.lines), self.owner[0] == os.getpid()]

        def work(rank, dataset):
            return *DataLoader(dataset, batch_size=None, num_workers=1), dataset[0]

        if __name__ == "__main__":
            with h5py.File("numbers.h5", "w") as written, gzip.open("lines.gz", "wb") as lines:
                written["x"] = [1, 2, 3]
                lines.write(b"head\\nrow")
            sqlite3.connect("labels.db").executescript("create table labels as select 'fox'").connection.close()
            np.save("tokens.npy", np.arange(100_000))
            dataset, GUARDED = Everything(), h5py.File("numbers.h5")
            os.mkdir("elsewhere"), os.chdir("elsewhere")
            (seen,) = spawnsafe.run(work, (dataset,), fork="never")
            assert seen == ([1, 2, 3, 99_999, b"first", "fox", b"SQL", "row", True],) * 2, seen
        """
    )


def test_arrow():
    import pyarrow as pa

    table = pa.table({"n": np.arange(100_000), "word": ["fox", "owl"] * 50_000})
    with pa.ipc.new_file("plain.arrow", table.schema) as writer:
        writer.write(table)
    mapped = pa.memory_map("plain.arrow")
    mapped.seek(2)
    reader = pa.ipc.open_file(pa.memory_map("plain.arrow"))
    rows = reader.read_all()
    assert check(rows).copied_bytes < 10_000 and kinds(pa.OSFile("out", "w")) == ["written-handle"]

    def use(mapped, reader, rows):
        tables = [reader.read_all(), rows]
        return mapped.read(4), [(str(table.schema), table[-2:].to_pylist(), len(table)) for table in tables]

    leave_folder()
    assert_same_in_rank(use, mapped, reader, rows[7:])


def test_rasterio():
    import rasterio

    shape = {"width": 4, "height": 4, "count": 1, "dtype": "uint8", "transform": rasterio.Affine(2, 0, 0, 0, -2, 0)}
    with rasterio.open("scene.tif", "w", driver="GTiff", **shape) as written:
        written.write(np.arange(16, dtype="uint8").reshape(4, 4), 1)
        written.build_overviews([2])
        assert kinds(written) == ["written-handle"]
    scenes = [rasterio.open("scene.tif"), rasterio.open(Path("scene.tif").resolve(), overview_level=0)]
    scenes.append(rasterio.open("GTIFF_DIR:1:scene.tif"))
    leave_folder()
    assert_same_in_rank(lambda scenes: [(scene.read(1), tuple(scene.transform)) for scene in scenes], scenes)


def test_relative_name_that_fits_two_files_is_not_guessed(tmp_path, monkeypatch):
    import soundfile

    monkeypatch.setattr("multiprocessing.process.ORIGINAL_DIR", str(tmp_path))
    soundfile.write("tone.wav", [0.0], 8000)
    first = soundfile.SoundFile("tone.wav")
    leave_folder()
    soundfile.write("tone.wav", [0.5], 8000)
    assert kinds(first, soundfile.SoundFile("tone.wav")) == ["unknown-file"] * 2


def test_onnxruntime(tmp_path, monkeypatch):
    import onnx.parser
    import onnxruntime

    def model(output):
        graph = f"square (float[1] x) => (float[1] {output}) {{ {output} = Mul(x, x) }}"
        return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}').SerializeToString()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    Path("square.onnx").write_bytes(model("y"))
    sessions = [onnxruntime.InferenceSession(source, options) for source in ("square.onnx", model("y"))]

    def use(sessions):
        options = sessions[0].get_session_options()
        settings = options.intra_op_num_threads, options.get_session_config_entry("session.intra_op.allow_spinning")
        return [session.run(None, {"x": np.float32([3])}) for session in sessions], settings

    monkeypatch.setattr("multiprocessing.process.ORIGINAL_DIR", str(tmp_path))
    leave_folder()
    assert_same_in_rank(use, sessions)
    os.chdir(tmp_path)
    with pytest.raises(spawnsafe.PreflightError) as caught:
        spawnsafe.save({"session": sessions[0]}, io.BytesIO())
    assert [culprit.path for culprit in caught.value.report.culprits] == ["obj['session']"]
    Path("square.onnx").write_bytes(model("other"))
    assert kinds(sessions) == ["hidden-state"]
    os.remove("square.onnx")
    assert kinds(sessions) == ["file-gone"]


def test_opencv_algorithms():
    import cv2

    picture = np.random.default_rng(0).integers(0, 256, (24, 24), np.uint8).repeat(5, 0).repeat(5, 1)
    detectors = [
        cv2.ORB_create(20, 1.3, 2, 9, patchSize=15),
        cv2.FastFeatureDetector_create(40, False),
        cv2.GFTTDetector_create(10, 0.1),
        cv2.MSER_create(3, 20),
    ]
    pairs = [cv2.StereoBM_create(16, 7), cv2.StereoSGBM_create(1, 16, 5, P1=8, P2=32)]
    flows = [
        cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM),
        cv2.FarnebackOpticalFlow_create(2, winSize=7),
    ]

    def use(equalizer, detectors, pairs, flows):
        moved = np.roll(picture, -3, 1)
        return (
            equalizer.apply(picture),
            [[point.pt for point in detector.detect(picture)] for detector in detectors],
            [pair.compute(picture, moved) for pair in pairs],
            [flow.calc(picture, moved, None) for flow in flows],
        )

    assert_same_in_rank(use, cv2.createCLAHE(3.0, (2, 3)), detectors, pairs, flows)
    records = cv2.KeyPoint(1, 2, 3, 4, 5, 6, 7), cv2.DMatch(1, 2, 3, 0.5)
    of_point = operator.attrgetter("pt", "size", "angle", "response", "octave", "class_id")
    of_match = operator.attrgetter("queryIdx", "trainIdx", "imgIdx", "distance")
    assert_same_in_rank(lambda point, match: (of_point(point), of_match(match)), *records)
    assert kinds(cv2.SIFT_create(), cv2.BFMatcher(), cv2.createBackgroundSubtractorMOG2()) == ["unpicklable"] * 3


def test_opencv_video_needs_per_process():
    import cv2

    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (32, 32))
    writer.write(np.full((32, 32, 3), 10, np.uint8)), writer.release()

    def packets():
        return cv2.VideoCapture("clip.avi", cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])

    (culprit,) = check(packets()).culprits
    assert "per_process" in culprit.fix
    assert_same_in_rank(lambda video: video.read(), spawnsafe.per_process(packets))


def test_rtree():
    from rtree import index

    flat = index.Index(interleaved=False, properties=index.Property(dimension=3))
    plain, container, on_disk = index.Index(), index.RtreeContainer(), index.Index("tiles")
    for n in range(300):
        flat.insert(n, (n, n + 1, 0, 1, 2, 3))
        plain.insert(n % 7, (n, 0, n + 1, 1), {"tile": n})
        container.insert(f"tile {n}", (n, 0, n + 1, 1))
        on_disk.insert(n, (n, 0, n + 1, 1))
    plain.label = "kept"
    on_disk.flush()
    size = os.path.getsize("tiles.dat")

    def use(flat, plain, container, on_disk, empty):
        box = (4.5, 0, 6.5, 1)
        empty.insert(1, box)
        tiles = sorted((hit.id, hit.object["tile"]) for hit in plain.intersection(box, objects=True))
        others = [sorted(tree.intersection(box)) for tree in (container, on_disk, empty)]
        return sorted(flat.intersection((4.5, 6.5, 0, 1, 2, 3))), tiles, plain.label, len(plain), others

    assert_same_in_rank(use, flat, plain, container, on_disk, index.Index())
    assert os.path.getsize("tiles.dat") == size
    spawnsafe.save(plain, file := io.BytesIO())
    assert b"_integrations" not in file.getvalue()
    assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) == 300


def test_summary_writer():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def work(rank, writer):
        if rank:
            writer.add_scalar(f"loss{rank}", rank, 0)

    with SummaryWriter("runs", filename_suffix=".mine") as writer:
        writer.add_scalar("parent", 0, 0)
        spawnsafe.spawn(work, (writer,), 3, fork="never", warm=True)
    files = list(Path("runs").iterdir())
    assert len(files) == 3 and all(file.suffix == ".mine" for file in files)
    tags = [tag for file in files for tag in EventAccumulator(str(file)).Reload().Tags()["scalars"]]
    assert sorted(tags) == ["loss1", "loss2", "parent"]


def test_soundfile():
    import soundfile

    with soundfile.SoundFile("tone.flac", "w", 8000, 1) as written:
        written.write(np.linspace(0, 0.5, 100))
        assert kinds(written) == ["written-handle"]
    sound = soundfile.SoundFile("tone.flac")
    sound.read(10)
    leave_folder()
    assert_same_in_rank(lambda sound: sound.read(5), sound)


def test_netcdf():
    import netCDF4

    with netCDF4.Dataset("weather.nc", "w") as written:
        written.createDimension("time", 3)
        for name in ("rain", "day/wind"):
            variable = written.createVariable(name, "i2", ["time"])
            variable.scale_factor = 0.5
            variable[:] = [1, 2, 3]
        assert kinds(written) == ["written-handle"]
    dataset = netCDF4.Dataset("weather.nc")
    dataset["rain"].set_auto_scale(False)

    def use(dataset, group, rain, time):
        return group["wind"][:].tolist(), rain[:].tolist(), len(time), rain is dataset["rain"]

    assert_same_in_rank(use, dataset, dataset["day"], dataset["rain"], dataset.dimensions["time"])


def test_pysam():
    import pysam

    Path("genome.fa").write_text(">one\nACGTTGCA\n")
    pysam.AlignmentFile("reads.bam", "wb", header={"SQ": [{"SN": "one", "LN": 8}]}).close()
    (culprit,) = check(pysam.AlignmentFile("reads.bam", format_options=[b"filter=mapq>=30"])).culprits
    assert "per_process" in culprit.fix
    genome = pysam.FastaFile("genome.fa")
    leave_folder()
    assert_same_in_rank(lambda genome: genome.fetch("one", 2, 6), genome)


def test_fasttext():
    import fasttext

    Path("text").write_text("the quick brown fox jumps over the lazy dog\n" * 50)
    model = fasttext.train_unsupervised("text", dim=100, bucket=100, epoch=1, thread=1, verbose=0)
    assert_same_in_rank(lambda model: (model.get_word_vector("foxes"), model.words, model.epoch), model)


def test_faiss():
    import faiss

    vectors = np.random.default_rng(0).random((20, 8), np.float32)
    codes = (vectors * 255).astype(np.uint8)
    index, projection = faiss.IndexBinaryFlat(64), faiss.PCAMatrix(8, 2)
    index.add(codes), projection.train(vectors)
    assert_same_in_rank(
        lambda index, projection: (index.search(codes, 2), projection.apply(vectors)), index, projection
    )


def test_rdkit():
    from rdkit import Chem
    from rdkit.Chem import rdFingerprintGenerator as make

    generators = [
        make.GetMorganGenerator(3, fpSize=128, atomInvariantsGenerator=make.GetMorganFeatureAtomInvGen()),
        make.GetMorganGenerator(includeChirality=True, includeRedundantEnvironments=True),
        make.GetRDKitFPGenerator(maxPath=4),
        make.GetAtomPairGenerator(),
        make.GetTopologicalTorsionGenerator(),
    ]
    molecule = Chem.MolFromSmiles("C[C@H](N)c1ccccc1O")
    assert_same_in_rank(lambda each: [one.GetFingerprintAsNumPy(molecule) for one in each], generators)


def test_h5py_keeps_the_options_of_files_and_datasets():
    import h5py

    os.mkdir("sources")
    with h5py.File("sources/part.h5", "w") as part:
        part["x"] = [1, 2, 3]
    np.int64([4, 5]).tofile("sources/raw")
    with h5py.File("whole.h5", "w", fs_strategy="page") as written:
        layout = h5py.VirtualLayout((3,), "i8")
        layout[:] = h5py.VirtualSource("part.h5", "x", shape=(3,))
        written.create_virtual_dataset("virtual", layout)
        written.create_dataset("external", (2,), "i8", external=[("raw", 0, 16)])
        written.create_dataset("chunked", data=[6, 7], chunks=(1,))
    file, access = h5py.File("whole.h5", page_buf_size=1 << 16), h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_virtual_prefix(b"sources"), access.set_efile_prefix(b"sources"), access.set_chunk_cache(17, 999, 0.5)
    datasets = [h5py.Dataset(h5py.h5d.open(file.id, name, access)) for name in (b"virtual", b"external", b"chunked")]

    def use(file, datasets):
        caches = file.id.get_access_plist().get_page_buffer_size(), datasets[2].id.get_access_plist().get_chunk_cache()
        return [dataset[:].tolist() for dataset in datasets], caches

    assert in_rank(use, file, datasets) == ([[1, 2, 3], [4, 5], [6, 7]], ((1 << 16, 0, 0), (17, 999, 0.5)))


def test_file_that_was_read_into_memory_and_then_changed_is_a_culprit():
    import h5py
    import tables

    def write(name, value):
        with h5py.File("draft.h5", "w") as written:
            written["x"] = [value]
        os.replace("draft.h5", name)

    write("one.h5", 1), write("other.h5", 1)
    with h5py.File("one.h5", driver="core") as one, tables.open_file("other.h5", driver="H5FD_CORE") as other:
        assert kinds(one, other) == []
        write("one.h5", 2), write("other.h5", 2)
        assert kinds(one, other) == ["file-gone"] * 2


def test_hdf_store_keeps_its_options():
    import pandas

    for key, label in (("train", 1), ("second/train", 2)):
        pandas.DataFrame({"label": [label]}).to_hdf("frames.h5", key=key)
    with pandas.HDFStore("frames.h5", "r", root_uep="/second") as store:
        assert in_rank(lambda store: int(store["train"].label[0]), store) == 2


def test_arrow_readers_whose_file_or_options_are_unknown_are_culprits():
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"a": [1], "b": [2]})
    pq.write_table(table, "table.parquet")
    with pa.ipc.new_file("table.arrow", table.schema) as writer:
        writer.write(table)
    narrow = pa.ipc.open_file(pa.memory_map("table.arrow"), options=pa.ipc.IpcReadOptions(included_fields=[1]))
    checked = pq.ParquetFile("table.parquet", page_checksum_verification=True)
    culprits = check(narrow, pa.ipc.open_file(pa.OSFile("table.arrow")), checked).culprits
    assert [(each.path, "per_process" in each.fix) for each in culprits] == [(f"args[{n}]", True) for n in range(3)]
    assert (
        in_rank(lambda file: file.read().num_rows, spawnsafe.per_process(lambda: pq.ParquetFile("table.parquet"))) == 1
    )


def test_arrow_buffer_in_shared_memory_stays_shared():
    import multiprocessing

    import pyarrow as pa

    def work(rank, shared, array):
        shared[0] = 7
        return array[0].as_py()

    shared = multiprocessing.RawArray("q", 1)
    array = pa.Array.from_buffers(pa.int64(), 1, [None, pa.py_buffer(shared)])
    assert spawnsafe.run(work, (shared, array), inherit=True, warm=True) == [7]


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_rasterio_reader_that_would_open_differently_is_a_culprit():
    import rasterio

    shape = {"width": 2, "height": 2, "count": 1, "dtype": "uint8", "transform": rasterio.Affine(2, 0, 0, 0, -2, 0)}
    for name, driver in (("scene.tif", "GTiff"), ("picture.png", "PNG"), ("draft.png", "PNG")):
        with rasterio.open(name, "w", driver=driver, **shape) as written:
            written.write(np.ones((2, 2), "uint8"), 1)
    Path("scene.tfw").write_text("5\n0\n0\n-5\n100\n100\n")
    with rasterio.Env(GDAL_GEOREF_SOURCES="WORLDFILE"):
        scene = rasterio.open("scene.tif")
        assert in_rank(lambda scene: scene.transform.a, scene) == 5
    picture = rasterio.open("picture.png")
    os.replace("draft.png", "picture.png")
    assert kinds(scene, picture) == ["hidden-state", "file-gone"]


def test_relative_name_from_a_third_folder_is_not_guessed(tmp_path):
    import soundfile

    sounds = []
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir(), os.chdir(tmp_path / folder)
        soundfile.write("tone.wav", [0.0], 8000)
        sounds.append(soundfile.SoundFile("tone.wav"))
    assert kinds(sounds[0]) == ["unknown-file"]


def scaling_model(factor):
    import onnx.parser

    graph = f"scale (float[N] x) => (float[N] y) <float[1] w = {{{factor}.0}}> {{ y = Mul(x, w) }}"
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}').SerializeToString()


def test_onnx_session_that_would_compute_something_else_is_a_culprit():
    import onnxruntime

    Path("scale.onnx").write_bytes(scaling_model(1))
    options, weight = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([50]))
    options.add_initializer("w", weight)
    overridden, plain = (
        onnxruntime.InferenceSession(scaling_model(1), options),
        onnxruntime.InferenceSession("scale.onnx"),
    )
    assert kinds(plain) == []
    Path("scale.onnx").write_bytes(scaling_model(2))
    assert kinds(overridden, plain, options) == ["hidden-state", "hidden-state", "unpicklable"]


def test_fasta_file_with_another_index_is_a_culprit():
    import pysam

    Path("genome.fa").write_text(">one\nACGT\n>two\nTTTT\n")
    pysam.faidx("genome.fa")
    Path("short.fai").write_text(Path("genome.fa.fai").read_text().splitlines(keepends=True)[0])
    assert kinds(pysam.FastaFile("genome.fa", filepath_index="short.fai")) == ["hidden-state"]


def test_faiss_keeps_the_settings_that_its_format_leaves_out():
    import faiss

    index, rotation = faiss.index_binary_factory(64, "IDMap,BIVF2_HNSW4"), faiss.OPQMatrix(8, 2)
    inner = faiss.downcast_IndexBinary(index.index)
    inner.max_codes, inner.use_heap, inner.cp.niter = 17, False, 3
    faiss.downcast_IndexBinary(inner.quantizer).hnsw.check_relative_distance = False

    def use(index):
        inner = faiss.downcast_IndexBinary(index.index)
        graph = faiss.downcast_IndexBinary(inner.quantizer).hnsw
        return inner.max_codes, inner.use_heap, inner.cp.niter, graph.check_relative_distance

    assert in_rank(use, index) == (17, False, 3, False)
    assert kinds(rotation) == ["hidden-state"]  # it would load as a plain LinearTransform, which can't be trained


def test_rtree_from_files_in_another_folder():
    from rtree import index

    written = index.Index("tiles")
    written.insert(4, (0, 0, 1, 1)), written.close()
    tiles = index.Index("tiles")
    leave_folder()
    assert in_rank(lambda tiles: list(tiles.intersection((0, 0, 1, 1))), tiles) == [4]


def test_lmdb_that_is_written_to_while_the_rank_starts_is_refused():
    import lmdb

    class Writes:
        def __reduce__(self):
            return exec, ("import lmdb\nwith lmdb.open('store') as e, e.begin(write=True) as t: t.put(b'a', b'b')", {})

    write_lmdb("store")
    transaction = lmdb.open("store", readonly=True).begin()
    with pytest.raises(spawnsafe.PreflightError, match="written to since"):
        spawnsafe.spawn(print, (Writes(), transaction), fork="never", warm=True)


def test_worker_keeps_the_onnx_session_of_its_import_if_a_copy_would_differ(programs):
    Path("scale.onnx").write_bytes(scaling_model(1))
    programs.script(
        """
        import numpy as np, onnxruntime, spawnsafe

        OPTIONS, WEIGHT = onnxruntime.SessionOptions(), np.float32([50])
        VALUE = onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHT)
        OPTIONS.add_initializer("w", VALUE)
        SESSION = onnxruntime.InferenceSession("scale.onnx", OPTIONS)

        def predict():
            return SESSION.run(None, {"x": np.float32([1])})[0].item()

        if __name__ == "__main__":
            with spawnsafe.get_context().Pool(1) as pool:
                assert pool.apply(predict) == predict() == 50
        """
    )


def test_a_frame_keeps_added_attributes_and_its_blanks():
    import pandas

    frame = pandas.DataFrame({"label": ["a", np.nan]}, dtype=object)
    frame.name, column = "train", frame.label
    column.source = column.str.upper()[0]
    assert_same_in_rank(lambda f, c: (f.name, c.source, c.name, [each is np.nan for each in f.label]), frame, column)
