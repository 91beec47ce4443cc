"""PyTables: a read-only file is opened again, once for all its groups, arrays and tables."""

from __future__ import annotations

from typing import Any

import tables

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable
from spawnsafe._project.reimport.libraries import register_writer, writes_by_mode


@reopening.reopens(tables.File)
def _file(file: Any, converter: Converter) -> Call:
    return Call(_open, *path_and_options(file, converter))


def path_and_options(file: Any, converter: Converter) -> tuple[Call, dict[str, Any]]:
    _require_read_only(file)
    if file.params["DRIVER_CORE_IMAGE"] is not None:
        raise Unsendable("open-file")
    is_in_memory = file.params["DRIVER"] == "H5FD_CORE"
    path = reopening.path_of_name(file.filename, converter, kept_open=not is_in_memory)
    if is_in_memory:
        reopening.require_unchanged(path, file.get_file_image)
    options = {name.lower(): value for name, value in file.params.items()}
    return reopening.same_file(path), {**options, "root_uep": file.root_uep}


def _node(node: Any, converter: Converter) -> Reduction:
    """A node's attributes are all PyTables' own, or stored in the file, so unlike a recipe this sends none."""
    if converter.destination.outlives_process or not node._v_isopen:
        return NotImplemented
    _require_read_only(node._v_file)
    return tables.File.get_node, (node._v_file, node._v_pathname)


def _require_read_only(file: Any) -> None:
    if file.mode != "r":
        raise Unsendable("written-handle")


def _open(path: str, options: dict[str, Any]) -> Any:
    return tables.open_file(path, "r", **options)


registry.register_conversion(tables.Node, _node, subclasses=True)


register_writer("tables", "open_file", writes_by_mode)
