"""What the amp family declares to core. It has no kernels. Needs no PyTorch."""

from apex._core.family import Family

FAMILY = Family(name="amp", self_test="apex._amp.self_test:run")
