"""Tokenizers: with the parent's state, a tokenizer keeps `encode_special_tokens`, which its pickle drops."""

from __future__ import annotations

from typing import Any

import tokenizers

from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call, Converter, Reduction
from spawnsafe._project.reimport.libraries import register_writer


def _tokenizer(tokenizer: Any, converter: Converter) -> Reduction:
    if not (converter.is_like_fork and getattr(tokenizer, "encode_special_tokens", False)):
        return NotImplemented
    return _encoding_special_tokens, (Call(tokenizers.Tokenizer.from_str, tokenizer.to_str()),)


def _encoding_special_tokens(tokenizer: Any) -> Any:
    tokenizer.encode_special_tokens = True
    return tokenizer


registry.register_conversion(tokenizers.Tokenizer, _tokenizer)
register_writer("tokenizers", "Tokenizer.save")
