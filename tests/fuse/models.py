"""Modules written the way Llama-style models write them, and near misses."""

import torch
from torch import nn


class LlamaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.variance_epsilon = 1e-2

    def forward(self, states):
        dtype = states.dtype
        states = states.to(torch.float32)
        square = states.pow(2).mean(-1, keepdim=True)
        return self.weight * (states * torch.rsqrt(square + self.variance_epsilon)).to(dtype)


class LateRoundingNorm(LlamaNorm):
    def forward(self, states):
        wide = states.to(torch.float32)
        square = wide.pow(2).mean(-1, keepdim=True)
        return (self.weight * (wide * torch.rsqrt(square + self.variance_epsilon))).to(states.dtype)


class OffsetRMSNorm(LlamaNorm):
    def forward(self, states):
        wide = states.to(torch.float32)
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return (2 + self.weight) * (wide * scale).to(states.dtype)


class OverwritingRMSNorm(LlamaNorm):
    """It changes an fp32 input, but a trace shows `*=` as `*`."""

    def forward(self, states):
        wide = states.to(torch.float32)
        wide *= torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight * wide.to(states.dtype)


class ChannelLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class BranchingLayerNorm(nn.LayerNorm):
    """A trace would take the last line alone."""

    def forward(self, x):
        if isinstance(x, torch.Tensor):
            x = 2 * x
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RecordingLayerNorm(nn.LayerNorm):
    def forward(self, x):
        self.last = x
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class ClampingLayerNorm(nn.LayerNorm):
    def forward(self, x):
        _ = x.clamp_(min=0)
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, width, activation=nn.SiLU):
        super().__init__()
        self.gate_proj = nn.Linear(width, 2 * width, bias=False)
        self.up_proj = nn.Linear(width, 2 * width, bias=False)
        self.down_proj = nn.Linear(2 * width, width, bias=False)
        self.act_fn = activation()

    def forward(self, x):
        gate = self.act_fn(self.gate_proj(x))
        return self.down_proj(gate * self.up_proj(x))
