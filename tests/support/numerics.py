"""The tolerance rule, and awkward tensors to apply it to."""

import torch

FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_accurate(actual, exact, peer=None, *, ulps=None):
    """Compare `actual` with the fp64 result `exact`, element by element.

    Allowed: one rounding of each element to its dtype, plus `ulps` fp32 roundings of the largest
    element (default 16), plus twice the worst error of `peer`, PyTorch's result in that dtype.
    """
    assert exact.dtype == torch.float64
    assert actual.shape == exact.shape, f"shape {actual.shape}, expected {exact.shape}"
    if exact.numel() == 0:
        return
    info = torch.finfo(actual.dtype)
    actual, exact = actual.detach().double(), exact.detach().to(actual.device)
    finite = exact.isfinite()
    arithmetic = min(info.eps, torch.finfo(torch.float32).eps) * (16 if ulps is None else ulps)
    slack = arithmetic * exact.where(finite, exact.new_zeros(())).abs().max().item()
    if peer is not None:
        errors = (peer.detach().to(exact) - exact).abs()
        slack += 2 * errors.nan_to_num(0.0, 0.0, 0.0).max().item()
    floor = info.tiny * info.eps
    torch.testing.assert_close(actual, exact, rtol=info.eps / 2, atol=slack + floor, equal_nan=True)


def misaligned(tensor, offset=1):
    """A contiguous copy that starts `offset` elements into its storage."""
    storage = tensor.new_empty(tensor.numel() + offset)
    return storage[offset:].view(tensor.shape).copy_(tensor.detach())


def strided(tensor):
    """A copy with a gap after every element."""
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor.detach())


def transposed(tensor):
    """A dense copy whose dimensions lie in reverse order."""
    order = list(reversed(range(tensor.dim())))
    return tensor.detach().permute(order).contiguous().permute(order)


LAYOUTS = {
    "contiguous": lambda tensor: tensor.detach().clone(),
    "misaligned": misaligned,
    "strided": strided,
    "transposed": transposed,
}
