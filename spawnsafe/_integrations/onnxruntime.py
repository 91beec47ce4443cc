"""ONNX Runtime: a session is built again from its model, providers and options."""

from __future__ import annotations

import contextlib
from typing import Any

import onnxruntime

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter

# Options can't list their configuration entries, so these common ones are asked for by name.
_ENTRIES = (
    "session.disable_cpu_ep_fallback",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.load_model_format",
    "session.set_denormal_as_zero",
    "session.use_env_allocators",
    "optimization.enable_gelu_approximation",
)


@reopening.rebuilds(onnxruntime.InferenceSession, subclasses=True)
def _session(session: Any, converter: Converter) -> Call:
    model = session._model_bytes
    if session._model_path:
        model = reopening.same_file(reopening.path_of_name(session._model_path, converter, kept_open=False))
    providers = session.get_providers()
    provider_options = [session.get_provider_options().get(provider, {}) for provider in providers]
    settings, entries = _settings(session.get_session_options())
    settings.pop("optimized_model_filepath", None)  # the sender has written it, and children would write it at once
    arguments = (model, Call(_make_options, settings, entries), providers, provider_options)
    return Call(_make_session, type(session), arguments, session._enable_fallback, _signature(session))


@reopening.rebuilds(onnxruntime.SessionOptions)
def _options(options: Any, converter: Converter) -> Call:
    return Call(_make_options, *_settings(options))


def _settings(options: Any) -> tuple[dict[str, Any], dict[str, str]]:
    fields = vars(onnxruntime.SessionOptions).items()
    settings = {name: getattr(options, name) for name, field in fields if isinstance(field, property) and field.fset}
    entries = {}
    for name in _ENTRIES:
        with contextlib.suppress(RuntimeError):
            entries[name] = options.get_session_config_entry(name)
    return settings, entries


def _signature(session: Any) -> object:
    """A session keeps no hold on its file, so this is all that shows whether the file is still the same model."""
    model = session.get_modelmeta()
    ends = [(end.name, end.type, len(end.shape)) for end in (*session.get_inputs(), *session.get_outputs())]
    return ends, model.graph_name, model.version, model.custom_metadata_map


def _make_options(settings: dict[str, Any], entries: dict[str, str]) -> Any:
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    for name, value in entries.items():
        options.add_session_config_entry(name, value)
    return options


def _make_session(cls: type, arguments: tuple[Any, ...], falls_back: bool, signature: object) -> Any:
    session = reopening.construct(cls, onnxruntime.InferenceSession, arguments, {})
    if not falls_back:
        session.disable_fallback()
    if isinstance(arguments[0], str) and _signature(session) != signature:
        raise reopening.FileChangedError(f"{arguments[0]} has been replaced by another model since it was loaded")
    return session
