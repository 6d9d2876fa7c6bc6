"""Rotary embedding of queries and keys together, after their norms."""
