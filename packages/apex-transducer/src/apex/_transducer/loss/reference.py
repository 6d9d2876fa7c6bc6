"""The loss in PyTorch, one diagonal of the lattice at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._core.ranges import in_range
from apex._core.tensors import compute_type
from apex._transducer.cells import Cells

# It stands for log(0), which would make derivatives NaN.
_NEVER = -1e30


class Options(NamedTuple):
    blank: int
    frames: int = 0  # The most of an utterance. For a padded batch, `check` fills it in.
    dtype: torch.dtype | None = None  # Of the loss. By default it is that of x.
    logits: bool = True  # Otherwise x holds log-probabilities.


def _scores(options: Options, x: Tensor, label: Tensor, *lengths: Any) -> tuple[Tensor, ...]:
    """Each cell's log-probabilities of a blank and of its label, and its log-sum-exp."""
    f_len, y_len, ends = lengths
    steps, classes = label.shape[1] + 1, x.shape[-1]
    f_len = in_range("f_len", f_len, 1, options.frames)
    y_len = in_range("y_len", y_len, 0, steps - 1)
    cells = Cells(f_len, y_len.long() + 1, ends, options.frames, steps, x.shape[0])
    label = pad(label.long(), (0, 1))
    label = label.masked_fill(torch.arange(steps, device=x.device) >= y_len[:, None], 0)
    label = in_range("label", label, 0, classes - 1)

    cols = torch.stack((torch.full_like(label, options.blank), label), 2)[:, None]
    cols = cols.expand(-1, options.frames, -1, -1)
    cols = cols if ends is None else cells.pack(cols, 0)
    used = cells.inside if ends is None else cells.cell_of_rows() >= 0
    wide = x.to(compute_type(x.dtype)).masked_fill(~used[..., None], 0)
    log_sums = wide.logsumexp(-1, keepdim=True) if options.logits else wide[..., :1].new_zeros(())
    scores = (wide.gather(-1, cols) - log_sums).clamp(min=_NEVER)
    found = cells.unpack(torch.cat((scores, log_sums.expand(*used.shape, 1)), -1))
    return found.unbind(3)


def _sweep(down: Tensor, across: Tensor) -> Tensor:
    """s[t, u] = (s[t - 1, u] + down[t, u]) ⊕ (s[t, u - 1] + across[t, u]), from s[-1, 0] = 0."""
    batch, frames, steps = down.shape
    u = torch.arange(steps, device=down.device)
    t = torch.arange(frames + steps - 1, device=down.device)[:, None] - u
    rows = t.clamp(0, frames - 1).expand(batch, -1, -1)
    sums = down.new_zeros(batch, steps).masked_fill(u > 0, _NEVER)
    diagonals: list[Tensor] = []
    for vertical, horizontal in zip(
        down.gather(1, rows).unbind(1), across.gather(1, rows).unbind(1)
    ):
        left = pad(sums, (1, 0), value=_NEVER)[:, :-1] + horizontal if diagonals else sums + _NEVER
        sums = torch.stack((sums + vertical, left)).logsumexp(0)
        diagonals.append(sums)
    diagonal = torch.arange(frames, device=down.device)[:, None] + u
    return torch.stack(diagonals, 1).gather(1, diagonal.expand(batch, -1, -1))


def _mirror(values: Tensor, f_len: Tensor, y_len: Tensor) -> Tensor:
    """Reverse both axes of each utterance's lattice."""
    _, frames, steps = values.shape
    t = (f_len.long()[:, None] - 1 - torch.arange(frames, device=values.device)) % frames
    u = (y_len.long()[:, None] - torch.arange(steps, device=values.device)) % steps
    values = values.gather(1, t[:, :, None].expand(values.shape))
    return values.gather(2, u[:, None].expand(values.shape))


def _beta(blanks: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor) -> Tensor:
    mirrored = _sweep(_mirror(blanks, f_len, y_len), _mirror(labels, f_len, y_len))
    return _mirror(mirrored, f_len, y_len)


def reference(options: Options, x: Tensor, label: Tensor, *lengths: Any) -> Tensor:
    blanks, labels, _ = _scores(options, x, label, *lengths)
    loss = -_beta(blanks, labels, *lengths[:2])[:, 0, 0]
    return loss.masked_fill(loss > -_NEVER / 2, math.inf).to(options.dtype or x.dtype)


def extras(options: Options, needs: Any, x: Tensor, label: Tensor, *lengths: Any) -> Any:
    """Alpha, beta and the log-sum-exps, of which the padding is undefined."""
    blanks, labels, log_sums = _scores(options, x, label, *lengths)
    alpha = _sweep(pad(blanks, (0, 0, 1, 0))[:, :-1], pad(labels, (1, 0))[:, :, :-1])
    beta = _beta(blanks, labels, *lengths[:2])
    return alpha, beta, log_sums.contiguous() if options.logits else None
