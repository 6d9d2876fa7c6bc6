"""The kernels that take both of an adapter's products with a gradient, against fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._core import gpu
from apex._dense.adapters import plans
from apex._dense.steps.planned import Routine

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def check(device, rows, widths, rank, dtype=BF16, gradient=F32):
    if device.type == "cuda" and gpu.get_gpu(0).arch < plans.OLDEST_ARCH:
        pytest.skip("needs compute capability 8.0")
    low = torch.randn(rows, len(widths) * rank).to(device, dtype)
    dzs = [torch.randn(rows, width).to(low) for width in widths]
    bs = [torch.randn(width, rank).to(low) for width in widths]

    def statement(steps, options, needs, low, *others):
        lows = [steps.columns(low, rank * place, rank) for place in range(len(widths))]
        parts = list(zip(others, others[len(widths) :], lows))
        dlow, gradients = steps.through_b(parts, 0.25, gradient)
        return [dlow, *gradients]

    dlow, *gradients = Routine(statement, None, None, low, *dzs, *bs).run(low, *dzs, *bs)
    pairs = [(dlow, torch.cat([dz.double() @ b.double() / 4 for dz, b in zip(dzs, bs)], 1))]
    pairs += zip(
        gradients, [dz.double().t() @ x for dz, x in zip(dzs, low.double().split(rank, 1))]
    )
    assert dlow.dtype is dtype and {each.dtype for each in gradients} == {gradient}
    for found, exact in pairs:
        rounding, noise = torch.finfo(found.dtype).eps, 1e-5 * float(exact.abs().max())
        torch.testing.assert_close(found.double(), exact, rtol=rounding, atol=noise)


@given(data=st.data())
def test_random_sizes(kernel_device, data):
    most = 3000 if kernel_device.type == "cuda" else 300
    widths = data.draw(st.lists(st.integers(1, most // 8), min_size=1, max_size=3))
    check(kernel_device, data.draw(st.integers(1, most)), [8 * width for width in widths], 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rank, dtype, gradient", [(16, BF16, BF16), (24, F16, F32), (32, BF16, F32)]
)
def test_other_ranks_and_dtypes(kernel_device, rank, dtype, gradient):
    check(kernel_device, 333, (520, 8, 1288), rank, dtype, gradient)
