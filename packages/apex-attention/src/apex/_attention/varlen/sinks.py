"""The two steps that give flash attention a sink, each on a kernel and in PyTorch.

Results are [tokens, heads, width] as flash attention takes them. The log-sum-exps are
[heads, tokens] and the sinks [heads], both contiguous fp32.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from apex._attention.varlen import plans
from apex._core.dispatch import Operation
from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import ceil_div, type_name


@functools.lru_cache(maxsize=None)
def _load(gpu: Gpu, backward: bool, dtype: torch.dtype) -> Kernel:
    return gpu.load(plans.sinks(backward, type_name(dtype)))


def _launch(backward: bool, out: Tensor, others: tuple[Tensor, ...], *strides: int) -> None:
    blocks = ceil_div(out.shape[0] * out.shape[1] * plans.SINK_LANES, plans.SINK_THREADS)
    pointers = map(Tensor.data_ptr, (out, *others))
    kernel = _load(get_gpu(out.get_device()), backward, out.dtype)
    kernel.launch(blocks, *pointers, *out.stride()[:2], *out.shape, *strides)


def _drain(out: Tensor, sums: Tensor, sinks: Tensor) -> None:
    _launch(False, out, (sums, sinks))


def _drain_reference(out: Tensor, sums: Tensor, sinks: Tensor) -> None:
    sinks = sinks.clamp(min=-3e38)
    out.mul_((sums - sinks[:, None]).sigmoid().t()[..., None])
    sums.copy_(torch.logaddexp(sums, sinks[:, None]))


def _terms(out: Tensor, sums: Tensor, sinks: Tensor, dout: Tensor) -> Tensor:
    terms = torch.empty_like(sums)
    _launch(True, out, (sums, sinks, dout, terms), *dout.stride()[:2])
    return terms


def _terms_reference(out: Tensor, sums: Tensor, sinks: Tensor, dout: Tensor) -> Tensor:
    return -(sinks[:, None] - sums).exp() * (dout.float() * out).sum(-1).t()


# Turns the results and log-sum-exps without a sink into those with it, in place.
DRAIN = Operation("sinks_forward", _drain, _drain_reference)
# From those: each token's term in the gradient of each sink.
TERMS = Operation("sinks_backward", _terms, _terms_reference)
