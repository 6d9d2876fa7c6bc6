"""Dense layers, a GELU pair and SwiGLU."""

from apex.fused_dense.fused_dense import (
    DenseNoBiasFunc,
    FusedDense,
    FusedDenseFunc,
    FusedDenseGeluDense,
    FusedDenseGeluDenseFunc,
    dense_no_bias_function,
    fused_dense_function,
    fused_dense_gelu_dense_function,
)
from apex.fused_dense.swiglu import FusedSwiGLU, fused_swiglu_function, silu_gate

__all__ = [
    "DenseNoBiasFunc",
    "FusedDense",
    "FusedDenseFunc",
    "FusedDenseGeluDense",
    "FusedDenseGeluDenseFunc",
    "FusedSwiGLU",
    "dense_no_bias_function",
    "fused_dense_function",
    "fused_dense_gelu_dense_function",
    "fused_swiglu_function",
    "silu_gate",
]
