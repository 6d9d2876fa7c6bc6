"""The implementation behind the dense layers, MLP and SwiGLU. Private."""
