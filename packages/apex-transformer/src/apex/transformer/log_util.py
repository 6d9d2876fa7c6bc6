"""The loggers under `apex`."""

from __future__ import annotations

import logging

__all__ = ["get_transformer_logger", "set_logging_level"]


def get_transformer_logger(name: str) -> logging.Logger:
    """The logger of the package that the module `name` is in."""
    return logging.getLogger(name.rpartition(".")[0] or name)


def set_logging_level(verbosity: int | str) -> None:
    logging.getLogger("apex").setLevel(verbosity)
