from pathlib import Path

from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._core.variant import Variant

SOURCE = Path(__file__).with_name("swish.cu")


class Forward:
    def __init__(self, options, needs, x, dy=None):
        constants = {"T": type_name(x.dtype), "BACKWARD": dy is not None}
        variant = Variant.of(SOURCE, "PPP q f", threads=256, **constants)
        self.kernel, self.beta = get_gpu(x.get_device()).load(variant), options.beta

    def run(self, x, dy=None):
        x, out, count = x.contiguous(), x.new_empty(x.shape), x.numel()
        pointers = x.data_ptr(), pointer(dy), out.data_ptr()
        self.kernel.launch(ceil_div(count, 256), *pointers, count, self.beta)
        return (out,)


class Backward(Forward):
    def __init__(self, options, needs, dy, x):
        super().__init__(options, needs, x, dy)

    def run(self, dy, x):
        return super().run(x, dy.contiguous())
