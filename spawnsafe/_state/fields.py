"""Reads and writes the fields of modules, classes, functions, instances and containers in place.

The parent's steps call these functions in the child. An object's counterpart is the object that the child's own import
has made at the same place; filling the counterpart keeps every reference to it valid.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import enum
import functools
import gc
import importlib
import itertools
import pkgutil
import sys
import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Literal

from spawnsafe import _rebuild, _received
from spawnsafe._base.inspection import instance_dict, namespace_of, native_base, set_class_attribute, slots
from spawnsafe._pickling.tolerant_load import StartAgain
from spawnsafe._project.functions import layers_of, unwrap_descriptor
from spawnsafe._project.modules import is_dunder, when_imported
from spawnsafe._project.origin import is_project
from spawnsafe._state.checksums import digest
from spawnsafe._upstream.python_internals import closure_cells

# A field is an item of a dictionary (a module's globals too), an attribute, or a variable in a function's closure.
Kind = Literal["item", "attribute", "cell"]
Place = tuple[Any, Kind, Any]
ABSENT: Any = object()
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__")


def read(owner: Any, kind: Kind) -> dict[Any, Any]:
    """Return a copy of the owner's fields of one kind, without running any of its code."""
    if kind == "item":
        return dict(_dict_type(owner).items(owner))
    if kind == "cell":
        values = {}
        for name, cell in closure_cells(owner).items():
            with contextlib.suppress(ValueError):
                values[name] = cell.cell_contents
        return values
    if type(owner) is types.FunctionType:
        return {**{name: getattr(owner, name) for name in _FUNCTION_FIELDS}, **vars(owner)}
    if isinstance(owner, type):
        return dict(vars(owner))
    factory = {"default_factory": owner.default_factory} if issubclass(type(owner), collections.defaultdict) else {}
    return {**instance_dict(owner), **slots(owner), **factory}


def get(owner: Any, kind: Kind, key: Any) -> Any:
    """Return one field, or ABSENT."""
    if owner is None:
        return ABSENT
    return dict.get(owner, key, ABSENT) if kind == "item" else read(owner, kind).get(key, ABSENT)


def put(owner: Any, kind: Kind, key: Any, value: Any) -> None:
    if kind == "item":
        _dict_type(owner).__setitem__(owner, key, value)
        # multiprocessing makes `__main__` a copy of the script's globals.
        if dict.get(owner, "__name__") == "__mp_main__" and owner is _rebuild.imported_globals("__main__"):
            vars(sys.modules["__main__"])[key] = value
    elif kind == "cell":
        closure_cells(owner)[key].cell_contents = value
    elif isinstance(owner, type):
        if vars(owner).get(key, ABSENT) is not value:
            set_class_attribute(owner, key, value)
    elif _is_slot(owner, key):
        object.__setattr__(owner, key, value)
    else:
        instance_dict(owner)[key] = value


def put_all(owner: Any, kind: Kind, values: Mapping[Any, Any]) -> None:
    for key, value in values.items():
        put(owner, kind, key, value)


def keep_only(owner: Any, kind: Kind, keys: list[Any], is_namespace: bool) -> None:
    """Remove the fields that the parent lacks, and put a dictionary's items in the parent's order."""
    present, wanted = read(owner, kind), set(keys)
    if kind == "item" and not is_namespace:
        if list(present) != keys:
            fill(owner, {key: present[key] for key in keys if key in present})
        return
    for key in present.keys() - wanted:
        is_pythons = is_dunder(key) and type(present[key]) is not types.FunctionType
        if is_namespace and (is_pythons or key.startswith(("_abc_", "__annotate")) or namespace_of(present[key])):
            continue
        if kind == "item":
            del owner[key]
        else:
            (type if isinstance(owner, type) else object).__delattr__(owner, key)


def remove(namespace: dict[str, Any], names: list[str]) -> None:
    for name in names:
        namespace.pop(name, None)


def set_dict(instance: Any, attributes: dict[str, Any]) -> None:
    object.__setattr__(instance, "__dict__", attributes)


def register_overloads(place: Place, overloads: dict[type, Any]) -> None:
    """Give a `functools.singledispatch` function the overloads that the import has not registered."""
    function = get(*place)
    for cls, overload in overloads.items():
        if describe_layers(function.registry.get(cls)) != describe_layers(overload):
            function.register(cls, overload)


def fill(container: Any, contents: Any) -> None:
    """Replace all that a dictionary, list, set or deque holds."""
    base: Any = _dict_type(container) if isinstance(contents, dict) else native_base(type(container))
    base.clear(container)
    if base is list:
        _received.received.filled_lists.append(container)
    if base is collections.OrderedDict:
        put_all(container, "item", contents)
    else:
        (base.update if base in (dict, set) else base.extend)(container, contents)


