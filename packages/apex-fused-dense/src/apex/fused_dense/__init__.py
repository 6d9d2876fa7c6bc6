"""Dense layers, a GELU pair, gated MLPs and LoRA."""

from apex._dense.four_bit import FourBitWeight, NestedScales
from apex._dense.fp8.weight import Fp8Weight
from apex.fused_dense.experts import fused_experts
from apex.fused_dense.feed_forward import fused_feed_forward
from apex.fused_dense.fused_dense import (
    DenseNoBiasFunc,
    FusedDense,
    FusedDenseFunc,
    FusedDenseGeluDense,
    FusedDenseGeluDenseFunc,
    dense_no_bias_function,
    fused_dense_function,
    fused_dense_gelu_dense_function,
    fused_dense_gelu_function,
)
from apex.fused_dense.lora import lora_gated_mlp, lora_linear
from apex.fused_dense.projections import fused_projections
from apex.fused_dense.swiglu import (
    FusedSwiGLU,
    fused_swiglu_function,
    gated_activation,
    gated_mlp,
    silu_gate,
)

__all__ = [
    "DenseNoBiasFunc",
    "FourBitWeight",
    "Fp8Weight",
    "FusedDense",
    "FusedDenseFunc",
    "FusedDenseGeluDense",
    "FusedDenseGeluDenseFunc",
    "FusedSwiGLU",
    "NestedScales",
    "dense_no_bias_function",
    "fused_dense_function",
    "fused_dense_gelu_dense_function",
    "fused_dense_gelu_function",
    "fused_experts",
    "fused_feed_forward",
    "fused_projections",
    "fused_swiglu_function",
    "gated_activation",
    "gated_mlp",
    "lora_gated_mlp",
    "lora_linear",
    "silu_gate",
]
