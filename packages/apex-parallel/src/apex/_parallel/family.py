"""What the parallel family declares to core. It has no kernels. Needs no PyTorch."""

from apex._core.family import Family

FAMILY = Family(name="parallel", self_test="apex._parallel.self_test:run")
