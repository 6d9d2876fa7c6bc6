"""Apex's low-level transducer joint, without autograd. `opt` and `tile_size` have no effect."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._core.checks import check_floating, refuse
from apex._core.draws import draw_seed
from apex._transducer.cells import fitting
from apex._transducer.joint.op import check_lengths, joint, run_with_mask
from apex._transducer.joint.reference import Options

__all__ = ["backward", "forward"]


def forward(
    f: Tensor,
    g: Tensor,
    f_len: Tensor,
    g_len: Tensor,
    batch_offset: Tensor,
    packed_batch: int,
    opt: int,
    pack_output: bool,
    relu: bool,
    dropout: bool,
    dropout_prob: float,
    tile_size: int,
) -> list[Tensor]:
    """[h], or with `relu` or `dropout` [h, its uint8 mask]."""
    rows, ends = (int(packed_batch), batch_offset) if pack_output else (0, None)
    options = Options(bool(relu), float(dropout_prob) if dropout else 0.0, rows)
    inputs = (f, g, f_len, g_len, ends, draw_seed(options.dropout, f))
    if relu or dropout:
        return run_with_mask(options, inputs)
    return [joint.forward(joint.checked(options, inputs), (None,) * 6, inputs)[0]]


def backward(
    grads: Sequence[Tensor],
    f_len: Tensor,
    g_len: Tensor,
    batch_offset: Tensor,
    max_f_len: int,
    max_g_len: int,
    pack_output: bool,
    scale: float,
) -> list[Tensor]:
    """[df, dg] from [dh], or from [dh, mask], in which case they are multiplied by `scale`."""
    dh, frames, steps = grads[0].detach(), int(max_f_len), int(max_g_len)
    batch, ends = f_len.numel(), batch_offset if pack_output else None
    if pack_output:
        check_floating("a packed gradient", dh, "rows", "width")
    elif dh.shape[:-1] != (batch, frames, steps) or not dh.is_floating_point():
        refuse("the gradient", f"floating-point of shape [{batch}, {frames}, {steps}, width]", dh)
    check_lengths(batch, dh, f_len, g_len, ends)
    f_len, g_len, ends = fitting(f_len, g_len, ends, frames, steps, dh.shape[0])
    if len(grads) > 1:
        if grads[1].shape != dh.shape or grads[1].device != dh.device:
            refuse("the mask", f"of shape {tuple(dh.shape)} on {dh.device}", grads[1])
        dh = dh.masked_fill(grads[1] == 0, 0)
    scale = float(scale) if len(grads) > 1 else 1.0
    options = Options(rows=dh.shape[0], frames=frames, steps=steps, scale=scale)
    needs = (dh.dtype, dh.dtype, None, None, None, None)
    return list(joint.backward(options, needs, (dh, f_len, g_len, ends, None))[:2])
