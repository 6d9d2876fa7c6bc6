"""The maths in fp64, stated apart from the package, and small tools for the tests."""

import torch
from torch.nn import functional

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def leaf(tensor):
    return tensor.detach().requires_grad_()


def exact(tensor):
    return None if tensor is None else leaf(tensor.double())


def with_gradient(function, x, dy):
    x = leaf(x)
    y = function(x)
    return y, torch.autograd.grad(y, x, dy.to(y.dtype))[0]


def labels_for(shape, classes, device, ignore_index=-100):
    """Random labels, among them the first class, the last class and an ignored one."""
    labels = torch.randint(classes, shape, device=device)
    special = torch.tensor([classes - 1, ignore_index, 0])[: labels.numel()]
    labels.view(-1)[: len(special)] = special
    return labels


def cross_entropy(logits, labels, weight=None, **options):
    weight = None if weight is None else weight.double()
    return functional.cross_entropy(logits.double(), labels, weight, **options)


def softmax(x, scale, mask=None, causal=False):
    queries, keys = x.shape[-2:]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=x.device)
    visible = visible.tril(keys - queries) if causal else visible
    visible = (visible if mask is None else visible & (mask != 1)).expand(x.shape)
    scores = torch.where(visible, x.double() * scale, -1e300)
    return scores.softmax(-1) * visible


def rotation_matrices(cos, sin, channels):
    """One [channels, channels] matrix for each row of the tables."""
    cos, sin = (table.double().flatten(0, -2) for table in (cos, sin))
    width = cos.shape[1]
    matrices = torch.eye(channels, dtype=torch.float64, device=cos.device).repeat(len(cos), 1, 1)
    for i in range(width):
        matrices[:, i, i] = cos[:, i]
        matrices[:, i, (i + width // 2) % width] = -sin[:, i] if i < width // 2 else sin[:, i]
    return matrices


def rotary(x, cos, sin):
    """Rotate `x` by position, which is its first index."""
    matrices = rotation_matrices(cos, sin, x.shape[-1])[: len(x)]
    return torch.einsum("sij,s...j->s...i", matrices, x.double())


def rotary_by_angles(x, freqs):
    return rotary(x, freqs.double().cos(), freqs.double().sin())


def rotary_packed(x, starts, freqs):
    parts = [rotary_by_angles(x[a:b], freqs) for a, b in zip(starts, starts[1:])]
    return torch.cat([*parts, x[starts[-1] :].double()])


def rotary_image(x, height, width, cos_h, sin_h, cos_w, sin_w):
    by_row, by_column = x.unflatten(1, (height, width)).chunk(2, -1)
    by_row = rotary(by_row.movedim(1, 0), cos_h, sin_h).movedim(0, 1)
    by_column = rotary(by_column.movedim(2, 0), cos_w, sin_w).movedim(0, 2)
    return torch.cat((by_row, by_column), -1).flatten(1, 2)
