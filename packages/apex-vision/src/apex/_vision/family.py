"""What the vision family declares to core. Needs no PyTorch."""

from apex._core.family import Family
from apex._vision.focal_loss import plans

FAMILY = Family(
    name="vision", prebuilt=plans.prebuilt, operators=("apex._vision.focal_loss.op:focal_loss",)
)
