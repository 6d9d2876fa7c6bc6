"""What the attention family declares to core. Needs no PyTorch."""

from apex._attention.adam_swa import plans as adam_swa
from apex._attention.varlen import plans as varlen
from apex._attention.varlen.hopper import plans as hopper
from apex._core.family import Family

FAMILY = Family(
    name="attention",
    prebuilt=lambda arch: (*adam_swa.prebuilt(arch), *varlen.prebuilt(arch)),
    self_test="apex._attention.self_test:run",
    settings=(hopper.PATH,),
)
