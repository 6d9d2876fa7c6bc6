"""What the models family declares to core. Needs no PyTorch."""

from pathlib import Path

from apex._core.family import Family
from apex._core.variant import Variant

MASK_SPANS = Variant.of(
    Path(__file__).parent / "tower" / "packing" / "mask_spans.cu", "PP qqq ii", threads=128
)

FAMILY = Family(
    name="models",
    prebuilt=lambda arch: [MASK_SPANS],
    self_test="apex._models.tower.packing.sequences:self_test",
    extends_fuse="apex._models.fuse:EXTENSION",
)
