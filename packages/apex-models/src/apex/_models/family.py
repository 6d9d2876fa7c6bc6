"""What the models family declares to core. It has no kernels. Needs no PyTorch."""

from apex._core.family import Family

FAMILY = Family(
    name="models", swaps="apex._models.fuse:choose", completes_fuse="apex._models.fuse:fuse"
)
