"""netCDF4: a read-only dataset is opened again, once for all its groups, variables and dimensions."""

from __future__ import annotations

from typing import Any

import netCDF4

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._project.reimport.libraries import register_writer, writes_by_mode

# How a variable's values are converted as they are read: the attribute that tells, and the method that sets it.
_SWITCHES = {
    "mask": "set_auto_mask",
    "scale": "set_auto_scale",
    "always_mask": "set_always_mask",
    "chartostring": "set_auto_chartostring",
}


@reopening.reopens(netCDF4.Dataset)
def _dataset(dataset: Any, converter: Converter) -> Call | None:
    if not dataset.isopen():
        return None
    path = reopening.path_of_name(dataset.filepath(), converter)
    # A dataset does not tell its mode, but its descriptor does.
    if reopening.files_in_use(converter).may_be_written(path):
        raise Unsendable("written-handle")
    return Call(_open, reopening.same_file(path), getattr(dataset, "auto_complex", False), _switches(dataset))


@reopening.reopens(netCDF4.Group)
def _group(group: Any, converter: Converter) -> Call:
    return Call(_member, group.parent, "groups", group.name)


@reopening.reopens(netCDF4.Variable, netCDF4.Dimension)
def _part(part: Any, converter: Converter) -> Call:
    return Call(_member, part.group(), "variables" if type(part) is netCDF4.Variable else "dimensions", part.name)


def _switches(group: Any) -> dict[str, dict[str, bool]]:
    found = {
        f"{group.path.rstrip('/')}/{name}": {setter: getattr(variable, key) for key, setter in _SWITCHES.items()}
        for name, variable in group.variables.items()
    }
    for inner in group.groups.values():
        found.update(_switches(inner))
    return found


def _open(path: str, auto_complex: bool, switches: dict[str, dict[str, bool]]) -> Any:
    dataset = netCDF4.Dataset(path, **({"auto_complex": True} if auto_complex else {}))
    for name, settings in switches.items():
        for setter, value in settings.items():
            getattr(dataset[name], setter)(value)
    return dataset


def _member(group: Any, kind: str, name: str) -> Any:
    return getattr(group, kind)[name]


register_writer("netCDF4", "Dataset", writes_by_mode)
