"""Walks the project's modules and classes, and lists the steps that would give a child their contents.

Nothing records what the import made, so every field is sent, changed or not. The walk goes on into small containers,
the project's own instances and its functions, which are filled in place, field by field. Any other value is copied
whole, or not at all.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import inspect
import linecache
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from spawnsafe import _rebuild, _received
from spawnsafe._base.inspection import instance_dict, namespace_of, native_base, pickles_itself
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._pickling.pack import NotInherited
from spawnsafe._pickling.reducers.modules import globals_for, resolve_lazy_import
from spawnsafe._pickling.reducers.threads import LOCK, RLOCK, new_variable
from spawnsafe._project import sources
from spawnsafe._project.bytecode import conditional_names
from spawnsafe._project.class_names import other_name
from spawnsafe._project.functions import assigns_own_dict, layers_of, unwrap_descriptor
from spawnsafe._project.modules import Project
from spawnsafe._state import caches, definitions, fields, registrations
from spawnsafe._state.contents import DICTS, SEQUENCES, is_simple, modules_to_send, state_of_class, state_of_module
from spawnsafe._state.fields import Kind
from spawnsafe._state.libraries import Libraries, Patch
from spawnsafe._state.plan import Plan, Step
from spawnsafe._state.usage import Usage
from spawnsafe._upstream import python_internals

# Larger or deeper containers are filled in one step, by the C pickler.
_MAX_FIELDS = 200
_MAX_DEPTH = 6
_MAX_NESTED_COUNTERPARTS = 2000
_LOCKS = {LOCK: _rebuild.lock, RLOCK: _rebuild.rlock}


class Owner(NamedTuple):
    """An object whose fields of one kind are being visited."""

    # What loads as the child's object: once to be filled, and once to look for counterparts in it.
    target: Any
    source: Any
    kind: Kind
    path: str
    # The module and the prefix of the qualified names, if functions are defined here.
    scope: tuple[dict[str, Any], str] | None = None
    is_read: bool | None = None  # None for a module, where that depends on the name
    depth: int = 0
    holder: object = None
    may_be_rebound: bool = True

    def path_of(self, key: Any) -> str:
        if self.kind == "cell":
            return f"{self.path}<closure variable {key}>"
        if self.kind == "attribute" or self.scope:
            return f"{self.path}.{key}"
        return f"{self.path}[{key!r}]" if type(key) in (str, int) else f"{self.path}[<{type(key).__name__}>]"


class Discovery:
    """Walks the project's modules, classes and objects, and makes the Plan that sets them in a child."""

    def __init__(self, project: Project, libraries: Libraries, converter: Converter, usage: Usage) -> None:
        self.plan = Plan()
        self._project, self._libraries, self._converter = project, libraries, converter
        self._receiver = converter.receiver
        self._usage = usage
        self._claimed = fields.Claimed()  # stays empty here; the child's copy lists the counterparts that are taken
        self._classes: set[int] = set()
        self._fillable: dict[type, bool] = {}
        self._conditional: dict[int, frozenset[str]] = {}  # by the id of a module's globals
        self._pending: collections.deque[tuple[Owner, dict[Any, Any]]] = collections.deque()

    def run(self, patches: list[Patch], counterparts: dict[int, tuple[object, Call]]) -> Plan:
        self.plan.counterparts.update(counterparts)
        to_import, unread = self._usage.modules(), []
        self.plan.copies += _silent_steps(registrations.module_entries(self._project, self._receiver))
        for name, namespace in modules_to_send(self._project).items():
            if name in to_import:
                unread += self._add_module(name, namespace)
            else:
                self.plan.unimported[name] = namespace
        for patch in patches:
            self._add_patch(*patch)
        while self._pending:  # breadth first, so that an object's counterpart is looked for at its shortest path
            self._visit(*self._pending.popleft())
        self.plan.copies += _silent_steps(registrations.virtual_subclasses(self._project, to_import))
        for owner, name, value in unread:  # last, since any of them may have turned out to have a counterpart
            step = self._step_for(owner._replace(source=None), name, value)
            self.plan.unread += [step] if step else []
        return self.plan

    def _add_module(self, name: str, namespace: dict[str, Any]) -> list[tuple[Owner, str, Any]]:
        """Queue a module's globals. Return the data that no child seems to need."""
        script = self._receiver.script
        if self._receiver.can_import_module(name):
            target, source = Call(fields.module_globals, name), Call(fields.optional_globals, name)
        elif name == "__main__":
            target, source = Call(_received.namespace, globals_for(namespace, self._converter)[0]), None
        else:  # the code that is sent brings the globals that it reads
            return []
        self.plan.imports += _silent_steps([source] if source else [])
        if code := sources.code_of(namespace):
            self._conditional[id(namespace)] = conditional_names(code)
        owner, imported, unbound, unread = Owner(target, source, "item", name, (namespace, "")), {}, {}, []
        for key, value in state_of_module(namespace).items():
            is_bound = name != "__main__" or (script is not None and script.binds(key))
            is_definition = callable(value) if is_bound else type(value) in (type, types.FunctionType)
            is_code = source is not None and is_definition and not _is_model(value)
            if not (is_code or (is_bound and namespace_of(value)) or self._usage.is_wanted(namespace, key, is_bound)):
                unread.append((owner, key, value))
            elif is_bound:
                imported[key] = value
            else:
                unbound[key] = resolve_lazy_import(value)
        self._pending += [(owner, imported), (owner._replace(source=None), unbound)]
        if name != "__main__":
            self.plan.last.append(Step(Call(fields.keep_only, target, "item", list(namespace), True), name))
        elif script is not None and (deleted := sorted(script.deleted - namespace.keys())):
            self.plan.last.append(Step(Call(fields.remove, target, deleted), name))
        return unread

    def _add_patch(self, module: str, cls: type | None, name: str, value: Any) -> None:
        if not self._receiver.can_import_module(module):
            return
        if cls is None:
            owner = Owner(Call(fields.module_globals, module), Call(fields.optional_globals, module), "item", module)
        else:
            owner = Owner(cls, cls, "attribute", f"{module}.{cls.__qualname__}")
        self._pending.append((owner._replace(scope=({}, ""), is_read=True, may_be_rebound=False), {name: value}))

    def _add_class(self, cls: type, module: str) -> None:
        if id(cls) not in self._classes:
            self._classes.add(id(cls))
            module = "__main__" if module in _rebuild.MAIN_NAMES else module
            scope = self._project.modules[module], f"{cls.__qualname__}."
            owner = Owner(cls, cls, "attribute", f"{module}.{cls.__qualname__}", scope, cls in self._usage.code.classes)
            self._pending.append((owner, state_of_class(cls, self._project)))
            for name, value in list(vars(cls).items()):
                if type(value) is functools.singledispatchmethod:
                    place = Call(inspect.getattr_static, cls, name), "attribute", "dispatcher"
                    overloads = Call(fields.register_overloads, place, dict(value.dispatcher.registry))
                    self.plan.copies.append(Step(overloads, owner.path_of(name), value, bool(owner.is_read)))
            if isinstance(cls, enum.EnumMeta):
                self._add_members(cls, owner)
            if owner.is_read:
                self._add_hidden(definitions.in_local_bases(cls, self._project), owner.path)
                if defaults := definitions.generated_defaults(cls):
                    self.plan.last += _silent_steps([Call(fields.set_defaults, cls, "attribute", defaults)])
            names = [name for name in vars(cls) if name != "__slotnames__"]  # which the first pickling adds
            self.plan.last.append(Step(Call(fields.keep_only, cls, "attribute", names, True), owner.path))

    def _add_members(self, cls: Any, owner: Owner) -> None:
        for name, member in cls.__members__.items():
            values = {key: each for key, each in vars(member).items() if key[-1] != "_"}
            if owner.is_read and native_base(cls) is object and not callable(member._value_):  # else see `outline`
                values["_value_"] = member._value_
            self._visit(Owner(Call(getattr, cls, name), None, "attribute", f"{owner.path}.{name}"), values)
        self.plan.last += _silent_steps([Call(python_internals.index_enum, cls)] if owner.is_read else [])

    def _add_hidden(self, holders: Iterable[definitions.Holder], path: str) -> None:
        for find, kind, values in holders:
            self._pending.append((Owner(find, None, kind, path, is_read=True, may_be_rebound=False), values))

    def _visit(self, owner: Owner, values: dict[Any, Any]) -> None:
        """List the steps for some of an owner's fields."""
        simple, defaults = {}, {}
        for key, value in values.items():
            if is_simple(value) or id(value) in self.plan.counterparts:
                simple[key] = value
            elif owner.scope and self._is_plain_definition(owner, key, value):
                function = unwrap_descriptor(value)
                if function.__defaults__ or function.__kwdefaults__:
                    defaults[key] = function.__defaults__, function.__kwdefaults__
            elif (step := self._step_for(owner, key, value)) is None:
                simple[key] = value
            else:
                self.plan.copies.append(step)
        if defaults:
            self.plan.simple.append(Step(Call(fields.set_defaults, owner.target, owner.kind, defaults), owner.path))
        if simple:
            self.plan.simple.append(Step(Call(fields.put_all, owner.target, owner.kind, simple), owner.path))

    def _step_for(self, owner: Owner, key: Any, value: Any) -> Step | None:
        """Return the step that sends one field, or None if the value now has a counterpart."""
        place, path, cls = (owner.target, owner.kind, key), owner.path_of(key), type(value)
        is_read = self._usage.is_read(owner.scope[0], key) if owner.is_read is None and owner.scope else owner.is_read
        step = Step(Call(fields.put, *place, value), path, value, bool(is_read), owner.holder, place=place)
        step = step._replace(may_be_rebound=owner.may_be_rebound)
        if is_simple(value) or id(value) in self.plan.counterparts:
            return step
        if issubclass(cls, types.ModuleType):
            return step._replace(silent=True)
        if issubclass(cls, type):
            found = None
            if self._receiver.can_import(value) or (found := other_name(value, self._receiver)):
                if self._project.owns(value):
                    self._add_class(value, value.__module__)
                    is_home = owner.scope and owner.scope[0].get("__name__") == value.__module__
                    if is_home and value.__name__ == key and value in self._usage.code.classes and owner.source:
                        self._confirm(owner, key, value)
                elif found and value.__module__ == "types" and found[0] in self._project.modules:  # `make_dataclass`
                    self._add_class(value, found[0])
            elif owner.source is not None and not self._receiver.is_guarded(value):
                # A factory made this class, probably during the import.
                return step._replace(call=Call(fields.put_unless_alike, place, fields.describe_layers(value), value))
            return step
        if callable(unwrap_descriptor(value)) and (special := self._step_for_callable(owner, key, step)):
            return special
        if not self._project.owns(cls) and (names := self._libraries.names_of(value)):
            if same_name := [name for name in names if name[1] == key]:
                return step._replace(call=Call(fields.put_library_global, place, *same_name[0], cls.__qualname__))
            return step._replace(call=Call(fields.put_unless_library_global, place, names, value), silent=True)
        return None if owner.source is not None and self._add_counterpart(owner, key, step) else step

    def _is_plain_definition(self, owner: Owner, key: str, value: Any) -> bool:
        """Whether the value is a function that the import defines at this place, with nothing of its own to send."""
        function = unwrap_descriptor(value)
        return (
            self._is_defined_here(owner, key, function)
            and not self._is_conditional(owner, key)
            and not vars(function).keys() - {"__isabstractmethod__"}
            and function.__code__.co_freevars in ((), ("__class__",))
            and is_simple(function.__defaults__)
            and all(map(is_simple, (function.__kwdefaults__ or {}).values()))
        )

    def _is_conditional(self, owner: Owner, key: Any) -> bool:
        """Whether a name is bound under an `if`, where the child's import may choose another definition."""
        if owner.scope is None or owner.source is None:
            return False
        namespace, prefix = owner.scope
        return not self._conditional.get(id(namespace), frozenset()).isdisjoint([*prefix.split("."), key])

    def _confirm(self, owner: Owner, key: Any, definition: Any) -> None:
        place, path = (owner.target, owner.kind, key), owner.path_of(key)
        members: Any = definition.__members__ if isinstance(definition, enum.EnumMeta) else ()
        named = [name for name in members if name in self._usage.code.mentioned]
        call = Call(fields.expect_definition, place, named, fields.outline(definition, named), path)
        self.plan.simple.insert(0, Step(call, path))

    def _is_defined_here(self, owner: Owner, key: str, function: Any) -> bool:
        if type(function) is not types.FunctionType or owner.scope is None or owner.source is None:
            return False
        namespace, prefix = owner.scope
        name = function.__code__.co_name
        is_named_so = key == name or (name.startswith("__") and key.endswith(name))  # a private name is mangled
        here = function.__globals__ is namespace and is_named_so and function.__qualname__ == prefix + name
        return here and not self._receiver.is_guarded(function)

    def _step_for_callable(self, owner: Owner, key: Any, step: Step) -> Step | None:
        """Return the step for a callable that pickle would send by a name that may mean another one in the child."""
        layers = layers_of(step.value)
        outer, described = layers[0], fields.describe_layers(step.value)
        place = (owner.target, owner.kind, key)
        is_function, is_own = type(outer) is types.FunctionType, self._project.owns(outer)
        if id(outer) in self.plan.counterparts:
            return step
        if step.is_read and self._project.owns(layers[-1]):  # a result that can't travel is computed again
            self.plan.last += _silent_steps(caches.refill_calls(step.value, place))
        held = [] if is_function or self._project.owns(type(outer)) else instance_dict(outer).values()
        defined = next((each for each in (layers[-1], *held) if self._is_defined_here(owner, key, each)), None)
        if defined is not None and not (is_function and is_own) and (not is_function or _is_decorated(defined)):
            if self._is_fillable(type(outer)):
                return None
            if step.is_read and defined is layers[-1] and self._is_conditional(owner, key):
                self._confirm(owner, key, defined)
            if defined.__defaults__ or defined.__kwdefaults__:
                defaults = {key: (defined.__defaults__, defined.__kwdefaults__)}
                self.plan.last.append(Step(Call(fields.set_defaults, *place[:2], defaults), step.path, silent=True))
            if is_function and outer.__code__.co_filename == functools.__file__ and "registry" in vars(outer):
                return step._replace(call=Call(fields.register_overloads, place, dict(outer.registry)))
            if step.is_read:
                self._add_hidden(definitions.behind_decorators(step.value, place, self._project), step.path)
            return step._replace(call=Call(fields.expect, place, described))  # a library's decorator made it
        if not is_function or self._receiver.is_guarded(outer):
            return None
        borrows_name = (outer.__code__.co_name, outer.__globals__.get("__name__")) != (outer.__name__, outer.__module__)
        if defined is not None or (is_own and borrows_name and self._receiver.can_import(outer)):
            module_globals = globals_for(outer.__globals__, self._converter)[0]
            names = outer.__module__, outer.__name__, outer.__qualname__, outer.__doc__
            source = owner.source, owner.kind, key
            find = Call(fields.counterpart_function, source, described, module_globals, outer.__code__, names)
            self.plan.counterparts[id(outer)] = outer, find
            for kind in ("cell", "attribute"):
                inner = Owner(outer, find, kind, step.path, None, step.is_read, owner.depth + 1)
                self._pending.append((inner, fields.read(outer, kind)))
            return step
        if owner.source is not None and type(owner.target) is types.FunctionType:
            # The counterpart's inner functions share its closure variables, and copies would not.
            return step._replace(call=Call(fields.put_unless_alike, place, described, step.value), silent=True)
        return None

    def _add_counterpart(self, owner: Owner, key: Any, step: Step) -> bool:
        """Give the step's value a counterpart if it can have one, and queue its contents."""
        value, cls, place = step.value, type(step.value), (owner.source, owner.kind, key)
        if cls in _LOCKS or cls is contextvars.ContextVar:
            new = Call(_LOCKS[cls]) if cls in _LOCKS else Call(new_variable, value.name, {})
            self.plan.counterparts[id(value)] = value, Call(fields.counterpart_or, self._claimed, place, new)
            if cls in _LOCKS:
                self.plan.not_inherited.append(NotInherited("own-lock", step.path, cls, matters=False))
            elif value in contextvars.copy_context():
                self.plan.copies.append(step._replace(call=Call(value.set, value.get())))
            return True
        too_many = owner.depth and len(self.plan.counterparts) > _MAX_NESTED_COUNTERPARTS
        if too_many or owner.depth > _MAX_DEPTH or not self._is_fillable(cls) or instance_dict(value) is value:
            return False
        base = native_base(cls)
        if base is collections.deque and value.maxlen is not None:
            return False
        find = Call(fields.counterpart, self._claimed, place, cls)
        self.plan.counterparts[id(value)] = value, find
        inner = Owner(value, find, "attribute", step.path, None, step.is_read, owner.depth + 1, value)
        if cls not in (dict, *SEQUENCES, object):
            self._add_fields(inner)
            if base is object and assigns_own_dict(cls):
                self.plan.last += _silent_steps([Call(fields.set_dict, value, instance_dict(value))])
        if base in DICTS and len(value) <= _MAX_FIELDS and all(map(self._is_portable_key, list(dict.keys(value)))):
            self._add_fields(inner._replace(kind="item"))
        elif base in (*DICTS, *SEQUENCES):
            contents = fields.read(value, "item") if base in DICTS else list(base.__iter__(value))
            self.plan.copies.append(step._replace(call=Call(fields.fill, value, contents), holder=value, place=None))
        return True

    def _add_fields(self, owner: Owner) -> None:
        values = fields.read(owner.target, owner.kind)
        self._pending.append((owner, values))
        self.plan.last.append(Step(Call(fields.keep_only, owner.target, owner.kind, list(values), False), owner.path))

    def _is_portable_key(self, key: Any) -> bool:
        return is_simple(key) or (isinstance(key, type) and self._receiver.can_import(key))

    def _is_fillable(self, cls: type) -> bool:
        """Whether instances are plain data: containers, or the project's own with no library's workings inside."""
        if cls not in self._fillable:
            base = native_base(cls)
            plain = (object, types.SimpleNamespace, *DICTS, *SEQUENCES)
            bases = [each for each in cls.__mro__ if each not in base.__mro__]
            foreign = [each for each in bases if not self._project.owns(each)]
            self._fillable[cls] = (
                base in plain
                and not pickles_itself(cls, base, ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"))
                and not any(vars(each).get(name) for each in bases for name in ("__hash__", "__del__"))
                and (cls not in foreign or cls is namespace_of(sys.modules.get("argparse")).get("Namespace"))
                and not any("__init__" in vars(each) and each.__module__ not in _PLAIN_BASES for each in foreign)
                and self._receiver.can_import(cls)
                and registry.find(cls, self._converter) is None
            )
        return self._fillable[cls]


# The modules whose base classes have an `__init__` but keep no workings in an instance.
_PLAIN_BASES = ("argparse", "typing")


def _silent_steps(calls: Iterable[Call]) -> list[Step]:
    return [Step(call, "", silent=True) for call in calls]


def _is_model(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_decorated(function: types.FunctionType) -> bool:
    code = function.__code__
    return not linecache.getline(code.co_filename, code.co_firstlineno).lstrip().startswith(("def ", "async "))
