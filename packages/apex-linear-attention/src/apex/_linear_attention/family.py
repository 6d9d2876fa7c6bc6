"""What the linear attention family declares to core. Needs no PyTorch."""

from apex._core.family import Family

FAMILY = Family(name="linear-attention", operators=())
