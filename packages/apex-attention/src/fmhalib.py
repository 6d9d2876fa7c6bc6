"""Apex's low-level calls for packed attention, in their forms from before and after March 2022.

`fwd` returns a tensor S, which `bwd` needs and leaves as it is. Its dtype tells the route:

fp32   Our own kernels. It holds the bytes of the result and of their notes.
int32  Flash attention. It holds those of the result, of its log-sum-exp and of the dropout's state.
int64  Any other. It holds the dropout's seed, and `bwd` computes the result again.

Without dropout, the state or the seed is left out.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor

from apex._attention import packed
from apex._attention.varlen import fused, op
from apex._attention.varlen.hopper import route as hopper
from apex._attention.varlen.hopper.launch import Call, Kernels
from apex._core.checks import check_like, refuse
from apex._core.compat import attention


@torch.no_grad()
def fwd(
    qkv: Tensor, cu_seqlens: Tensor, p: float, max_s: int, is_training: bool, *rest: Any
) -> list[Tensor]:
    """Returns [out, S]. `rest` is (is_nl, zero_tensors, generator), or only the generator."""
    if len(rest) not in (1, 3):
        raise TypeError(f"fwd takes 6 or 8 arguments, got {5 + len(rest)}")
    generator, p = rest[-1], p if is_training else 0.0
    kernels = None if p else _our_kernels(qkv, cu_seqlens)
    if kernels is not None:
        (q, k, v), pattern = _for_flash(qkv, cu_seqlens, p, max_s)
        out, notes = Call(kernels, q, k, pattern, None).forward(q, k, v, None, *pattern[:2])
        saved = torch.cat([out.view(-1).view(torch.int32), notes]).view(torch.float32)
        return [packed.without_tail(out, pattern.bounds), saved]
    is_flash = _takes_flash(qkv, cu_seqlens, p)
    if is_flash:
        heads, pattern = _for_flash(qkv, cu_seqlens, p, max_s)
    seed = torch.empty(0, dtype=torch.int64)
    if p and not (is_flash and generator is None):
        device = "cpu" if generator is None else generator.device
        seed = torch.randint(2**62, (1,), generator=generator, device=device).cpu()
    with _seeded(seed, qkv):
        if not is_flash:
            return [_with_graph(qkv, cu_seqlens, p, max_s)[1].detach(), seed]
        out, *others = attention.flash_forward(*heads, pattern)
    # Wide elements copy faster than bytes.
    parts = [out, *others[::-1]] if p else [out, others[0]]
    saved = torch.cat([part.reshape(-1).view(torch.int32) for part in parts])
    return [packed.without_tail(out, pattern.bounds), saved]


def bwd(
    dout: Tensor,
    qkv: Tensor,
    S: Tensor,
    cu_seqlens: Tensor,
    p: float,
    max_s: int,
    zero_tensors: bool = False,
) -> list[Tensor]:
    """Returns [dqkv, S]. `dout` may also be [batch, length, heads, d]."""
    qkv = qkv.detach()
    dout = dout.flatten(0, 1) if dout.dim() == 4 else dout
    check_like("dout", dout, (*qkv.shape[:1], *qkv.shape[2:]), qkv)
    dout = dout.detach().to(qkv.dtype)
    if S.dtype is torch.int64:
        with _seeded(S, qkv):
            qkv, out = _with_graph(qkv, cu_seqlens, p if len(S) else 0.0, max_s)
            return [*torch.autograd.grad(out, qkv, dout), S]
    total, heads, _ = dout.shape
    words = dout.numel() // 2
    if S.dtype is torch.float32:
        inputs, pattern = _for_flash(qkv, cu_seqlens, 0.0, max_s)
        kernels = hopper.kernels_for(qkv, qkv.shape[3], False)
        if kernels is None:
            refuse("S", "what fwd returned for this qkv", S)
        call = Call(kernels, inputs[0], inputs[1], pattern, None)
        check_like("S", S, (words + call.notes_size,), qkv)
        out, dqkv = S[:words].view(qkv.dtype).view(dout.shape), qkv.new_empty(qkv.shape)
        notes = S[words:].clone()  # Kernels count their tasks there, and streams may share S.
        call.backward(dout.resolve_neg(), (*inputs, out, notes), dqkv.unbind(1))
        return [packed.without_tail(dqkv, pattern.bounds), S]
    out, state, sums = S.split([words, len(S) - words - heads * total, heads * total])
    p, state = (p, state.clone()) if len(state) else (0.0, S.new_zeros(4))
    out, sums = out.view(qkv.dtype).view(dout.shape), sums.view(torch.float32).view(heads, total)
    inputs, pattern = _for_flash(qkv, cu_seqlens, p, max_s)
    grads = attention.flash_backward(dout, inputs, (out, sums, state.view(torch.uint64)), pattern)
    return [packed.without_tail(torch.stack(grads, 1), pattern.bounds), S]


fwd_nl = fwd


def bwd_nl(*arguments: Any) -> list[Tensor]:
    """`bwd`, with a third result that is empty. Apex returns a work buffer there."""
    dqkv, saved = bwd(*arguments)
    return [dqkv, saved, dqkv.new_empty(0)]


def _our_kernels(qkv: Tensor, bounds: Tensor) -> Kernels | None:
    if not op.is_launchable(qkv, bounds) or qkv.dim() != 4:
        return None
    q = qkv[:, 0]
    return hopper.find(q, q, q, None, None)


def _takes_flash(qkv: Tensor, bounds: Tensor, p: float) -> bool:
    if not op.is_launchable(qkv, bounds) or qkv.dim() != 4 or p == 1:
        return False
    width = qkv.shape[3]
    fits = attention.flash_width(width) == width
    return fits and attention.has_flash(qkv.device, qkv.dtype, width, p > 0, False)


def _for_flash(
    qkv: Tensor, bounds: Tensor, p: float, max_s: int
) -> tuple[tuple[Tensor, Tensor, Tensor], attention.Pattern]:
    bounds, longest = packed.checked(qkv, bounds, p, max_s)
    width = qkv.shape[3]
    q, k, v = [fused.fitted(x, width) for x in qkv.unbind(1)]
    pattern = attention.Pattern(bounds, bounds, longest, longest, None, None, p, width**-0.5)
    return (q, k, v), pattern


def _with_graph(qkv: Tensor, bounds: Tensor, p: float, max_s: int) -> tuple[Tensor, Tensor]:
    """A leaf and its result. Both passes use this, since PyTorch's choice of kernel, and so of
    what a seed drops, depends on autocast and on whether a gradient is needed.
    """
    with torch.enable_grad(), torch.autocast(qkv.device.type, enabled=False):
        leaf = qkv.detach().requires_grad_()
        return leaf, packed.attention(leaf, bounds, p, max_s)


@contextlib.contextmanager
def _seeded(seed: Tensor, x: Tensor) -> Iterator[None]:
    """Lend the generator of the device of `x` to a seed, if there is one."""
    if not len(seed):
        yield
        return
    generator = (
        torch.cuda.default_generators[x.get_device()] if x.is_cuda else torch.default_generator
    )
    before = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(before)