def set_defaults(owner: Any, kind: Kind, defaults: dict[str, tuple[Any, Any]]) -> None:
    """Give the functions of a module or class the parent's default arguments."""
    present = read(owner, kind)
    for name, values in defaults.items():
        if type(function := layers_of(present.get(name))[-1]) is types.FunctionType:
            function.__defaults__, function.__kwdefaults__ = values


def _dict_type(owner: Any) -> Any:
    return collections.OrderedDict if issubclass(type(owner), collections.OrderedDict) else dict


def _is_slot(owner: Any, name: str) -> bool:
    found = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
    return type(found) in (types.MemberDescriptorType, types.GetSetDescriptorType)


# --- Counterparts ---

_failed_imports: dict[str, None] = {}


def module_globals(name: str) -> dict[str, Any]:
    """Import a module that the parent has, and return its globals."""
    if name not in _failed_imports:
        try:
            return _rebuild.imported_globals(name)
        except (Exception, SystemExit):
            _failed_imports[name] = None
    raise ImportError(f"importing {name} fails")


def optional_globals(name: str) -> dict[str, Any] | None:
    """Return `module_globals`, or None if the import fails. The search for a counterpart must never fail."""
    try:
        return module_globals(name)
    except Exception:
        return None


def retry_imports() -> None:
    """Load again if a module has become importable. The parent may have imported it only once flags were parsed."""
    failed = list(_failed_imports)
    _failed_imports.clear()
    if any([optional_globals(name) is not None for name in failed]):  # noqa: C419  # each one is tried
        raise StartAgain


def set_when_imported(calls_by_module: dict[str, dict[str, tuple[Any, ...]]]) -> None:
    """Set the fields of modules that nothing seems to use, should they be imported.

    The path of each global or class attribute has a function and its arguments, which follow the field's place.
    """

    def apply(name: str) -> None:
        for path, (function, *args) in calls_by_module[name].items():
            *owners, key = path.split(".")
            with contextlib.suppress(Exception):
                function((functools.reduce(getattr, owners, sys.modules[name]), "attribute", key), *args)

    when_imported(calls_by_module, apply)


def put_result(place: Place, function: Callable[[Any], Any], argument: Any) -> None:
    put(*place, function(argument))


class Claimed(dict[int, object]):
    """The counterparts that one load has taken, by their ids."""

    _module_count = 0

    def is_from_library(self, found: object, place: Place) -> bool:
        """Whether a global is a library's own object, under a name to which the parent has since given another."""
        owner, kind, key = place
        if kind != "item" or "__builtins__" not in owner or not is_project(owner):
            return False
        if self._module_count != len(sys.modules):
            self._module_count, self._namespaces = len(sys.modules), list(map(namespace_of, list(sys.modules.values())))
        holders = [names for names in self._namespaces if names.get(key) is found]
        imported = [names for names in map(namespace_of, owner.values()) if names]
        holders += [names for names in imported if id(found) in map(id, names.values())]
        return not all(map(is_project, holders))


def empty(cls: type) -> Any:
    base: Any = native_base(cls)
    return base.__new__(cls)


def counterpart(claimed: Claimed, place: Place, cls: type) -> Any:
    """Return the counterpart at a place, or an empty instance if there is none that is free to be filled."""
    found = get(*place)
    if type(found) is not cls or id(found) in claimed or claimed.is_from_library(found, place):
        found = empty(cls)
    return claimed.setdefault(id(found), found)


def counterpart_or(claimed: Claimed, place: Place, new: Any) -> Any:
    """Return the counterpart at a place as the import left it, or `new` if there is none."""
    found = get(*place)
    found = found if type(found) is type(new) and id(found) not in claimed else new
    return claimed.setdefault(id(found), found)


def counterpart_function(
    place: Place, layers: list[Any], home: _received.ModuleGlobals, code: types.CodeType, names: Any
) -> Any:
    """Return the wrapper at a place if it is built like the parent's, or else an empty function with its code."""
    found = unwrap_descriptor(get(*place))
    if type(found) is not types.FunctionType or describe_layers(found) != layers:
        cells = tuple(types.CellType() for _ in code.co_freevars)
        found = types.FunctionType(code, _received.namespace(home), None, None, cells)
        found.__module__, found.__name__, found.__qualname__, found.__doc__ = names
    return found


# --- Values that the child's import may have made better than a copy would be ---


def describe_layers(value: Any) -> list[Any]:
    """Describe how a function or class is built, in words that two processes can compare."""
    return [
        (layer.__code__.co_name, layer.__code__.co_firstlineno, layer.__code__.co_code)
        if type(layer) is types.FunctionType
        else (layer if isinstance(layer, type) else type(layer)).__qualname__
        for layer in layers_of(value)
    ]


