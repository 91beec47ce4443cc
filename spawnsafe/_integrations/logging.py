"""logging: with the parent's state, a logger that was made without `getLogger` travels with its handlers."""

from __future__ import annotations

import logging

from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction, by_fields
from spawnsafe._state.logs import copy_of_handler


def _logger(logger: logging.Logger, converter: Converter) -> Reduction:
    is_named = logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger
    if is_named or not converter.is_like_fork:
        return NotImplemented
    handlers = list(map(copy_of_handler, logger.handlers))
    return by_fields(logger, {**vars(logger), "handlers": handlers, "_cache": {}})


registry.register_conversion(logging.Logger, _logger, subclasses=True)
