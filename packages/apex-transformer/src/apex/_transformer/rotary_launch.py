"""The launcher of rotary embedding. Arguments have been validated; any strides are taken."""

from __future__ import annotations

from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name, widest_vector
from apex._transformer import plans
from apex._transformer.checks import require_indexable


def allocate(x: Tensor, inner_major: bool) -> Tensor:
    if not inner_major:
        return x.new_empty(x.shape)
    _, positions, inners, heads, channels = x.shape
    token = heads * channels
    strides = (inners * positions * token, token, positions * token, channels, 1)
    return x.new_empty_strided(x.shape, strides)


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    inner_cos: Tensor | None,
    inner_sin: Tensor | None,
    starts: Tensor | None,
    transpose: bool,
    inner_major: bool,
) -> Tensor:
    """Rotate x[outer, position, inner, head, channel] by tables of shape [rows, width].

    Without `sin`, `cos` holds angles. The inner tables rotate the next `width` channels by
    `inner`. `starts` (int32) cuts the positions into sequences that each count from 0.
    `transpose` gives the gradient. `inner_major` swaps position and inner in the result's memory.
    """
    outer, positions, inners, heads, channels = x.shape
    require_indexable("positions, heads or channels", max(x.shape))
    dtypes = type_name(x.dtype), type_name(cos.dtype)
    if x.stride(4) != 1:
        x = x.contiguous()
    tables = [None if t is None else t.contiguous() for t in (cos, sin, inner_cos, inner_sin)]
    starts = None if starts is None else starts.contiguous()
    # The stride of a dimension of size 1 is arbitrary, and must not narrow the vectors.
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape[:4], x.stride())]
    half = cos.shape[1] // 2
    lengths = half | channels | strides[0] | strides[1] | strides[2] | strides[3]
    vector = widest_vector(16 // x.element_size(), lengths, x, *tables)
    kernel = get_gpu(x.get_device()).load(plans.rotary(*dtypes, sin is None, vector))

    y = allocate(x, inner_major)
    slots = (channels - (half if inner_cos is None else 2 * half)) // vector
    threads = outer * positions * inners * ceil_div(heads, plans.ROTARY_HEADS) * slots
    kernel.launch(
        ceil_div(threads, kernel.variant.threads), x.data_ptr(), y.data_ptr(),
        *map(pointer, tables), pointer(starts), *strides, *y.stride()[:4], threads, cos.shape[0],
        positions, inners, heads, slots, half, 0 if starts is None else len(starts) - 1, transpose,
    )  # fmt: skip
    return y
