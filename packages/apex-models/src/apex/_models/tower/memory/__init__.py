"""Keeps for backward what fits into memory, and recomputes the rest."""
