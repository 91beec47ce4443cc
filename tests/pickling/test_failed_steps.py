"""An optional step that fails to load takes only what depends on it, and leaves the rest to the C unpickler."""

import inspect
import io
import mmap

from spawnsafe._pickling import load
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer, Writer
from spawnsafe._project.receiver_imports import ReceiverImports

loaded = {}


def keep(name, value):
    loaded[name] = value, inspect.currentframe().f_back.f_globals["__name__"]


def test_what_follows_a_failed_step():
    packer, shared, broken = Packer(None, Destination.CHILD, ReceiverImports(None)), ["shared"], Call(int, "x")
    writer = Writer(packer.new_payload(io.BytesIO()), trace=False)

    def rows():
        return [{"row": row} for row in range(10_000)]

    assert writer.try_write(rows(), "first")
    large = rows()
    steps = {"fails": (broken, shared), "large": (large, shared), "depends": (rows(), broken), "small": large[-1]}
    for name, value in steps.items():
        assert writer.try_write(Call(keep, name, value), name)
    writer.write_root(Call(keep, "root", (rows(), shared)))
    data = writer.payload.stream.getvalue()
    with mmap.mmap(-1, len(data)) as stream:
        stream.write(data)
        assert load.load(stream, writer.payload.segments) == (None, ["fails", "depends"])
    assert {name: caller == "pickle" for name, (_, caller) in loaded.items()} == {
        "large": False,
        "small": True,
        "root": False,
    }
    assert loaded["large"][0] == (large, shared) and loaded["small"][0] is loaded["large"][0][0][-1]
    assert loaded["root"][0][1] is loaded["large"][0][1]
