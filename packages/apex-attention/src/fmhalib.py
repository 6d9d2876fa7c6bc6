"""Apex's low-level calls for packed attention, in their forms from before and after March 2022.

`fwd` returns a tensor S, which `bwd` needs and leaves as it is. Under flash attention it holds the
bytes of the result, of its log-sum-exp and of the dropout's state. Elsewhere it holds the dropout's
seed, and `bwd` computes the result again. Without dropout, the state or the seed is left out.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor

from apex._attention import packed
from apex._core.checks import check_like
from apex._core.compat.attention import takes_flash


@torch.no_grad()
def fwd(
    qkv: Tensor, cu_seqlens: Tensor, p: float, max_s: int, is_training: bool, *rest: Any
) -> list[Tensor]:
    """Returns [out, S]. `rest` is (is_nl, zero_tensors, generator), or only the generator."""
    if len(rest) not in (1, 3):
        raise TypeError(f"fwd takes 6 or 8 arguments, got {5 + len(rest)}")
    zero_tensors, generator = len(rest) == 3 and rest[1], rest[-1]
    qkv, bounds = packed.checked(qkv, cu_seqlens)
    p, is_flash = p if is_training else 0.0, takes_flash(qkv)
    seed = torch.empty(0, dtype=torch.int64)
    if p and not (is_flash and generator is None):
        device = "cpu" if generator is None else generator.device
        seed = torch.randint(2**62, (1,), generator=generator, device=device).cpu()
    with _seeded(seed, qkv):
        if not is_flash:
            return [_with_graph(qkv, bounds, p, max_s)[1].detach(), seed]
        out, *others = packed.flash(qkv, bounds, p, int(max_s))
    # Wide elements copy faster than bytes.
    parts = [out, *others[::-1]] if p else [out, others[0]]
    saved = torch.cat([part.reshape(-1).view(torch.int32) for part in parts])
    return [packed.without_tail(out, bounds) if zero_tensors else out, saved]


def bwd(
    dout: Tensor,
    qkv: Tensor,
    S: Tensor,
    cu_seqlens: Tensor,
    p: float,
    max_s: int,
    zero_tensors: bool = False,
) -> list[Tensor]:
    """Returns [dqkv, S]."""
    qkv, bounds = packed.checked(qkv.detach(), cu_seqlens)
    check_like("dout", dout, qkv[:, 0].shape, qkv)
    dout = dout.detach().to(qkv.dtype)
    if not takes_flash(qkv):
        with _seeded(S, qkv):
            qkv, out = _with_graph(qkv, bounds, p if len(S) else 0.0, max_s)
            return [*torch.autograd.grad(out, qkv, dout), S]
    total, heads, _ = dout.shape
    words = dout.numel() // 2
    out, state, sums = S.split([words, len(S) - words - heads * total, heads * total])
    p, state = (p, state.clone()) if len(state) else (0.0, S.new_zeros(4))
    results = out.view(qkv.dtype).view(dout.shape), sums.view(torch.float32).view(heads, total)
    dqkv = packed.flash_gradient(
        dout, qkv, bounds, p, int(max_s), *results, state.view(torch.uint64)
    )
    return [packed.without_tail(dqkv, bounds) if zero_tensors else dqkv, S]


fwd_nl = fwd


def bwd_nl(*arguments: Any) -> list[Tensor]:
    """`bwd`, with a third result that is empty. Apex returns a work buffer there."""
    dqkv, saved = bwd(*arguments)
    return [dqkv, saved, dqkv.new_empty(0)]


def _with_graph(qkv: Tensor, bounds: Tensor, p: float, max_s: int) -> tuple[Tensor, Tensor]:
    """A leaf and its result. Both passes use this, since PyTorch's choice of kernel, and so of
    what a seed drops, depends on autocast and on whether a gradient is needed.
    """
    with torch.enable_grad(), torch.autocast(qkv.device.type, enabled=False):
        leaf = qkv.detach().requires_grad_()
        return leaf, packed.attention(leaf, bounds, p, int(max_s), zero_tail=True)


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
