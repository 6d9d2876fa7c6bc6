"""The fused operations of Apex's transformer package. Its parallelism modules are not provided."""

from apex.transformer import enums, functional
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__all__ = ["AttnMaskType", "AttnType", "LayerType", "enums", "functional"]
