"""The gated delta rule token by token in fp64, and inputs for it."""

import torch


def recurrence(
    q, k, v, g, beta, bounds=None, *, normalize=False, eps=1e-6, scale=None, initial_state=None
):
    """The outputs and the final states, for inputs with a batch."""
    q, k, v, g, beta = [x.double() for x in (q, k, v, g, beta)]
    (batch, tokens, heads, value_width), width = v.shape, q.shape[-1]
    if bounds is None:
        spans = [(row, 0, tokens) for row in range(batch)]
    else:
        spans = [(0, start, end) for start, end in zip(bounds.tolist(), bounds.tolist()[1:])]
    shared = torch.tensor([head * q.shape[2] // heads for head in range(heads)], device=q.device)
    outputs, finals = [], []
    for sequence, (row, start, end) in enumerate(spans):
        state = v.new_zeros(heads, width, value_width)
        state = state if initial_state is None else initial_state[sequence].double()
        for query, key, value, decay, rate in zip(*[x[row, start:end] for x in (q, k, v, g, beta)]):
            if normalize:
                query, key = [x / (x.square().sum(1, True) + eps).sqrt() for x in (query, key)]
            query, key = query[shared, :, None], key[shared, :, None]
            state = state * decay.exp()[:, None, None]
            state = state + key * (rate[:, None] * (value - (key * state).sum(1)))[:, None]
            outputs.append((query * state).sum(1) * (scale or width**-0.5))
        finals.append(state)
    outputs += [v.new_zeros(heads, value_width)] * (batch * tokens - len(outputs))
    return torch.stack(outputs).view(v.shape), torch.stack(finals)


def inputs(device, dtype, batch, tokens, key_heads, heads, width, value_width=None):
    """q, k and v as views of one tensor, g with mild decay, and beta."""
    sizes = [key_heads * width, key_heads * width, heads * (value_width or width)]
    q, k, v = torch.randn(batch, tokens, sum(sizes)).to(device, dtype).split(sizes, -1)
    q, k, v = [x.unflatten(-1, (n, -1)) for x, n in zip((q, k, v), (key_heads, key_heads, heads))]
    g = -0.05 * torch.rand(batch, tokens, heads)
    return [q, k, v, g.to(device), torch.rand(batch, tokens, heads).to(device, dtype)]
