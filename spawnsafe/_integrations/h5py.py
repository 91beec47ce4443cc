"""h5py: a read-only file is opened again, once for all its groups and datasets."""

from __future__ import annotations

import operator
import os
from typing import Any

import h5py

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._project.reimport.libraries import register_writer, writes_by_mode

# What a dataset can be opened with.
_DATASET_SETTINGS = ("chunk_cache", "efile_prefix", "virtual_prefix", "virtual_printf_gap", "virtual_view")


@reopening.reopens(h5py.File, subclasses=True)
def _file(file: Any, converter: Converter) -> Call | None:
    if not file:
        return Call(_closed, h5py.File)
    opened = _opened(file, converter)
    return opened and Call(_as_class, type(file), opened)


@reopening.reopens(h5py.Group, h5py.Dataset, h5py.Datatype, subclasses=True)
def _member(member: Any, converter: Converter) -> Call | None:
    if isinstance(member, h5py.File):  # a file is a group too
        return None
    if not member:
        return Call(_closed, type(member))
    opened = _opened(member.file, converter)
    if not opened or not member.name:
        return None
    if not isinstance(member, h5py.Dataset):
        return Call(_as_class, type(member), Call(operator.getitem, opened, member.name))
    access = member.id.get_access_plist()
    settings = {name: getattr(access, f"get_{name}")() for name in _DATASET_SETTINGS}
    return Call(_open_dataset, type(member), opened, h5py.h5i.get_name(member.id), settings)


@reopening.reopens(h5py.AttributeManager)
def _attributes(attributes: Any, converter: Converter) -> Call:
    owner = h5py.File(h5py.h5i.get_file_id(attributes._id))[h5py.h5i.get_name(attributes._id)]
    return Call(getattr, owner, "attrs")


def _opened(file: Any, converter: Converter) -> Call | None:
    if file.mode != "r":
        raise Unsendable("written-handle")
    # The file is kept, or HDF5 would give each dataset of a file that the program has dropped another identifier.
    return converter.once((h5py.File, file.id.id), lambda: (file, _open_call(file, converter)))[1]


def _open_call(file: Any, converter: Converter) -> Call | None:
    access = file.id.get_access_plist()
    _, slots, size, preemption = access.get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": preemption, "swmr": file.swmr_mode}
    if (page_buffer := access.get_page_buffer_size())[0]:
        options.update(zip(("page_buf_size", "min_meta_keep", "min_raw_keep"), page_buffer, strict=True))
    if hasattr(access, "get_file_locking") and not access.get_file_locking()[0]:
        options["locking"] = False
    if file.driver == "sec2":
        path = reopening.path_of_descriptor(file.id.get_vfd_handle(), file.filename)
    elif file.driver in ("windows", "stdio", "core"):
        path = reopening.path_of_name(file.filename, converter, kept_open=file.driver != "core")
        if file.driver == "core":
            reopening.require_unchanged(path, file.id.get_file_image)
        options["driver"] = None if file.driver == "windows" else file.driver
    else:
        return None
    return Call(reopening.construct, h5py.File, h5py.File, (reopening.same_file(path), "r"), options)


def _open_dataset(cls: type, file: Any, name: bytes, settings: dict[str, Any]) -> Any:
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    for setting, value in settings.items():
        getattr(access, f"set_{setting}")(*value if type(value) is tuple else (value,))
    return reopening.construct(cls, h5py.Dataset, (h5py.h5d.open(file.id, name, access),), {"readonly": True})


def _as_class(cls: type, opened: Any) -> Any:
    return opened if cls is type(opened) else reopening.construct(cls, type(opened), (opened.id,), {})


def _closed(cls: type) -> Any:
    with h5py.File(os.urandom(8).hex(), "w", driver="core", backing_store=False) as file:
        if cls is h5py.Dataset:
            return file.create_dataset("closed", data=0)
        return file if cls is h5py.File else file["/"]


register_writer("h5py", "File.__init__", writes_by_mode)
