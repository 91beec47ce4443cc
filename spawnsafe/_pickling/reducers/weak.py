"""Weak references and containers, linked again to the copies of their targets."""

from __future__ import annotations

import logging
import types
import weakref
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import instance_dict, namespace_of, pickles_itself
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, Unsendable, labelled, then
from spawnsafe._upstream import python_internals

_CONTAINERS = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_STAYS_BEHIND = object()


def _link(target: Any, converter: Converter) -> Any:
    """Return what to send for a weak reference's target. The first pass only records the target, and gets None."""
    converter.weak_targets[id(target)] = target
    if converter.travelling is None:
        return None
    if id(target) in converter.travelling or _is_named(target, converter):
        return target
    # Looking through every module takes a while, so give up on a graph with many stray targets.
    searches = converter.once(_link, list)
    if len(searches) < 50:
        found = converter.once((_link, id(target)), lambda: converter.receiver.global_name(target))
        if found is not None:
            return Call(_rebuild.imported_global, *found)
        searches.append(target)
    return _STAYS_BEHIND


def _is_named(target: Any, converter: Converter) -> bool:
    cls = type(target)
    if issubclass(cls, types.ModuleType):
        return converter.receiver.can_import_module(str(namespace_of(target).get("__name__")))
    return issubclass(cls, logging.Logger) or (callable(target) and converter.receiver.can_import(target))


def _require(target: Any, converter: Converter) -> Any:
    link = _link(target, converter)
    if link is _STAYS_BEHIND:
        raise Unsendable("weak-target")
    return link


def _reference(reference: Any, converter: Converter) -> Reduction:
    converter.note("weak", reference)
    cls, target = type(reference), weakref.ref.__call__(reference)
    if reference() is None:
        return _rebuild.dead, (weakref.WeakMethod if issubclass(cls, weakref.WeakMethod) else weakref.ref,)
    link = _require(target, converter)
    if link is None:
        return tuple, ()
    if issubclass(cls, weakref.WeakMethod):
        method = Call(_rebuild.method, reference().__func__, link)
        return cls, (labelled("()", method), python_internals.weak_method_callback(reference))
    key = (reference.key,) if cls is weakref.KeyedRef else ()
    return cls, (labelled("()", link), labelled(".__callback__", reference.__callback__), *key)


def _proxy(proxy: Any, converter: Converter) -> Reduction:
    try:
        target = proxy.__mro__[0] if issubclass(proxy.__class__, type) else proxy.__getattribute__.__self__
    except ReferenceError:
        converter.note("weak", proxy)
        return _rebuild.dead_proxy, ()
    link = _link(target, converter)
    if link is _STAYS_BEHIND:
        # Plain pickle sees through a proxy and sends a copy of the target, so this can't be refused.
        return _rebuild.last, (target,)
    converter.note("weak", proxy)
    return (tuple, ()) if link is None else (_rebuild.proxy, (link,))


def _container(container: Any, converter: Converter) -> Reduction:
    cls = type(container)
    base = next(base for base in _CONTAINERS if issubclass(cls, base))
    contents: list[Any] = []
    machinery = vars(base())
    own = {name: value for name, value in instance_dict(container).items() if name not in machinery}
    if base is weakref.WeakSet:
        links = [(member, _link(member, converter)) for member in list(container)]
        contents = [link for _, link in links if link is not None and link is not _STAYS_BEHIND]
        # Under torch, the members that nothing else holds die on arrival. Under fork, their owners are there too.
        if converter.start.has_parents_state and (kept := [each for each, link in links if link is _STAYS_BEHIND]):
            contents += kept
            own["_spawnsafe_members"] = kept
    elif base is weakref.WeakKeyDictionary:
        contents = [(_require(key, converter), labelled("[...]", value)) for key, value in list(container.items())]
    else:
        contents = [(key, _require(value, converter)) for key, value in list(container.items())]
    converter.note("weak", container)
    return then(_rebuild.weak_container, (cls, base), _rebuild.fill_weak_container, (contents, own))


BY_TYPE: dict[type, Conversion] = {weakref.ProxyType: _proxy, weakref.CallableProxyType: _proxy}


def for_class(cls: type) -> Conversion | None:
    if issubclass(cls, weakref.ref) and not pickles_itself(cls):
        return _reference
    if any(issubclass(cls, base) and not pickles_itself(cls, base) for base in _CONTAINERS):
        return _container
    return None
