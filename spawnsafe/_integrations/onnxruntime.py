"""ONNX Runtime: a session is built again from its model, providers and options.

A session keeps no hold on its file, and options can't list their initializers or custom operators. Where either leaves
a doubt, a second session is built here, and must compute exactly what the first does.
"""

from __future__ import annotations

import contextlib
import glob
import os
import weakref
from typing import Any

import numpy
import onnxruntime

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable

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
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(string)": "str"}
# The length of a free axis other than the first, which is enough for the strides of usual networks.
_FREE_LENGTH = 32
# For each session that has been compared, the state of its files then and the outcome, so that an epoch builds none.
_compared: weakref.WeakKeyDictionary[Any, tuple[object, bool]] = weakref.WeakKeyDictionary()


@reopening.rebuilds(onnxruntime.InferenceSession, subclasses=True)
def _session(session: Any, converter: Converter) -> Call:
    path = session._model_path and reopening.path_of_name(session._model_path, converter, kept_open=False)
    # Weights may lie beside the model, as in `model.onnx.data`.
    files = {path, *glob.glob(f"{glob.escape(path)}[._]*")} if path else set()
    stamps = {file: _stamp(file) for file in sorted(files)}
    providers = {name: session.get_provider_options().get(name, {}) for name in session.get_providers()}
    settings, entries = _settings(session.get_session_options())
    del settings["optimized_model_filepath"]  # the sender has written it, and children would write it at once
    arguments = (path or session._model_bytes, stamps, providers, settings, entries)
    has_options = session._sess_options_initial is not None
    if has_options or not all(map(reopening.is_older_than_process, files)):
        if session not in _compared or _compared[session][0] != stamps:
            _compared[session] = stamps, _computes_the_same(session, *arguments)
        if not _compared[session][1]:
            raise Unsendable("hidden-state")
    return Call(_make_session, type(session), *arguments, session._enable_fallback)


def _stamp(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return *reopening.identity(status), status.st_size, status.st_mtime_ns


def _settings(options: Any) -> tuple[dict[str, Any], dict[str, str]]:
    fields = vars(onnxruntime.SessionOptions).items()
    settings = {name: getattr(options, name) for name, field in fields if isinstance(field, property) and field.fset}
    entries = {}
    for name in _ENTRIES:
        with contextlib.suppress(RuntimeError):
            entries[name] = options.get_session_config_entry(name)
    return settings, entries


def _computes_the_same(session: Any, *arguments: Any) -> bool:
    """Return whether a session that is built from the arguments gives the same outputs for made-up inputs."""
    model, stamps, providers, settings, entries = arguments
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    try:
        settings = {**settings, "enable_profiling": False}
        second = _make_session(onnxruntime.InferenceSession, model, stamps, providers, settings, entries, False)
        inputs = {end.name: _made_up(end) for end in session.get_inputs()}
        names = [end.name for end in session.get_outputs()]
        outputs = [onnxruntime.InferenceSession.run(each, names, inputs, quiet) for each in (session, second)]
        numpy.testing.assert_equal(*outputs)
    except Exception:  # the outputs differ, an operator is missing, or the model refuses these inputs
        return False
    # Labels, zeros and NaNs can be equal for different weights.
    values = [each for each in outputs[0] if isinstance(each, numpy.ndarray) and each.dtype.kind == "f"]
    return any(numpy.nan_to_num(each, posinf=0, neginf=0).any() for each in values)


def _made_up(end: Any) -> Any:
    shape = [n if isinstance(n, int) else _FREE_LENGTH if axis else 1 for axis, n in enumerate(end.shape)]
    dtype = numpy.dtype(_DTYPES.get(end.type, end.type.removeprefix("tensor(").removesuffix(")")))
    # Integers are indexes or masks, for which 1 is nearly always valid.
    return numpy.asarray(numpy.random.default_rng(0).random(shape) if dtype.kind == "f" else numpy.ones(shape), dtype)


def _make_session(
    cls: type,
    model: str | bytes,
    stamps: dict[str, tuple[int, ...]],
    providers: dict[str, Any],
    settings: dict[str, Any],
    entries: dict[str, str],
    falls_back: bool,
) -> Any:
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    for name, value in entries.items():
        options.add_session_config_entry(name, value)
    arguments = (model, options, list(providers), list(providers.values()))
    session = reopening.construct(cls, onnxruntime.InferenceSession, arguments, {})
    if any(_stamp(path) != stamp for path, stamp in stamps.items()):
        raise reopening.FileChangedError(f"{model!s} has been replaced since it was loaded")
    if not falls_back:
        session.disable_fallback()
    # Nothing is hidden in these options, so the session can be sent on without a comparison.
    _compared[session] = stamps, True
    return session
