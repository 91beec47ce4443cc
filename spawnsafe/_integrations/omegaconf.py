"""OmegaConf: with `inherit`, a child has the parent's resolvers, such as `${hydra:...}`."""

from __future__ import annotations

import pkgutil

from spawnsafe._integrations import set_entry
from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers

_RESOLVERS = "omegaconf.basecontainer:BaseContainer._resolvers"


def _capture() -> providers.Parts:
    added = {name: each for name, each in pkgutil.resolve_name(_RESOLVERS).items() if not name.startswith("oc.")}
    return providers.Parts({f"resolver {name}": Call(set_entry, _RESOLVERS, name, added[name]) for name in added})


providers.register_parts("omegaconf", _capture)
