"""What the dense family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family, Guards
from apex._core.settings import Choice
from apex._core.variant import ITEM_SIZES, Variant
from apex._dense.activations import GELU_TANH, NONE, RELU, SILU
from apex._dense.steps import plans

FORWARD_PATH = Choice("APEX_DENSE_FORWARD", ("auto", "epilogue", "hopper", "plain"))
BACKWARD_PATH = Choice("APEX_DENSE_BACKWARD", FORWARD_PATH.words)
_BLOCKS = ("dense_gelu_dense", "dense", "mlp", "swiglu", "lora", "projections")


def _prebuilt(arch: int) -> Iterator[Variant]:
    for dtype, size in ITEM_SIZES.items():
        vec = 16 // size
        # In fp32 only the GELU pair is built ahead, which the doctor runs.
        for activation in (GELU_TANH, RELU) if size == 2 else (GELU_TANH,):
            yield plans.activation_forward(dtype, vec, activation).variant
            yield plans.activation_backward(dtype, vec, activation).variant
        yield plans.activation_backward(dtype, vec, NONE).variant
        yield plans.bias_gradient(dtype)
        if size == 4:
            yield plans.cast_parameters(dtype, dtype)
        else:
            yield plans.gate_forward(dtype, vec, SILU).variant
            yield plans.gate_backward(dtype, vec, SILU).variant
            yield plans.apply_mask(dtype, vec).variant
            for source in ("f32", dtype):
                yield plans.cast_parameters(source, dtype)
            for nested in (False, True):
                yield plans.decode_four_bit(dtype, dtype, nested)


FAMILY = Family(
    name="fused-dense",
    # The epilogues of GELU and its gradient. An older library accepts their attributes too.
    guards=Guards(cublaslt_toolkit="11.4", cublaslt_library="11.6"),
    prebuilt=_prebuilt,
    operators=(
        *(f"apex._dense.block.op:{name}" for name in _BLOCKS),
        "apex._dense.gate.op:gate",
        "apex._dense.experts.op:experts",
    ),
    settings=(FORWARD_PATH, BACKWARD_PATH),
)
