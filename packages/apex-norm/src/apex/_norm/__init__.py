"""The implementation behind LayerNorm, RMSNorm and GroupNorm. Private."""
