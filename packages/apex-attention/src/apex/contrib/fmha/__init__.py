"""Attention over sequences of different lengths, packed without padding."""

from apex.contrib.fmha.fmha import FMHAFun

__all__ = ["FMHAFun"]
