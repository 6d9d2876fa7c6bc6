"""What the sparsity family declares to core. It has no kernels. Needs no PyTorch."""

from apex._core.family import Family

FAMILY = Family(name="sparsity", self_test="apex._sparsity.self_test:run")