def expect(place: Place, layers: list[Any]) -> None:
    """Raise unless the import has built the value at a place as the parent's is built."""
    if describe_layers(get(*place)) != layers:
        raise LookupError("the parent has wrapped this function since it was imported")


def outline(definition: Any, named: Container[str]) -> object:
    """Describe what filling can't change in a class, or where the function inside some wrappers is defined.

    Of an enum's values, those of the `named` members count.
    """
    if not isinstance(definition, type):
        return describe_layers(definition)[-1][:2]
    parts = (vars(definition).get(name, ()) for name in ("__slots__", "__dataclass_fields__"))
    members: Any = definition.__members__ if isinstance(definition, enum.EnumMeta) else {}
    is_own_value = native_base(definition) is not object  # as a member of a `StrEnum` is
    values = [(name, is_own_value and name in named and digest(each._value_)) for name, each in members.items()]
    return _names_of_bases(definition), *map(sorted, parts), values


def _names_of_bases(cls: type) -> list[str]:
    return [f"{base.__module__.replace('__mp_main__', '__main__')}:{base.__qualname__}" for base in cls.__bases__]


def _add_later_bases(cls: type, names: list[str]) -> None:
    """Add the bases that the parent has appended since its import, as some libraries do to a dataset's class."""
    own = _names_of_bases(cls)
    if names[: len(own)] == own != names:
        with contextlib.suppress(Exception):
            cls.__bases__ += tuple(map(pkgutil.resolve_name, names[len(own) :]))


def expect_definition(place: Place, named: list[str], expected: Any, path: str) -> None:
    """End the child if its import has taken another branch than the parent's. An Exception would only be warned of."""
    if isinstance(found := get(*place), type):
        _add_later_bases(found, expected[0])
    if outline(found, named) != expected:
        raise SystemExit(
            f"spawnsafe: a child's import does not define {path} as the parent's did, because what decides on it has "
            "changed since. Leave that setting as it was, or give each definition a name of its own."
        )


def put_unless_alike(place: Place, layers: list[Any], value: Any) -> None:
    if (found := get(*place)) is ABSENT or describe_layers(found) != layers:
        put(*place, value)


def keep_or_replace(place: Place, type_name: str, expected: int | None, is_read: bool, stand_in: Any) -> None:
    """Keep what the import has made if it has the parent's type and, where one is given, the parent's digest.

    This is for a global that is not sent. A stale value from the import would give a wrong result without a word.
    """
    found = get(*place)
    if found is ABSENT and not is_read:
        return
    if type(found).__qualname__ != type_name or expected not in (None, digest(found)):
        put(*place, stand_in)


def keep_or_fill(container: Any, expected: int, contents: Any) -> None:
    """Keep a container as the import has made it if that is like the parent's, or else give it these contents."""
    if digest(container) != expected:
        fill(container, contents)


def put_library_global(place: Place, module: str, name: str, type_name: str) -> None:
    value = _rebuild.imported_global(module, name)
    if type(value).__qualname__ != type_name:
        raise LookupError("the parent has replaced this global of a library")
    put(*place, value)


def put_unless_library_global(place: Place, names: Iterable[tuple[str, str]], value: Any) -> None:
    found = get(*place)
    held = (namespace_of(sys.modules.get(module)).get(name) for module, name in names)
    if type(found) is not type(value) or not any(found is each for each in held):
        put(*place, value)


def library_constant(names: list[tuple[str, str]], cls: type) -> Any:
    """Return a library's global that is only ever compared, such as a marker for "no value"."""
    found = (namespace_of(sys.modules.get(module)).get(name) for module, name in names)
    imported = (vars(importlib.import_module(module)).get(name) for module, name in names)
    return next((each for each in itertools.chain(found, imported) if type(each) is cls), object.__new__(cls))


def original(module: str, qualname: str, layers: list[Any]) -> Any:
    """Return a library's own function or class, even if the project has put another in its place."""
    found: Any = importlib.import_module(module)
    for name in qualname.split("."):
        found = unwrap_descriptor(vars(found).get(name))

    def is_it(obj: Any) -> bool:
        is_code = type(obj) in (types.FunctionType, types.BuiltinFunctionType) or issubclass(type(obj), type)
        return is_code and (obj.__qualname__, obj.__module__) == (qualname, module) and describe_layers(obj) == layers

    if is_it(found):
        return found
    gc.unfreeze()  # the collector does not list frozen objects
    return next(filter(is_it, gc.get_objects()))


def never_finalize(objects: list[Any]) -> None:
    """Keep `__del__` from running on copies, as under fork: what it would release belongs to the parent."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
