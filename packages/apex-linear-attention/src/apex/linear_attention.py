"""The gated delta rule, and the other steps of a layer that is built on it."""

from apex._linear_attention.conv.op import causal_conv1d
from apex._linear_attention.delta.op import gated_delta_rule, gated_delta_rule_is_fused
from apex._linear_attention.gated_norm.op import gated_rms_norm
from apex._linear_attention.gates.op import delta_gates

__all__ = [
    "causal_conv1d",
    "delta_gates",
    "gated_delta_rule",
    "gated_delta_rule_is_fused",
    "gated_rms_norm",
]
