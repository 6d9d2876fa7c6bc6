"""The gate of a gated MLP, on its own."""
