"""A library's native writer at the top of a guarded script must not overwrite what the parent has written since."""

import textwrap

import pytest

SCRIPT = """
    import decimal, pathlib, sys, h5py, cv2, faiss, numpy, pandas, rasterio, safetensors.numpy, soundfile, spawnsafe
    import pyarrow.csv, tokenizers, torch
    from loguru import logger
    from torch.utils.data import DataLoader

    def write(value):
        with h5py.File("features.h5", "w") as file:
            file["x"] = [value]
        with h5py.File(pathlib.Path("history.h5"), "a") as file:
            file[str(len(file))] = value
        pandas.DataFrame({"x": [value]}).to_parquet(path="table.parquet")
        pandas.DataFrame({"x": [value]}).to_feather("other.feather")
        pandas.DataFrame({"x": [value]}).to_hdf("other.h5", key="x")
        safetensors.numpy.save_file({"x": (image := numpy.full((1, 1), value, "u1"))}, "other.safetensors")
        cv2.imwrite("other.png", image)
        faiss.write_index(faiss.IndexFlatL2(value), "other.faiss")
        faiss.write_index_binary(faiss.IndexBinaryFlat(8 * value), "other.bits")
        pyarrow.csv.write_csv(pyarrow.table({"x": [value]}), "other.csv")
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": value}, "a")).save("other.json")
        torch.export.save(torch.export.export(torch.nn.Identity(), (torch.ones(value),)), "other.pt2")
        cv2.VideoWriter("other.avi", cv2.VideoWriter_fourcc(*"MJPG"), value, (8, 8)).release()
        soundfile.write("other.wav", [0.0] * value, 8000)
        with rasterio.open("other.tif", "w", "GTiff", 1, 1, 1, dtype="uint8") as file:
            file.write(image, 1)

    def others():
        return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in pathlib.Path().glob("other.*")}

    def read(_):
        logger.info("read")
        with h5py.File("features.h5") as features, h5py.File("history.h5") as history:
            return int(features["x"][0]), len(history), int(pandas.read_parquet("table.parquet").x[0])

    write(1)
    logger.add("train.log", format="{message}")
    decimal.getcontext().prec = 7  # not part of the state, so it tells that the children import the script
    if sys.argv[1] == "kept":
        KEPT = h5py.File("results.h5", "w")
        KEPT["best"] = 1

    def in_child(_):
        return read(_), decimal.getcontext().prec

    if __name__ == "__main__":
        write(2)
        before = others()
        logger.info("start")
        if sys.argv[1] == "kept":
            KEPT["last"] = 2
            KEPT.close()
        context = spawnsafe.get_context()
        loader = DataLoader(range(1), num_workers=1, collate_fn=in_child, multiprocessing_context=context)
        seen = [*loader, *spawnsafe.run(lambda rank: in_child(rank))]
        assert [files for files, _ in seen] == [read(0)] * 2 == [(2, 2, 2)] * 2
        assert others() == before and len(before) == 12
        assert open("train.log").read().split() == ["start", "read", "read", "read"]
        if sys.argv[1] == "kept":
            assert list(h5py.File("results.h5")) == ["best", "last"]
        else:
            assert [digits for _, digits in seen] == [7, 7]
"""


@pytest.mark.parametrize("handle", ["closed", "kept"])
def test_the_parents_files_stay_as_they_are(programs, handle):
    programs.script(SCRIPT, handle)


def test_a_store_that_the_top_clears_keeps_the_parents_data(programs):
    programs.script("""
        import spawnsafe, zarr
        from torch.utils.data import DataLoader

        FEATURES = zarr.open("features.zarr", mode="w", shape=(2,), dtype="i4")
        FEATURES[0] = 1

        def read(_):
            return FEATURES[:].tolist()

        if __name__ == "__main__":
            FEATURES[:] = [2, 3]
            context = spawnsafe.get_context()
            loader = DataLoader(range(1), num_workers=1, collate_fn=read, multiprocessing_context=context)
            assert [*loader, *spawnsafe.run(lambda rank: read(rank)), read(0)] == [[2, 3]] * 3
    """)


STORES = """
    import lmdb, netCDF4, numpy, zarr
    from netCDF4 import Dataset

    CACHE, NAMED = lmdb.open("cache"), lmdb.open("named", max_dbs=2)
    with NAMED.begin(write=True) as opening:
        IMAGES = NAMED.open_db(b"images", txn=opening)
    FEATURES = zarr.open("features.zarr", mode="a", shape=(3,), chunks=(1,), dtype="i4")

    class Reader(Dataset):
        pass

    def write(value):
        with CACHE.begin(write=True) as transaction:
            transaction.drop(CACHE.open_db(), delete=False)
            transaction.put(b"first", b"%d" % value)
        transaction = CACHE.begin(write=True)
        transaction.put(b"second", b"%d" % value)
        transaction.commit()
        FEATURES[:] = [value, value - 1, value]  # zarr deletes a chunk of zeros
        with Dataset("grid.nc", "w") as grid:
            assert isinstance(grid, Dataset) and issubclass(Reader, netCDF4.Dataset)
            grid.value = value
        with netCDF4.Dataset("grid.nc", mode="a") as grid:
            grid.more = value

    def read():
        with NAMED.begin(db=IMAGES) as transaction:
            assert transaction.get(b"absent") is None
        with CACHE.begin() as transaction, Dataset("grid.nc") as grid:
            return dict(transaction.cursor()), FEATURES[:].tolist(), int(grid.value), int(grid.more)

    write(1)
"""


@pytest.mark.parametrize("place", ["script", "module"])
def test_stores_that_the_top_writes_in_place_keep_the_parents_data(programs, place):
    (programs.folder / "stores.py").write_text(textwrap.dedent(STORES))
    top = STORES if place == "script" else "\n    from stores import CACHE, read, write\n"
    programs.script(
        top
        + """
    import spawnsafe
    from torch.utils.data import DataLoader

    def fill(_):
        seen = read()
        with CACHE.begin(write=True) as transaction:
            transaction.put(b"worker", b"3")
        return seen

    if __name__ == "__main__":
        write(2)
        before, context = read(), spawnsafe.get_context()
        assert [*DataLoader(range(1), num_workers=1, collate_fn=fill, multiprocessing_context=context)] == [before]
        assert read() == ({b"first": b"2", b"second": b"2", b"worker": b"3"}, [2, 1, 2], 2, 2)
    """
    )


def test_a_librarys_thread_is_held_back_in_a_later_import_too(programs):
    for name in ("first", "second"):
        source = f"import zarr\nA = zarr.open('{name}.zarr', mode='a', shape=2, dtype='i4')\nA[:] = 1"
        programs.write(f"{name}.py", source)
    programs.script("""
        import first, second, spawnsafe

        first.A[:] = second.A[:] = 7
        assert spawnsafe.run(lambda rank: [*first.A[:], *second.A[:]]) == [[7] * 4]
    """)
