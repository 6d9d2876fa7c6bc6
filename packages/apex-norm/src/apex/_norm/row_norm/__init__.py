"""LayerNorm and RMSNorm, which normalize each row of a matrix."""
