"""The gated delta rule, and the other steps of a layer that is built on it."""

from apex._linear_attention.delta.op import gated_delta_rule

__all__ = ["gated_delta_rule"]
