import pytest
import torch

from apex._core.gpu import get_gpu
from tests.core.toys import scale, statistics_variant
from tests.support.numerics import assert_accurate, misaligned


@pytest.mark.parametrize("offset", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_match_pytorch_on_every_value(kernel_device, dtype, offset):
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(kernel_device)
    wide = scale(misaligned(narrow, offset), torch.empty_like(narrow, dtype=torch.float32))
    torch.testing.assert_close(wide, narrow.float(), rtol=0, atol=0, equal_nan=True)

    ties = (wide[:-1] / 2 + wide[1:] / 2).repeat(8)[: 2**16]
    for values in ties, ties * 1.0001:
        rounded = scale(misaligned(values, offset), torch.empty_like(narrow))
        torch.testing.assert_close(rounded, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "threads, row_threads, cluster",
    [(128, 4, 1), (128, 32, 1), (192, 96, 1), (1024, 1024, 1), (384, 384, 1), (256, 256, 8)],
)
def test_row_reducer(kernel_device, threads, row_threads, cluster):
    x = torch.randn(16 * threads, device=kernel_device).view(-1, row_threads * cluster)
    gpu = get_gpu(x.get_device())
    if cluster > 1 and not gpu.has_clusters:
        pytest.skip("needs clusters")
    out = x.new_empty(*x.shape, 3)
    kernel = gpu.load(statistics_variant(threads, row_threads, cluster))
    kernel.launch(16, x.data_ptr(), out.data_ptr())

    exact = x.double()
    centred = exact - exact.mean(1, keepdim=True)
    for column, expected in enumerate([exact.sum(1), exact.amax(1), centred.square().sum(1)]):
        assert_accurate(out[:, 0, column], expected)
    assert torch.equal(out, out[:, :1].expand_as(out))
    assert (kernel.resident_clusters(cluster) if cluster > 1 else kernel.resident_blocks) > 0
