"""Apex's transducer modules.

An utterance b has a cell for each frame t < T_b and step u < U_b, where U_b is its labels plus one.
A packed tensor holds only the cells, as rows: (b, t, u) is at `batch_offset[b - 1] + t * U_b + u`,
and `batch_offset` is the inclusive running sum of T_b * U_b.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core import modes
from apex._core.draws import draw_seed
from apex._core.tensors import compute_type
from apex._transducer.joint.op import joint, run_with_mask
from apex._transducer.loss.op import loss

__all__ = ["TransducerJoint", "TransducerLoss"]


class TransducerJoint(torch.nn.Module):
    """`h[b, t, u] = dropout(relu(f[b, t] + g[b, u]))`, where both functions are optional.

    With `probe_mask` and either of them, each masked call appends its uint8 mask to the list
    `mask_probe`. `opt` and `fwd_tile_size` choose kernels in Apex, and have no effect here.
    """

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        self.pack_output, self.relu, self.dropout = pack_output, relu, dropout
        self.opt, self.fwd_tile_size, self.dropout_prob = opt, fwd_tile_size, dropout_prob
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        batch_offset: Tensor | None = None,
        packed_batch: int | Tensor = 0,
    ) -> Tensor:
        """Join f [B, T, H] and g [B, U, H] into [B, T, U, H], with -1 in the padding.

        With `pack_output` the result is [packed_batch, H]. Lengths or offsets that do not fit
        are an error.
        """
        rows = int(packed_batch) if self.pack_output else 0
        if self.pack_output and (batch_offset is None or rows == 0):
            raise ValueError("pack_output=True needs both batch_offset and packed_batch")
        if f.dtype != g.dtype and modes.autocast_dtype(f) is not None:
            dtype = torch.promote_types(f.dtype, g.dtype)
            f, g = f.to(dtype), g.to(dtype)
        drops = self.dropout and self.training
        options = (bool(self.relu), float(self.dropout_prob) if drops else 0.0, rows)
        ends = batch_offset if self.pack_output else None
        inputs = (f, g, f_len, g_len, ends, draw_seed(options[1], f))
        if self.mask_probe is not None and (self.relu or drops):
            self.mask_probe.append(run_with_mask(options, inputs)[1])
        h: Tensor = joint(options, *inputs)
        return h


class TransducerLoss(torch.nn.Module):
    """Minus the log of the probability of each utterance's labels, summed over all alignments.

    `fuse_softmax_backward` and `opt` choose kernels in Apex, and have no effect here.
    """

    def __init__(
        self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False
    ) -> None:
        super().__init__()
        self.fuse_softmax_backward, self.opt = fuse_softmax_backward, opt
        self.packed_input = packed_input

    def forward(
        self,
        x: Tensor,
        label: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        blank_idx: int,
        batch_offset: Tensor | None = None,
        max_f_len: int | Tensor | None = None,
        debug_list: list[Any] | None = None,
    ) -> Tensor:
        """The [B] losses of the logits x, [B, T, U, V] or packed [N, V], and `label` [B, U - 1].

        They have the dtype of x, or fp32 under autocast. Lengths, offsets or labels that do
        not fit are an error. An empty `debug_list` receives alpha and beta, [B, T, U].
        """
        frames, ends = 0, None
        if self.packed_input:
            if batch_offset is None or max_f_len is None:
                raise ValueError("packed_input=True needs both batch_offset and max_f_len")
            frames, ends = int(max_f_len), batch_offset
        dtype = None if modes.autocast_dtype(x) is None else compute_type(x.dtype)
        options, inputs = (int(blank_idx), frames, dtype), (x, label, f_len, y_len, ends)
        if debug_list is not None and not debug_list:
            debug_list += loss.forward(loss.checked(options, inputs), (None,) * 5, inputs)[1:3]
        losses: Tensor = loss(options, *inputs)
        return losses
