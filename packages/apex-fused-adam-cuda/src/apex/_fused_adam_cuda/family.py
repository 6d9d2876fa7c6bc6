"""What this family declares to core. It has no kernels. Needs no PyTorch."""

from apex._core.family import Family

FAMILY = Family(name="fused-adam-cuda", self_test="apex._fused_adam_cuda.self_test:run")
