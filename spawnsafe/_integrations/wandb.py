"""Weights & Biases: with `inherit`, a child attaches to the parent's run, so that `wandb.log` writes to it."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._state import providers


def _capture() -> providers.Parts:
    parts = providers.Parts()
    if (run := vars(sys.modules["wandb"]).get("run")) is not None:
        # A disabled run has nothing to attach to.
        how = (run._attach_id, None) if run._attach_id else (None, dict(run.config))
        parts.per_process(run, functools.partial(_run, *how))
        parts.per_process(run.config, functools.partial(_config, *how))
        parts["run"] = Call(_run, *how)
    return parts


def _run(attach_id: str | None, config: dict[str, Any] | None) -> Any:
    wandb = importlib.import_module("wandb")
    if wandb.run is not None and wandb.run._attach_id == attach_id:
        return wandb.run
    return wandb._attach(attach_id) if attach_id else wandb.init(mode="disabled", config=config)


def _config(attach_id: str | None, config: dict[str, Any] | None) -> Any:
    return _run(attach_id, config).config


providers.register_parts("wandb", _capture)
