"""Blocks of dense layers: chains and gated MLPs, with or without low-rank adapters."""
