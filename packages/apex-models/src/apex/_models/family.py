"""What the models family declares to core. Needs no PyTorch."""

from pathlib import Path

from apex._core.family import Family
from apex._core.variant import Variant

_PACKING = Path(__file__).parent / "tower" / "packing"
MASK_SPANS = Variant.of(_PACKING / "mask_spans.cu", "PP qqq ii", threads=128)


def sum_uses(dtype: str, is_aligned: bool) -> Variant:
    values = 8 if is_aligned else 1
    return Variant.of(_PACKING / "sum_uses.cu", "PPPP q i", threads=128, T=dtype, N=values)


FAMILY = Family(
    name="models",
    prebuilt=lambda arch: [MASK_SPANS, sum_uses("bf16", True)],
    self_test="apex._models.tower.packing.sequences:self_test",
    extends_fuse="apex._models.fuse:EXTENSION",
)
