"""What the attention family declares to core. Needs no PyTorch."""

from apex._attention.adam_swa import plans
from apex._core.family import Family

FAMILY = Family(
    name="attention", prebuilt=plans.prebuilt, self_test="apex._attention.self_test:run"
)
