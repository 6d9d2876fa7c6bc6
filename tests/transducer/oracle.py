"""The transducer's formulas in fp64, cell by cell, and batches to try them on."""

import math

import numpy as np
import torch


def lengths(device, *lists, dtype=torch.int32):
    return [torch.tensor(values, device=device, dtype=dtype) for values in lists]


def offsets(f_len, g_len):
    return (f_len.long() * g_len).cumsum(0)


def inside(f_len, g_len, frames, steps):
    """Which of [batch, frames, steps] are cells. Indexing with it packs a tensor."""
    t, u = torch.arange(frames).to(f_len)[:, None], torch.arange(steps).to(f_len)
    return (t < f_len[:, None, None]) & (u < g_len[:, None, None])


def loss(x, label, f_len, y_len, blank, dloss):
    """The losses, dx, alpha and beta of padded logits, with zeros in the padding."""
    log_p = x.detach().double().cpu().log_softmax(-1).numpy()
    losses, dx = np.zeros(len(x)), np.zeros_like(log_p)
    alphas, betas = np.zeros(x.shape[:3]), np.zeros(x.shape[:3])
    for b, (frames, last, y) in enumerate(zip(f_len.tolist(), y_len.tolist(), label.tolist())):
        p, y = log_p[b], [*y[:last], blank]
        alpha, beta = np.full((2, frames + 1, last + 2), -math.inf)
        alpha[0, 0] = beta[frames, last] = 0
        cells = [(t, u) for t in range(frames) for u in range(last + 1)]
        for t, u in cells:
            alpha[t + 1, u] = alpha[t, u] + p[t, u, blank]
            alpha[t, u + 1] = np.logaddexp(alpha[t, u + 1], alpha[t, u] + p[t, u, y[u]])
        for t, u in reversed(cells):
            down, across = beta[t + 1, u] + p[t, u, blank], beta[t, u + 1] + p[t, u, y[u]]
            beta[t, u] = np.logaddexp(down, across)
        for t, u in cells:
            reach = alpha[t, u] + p[t, u] - beta[0, 0]
            dx[b, t, u] = np.exp(reach + beta[t, u])
            dx[b, t, u, blank] -= np.exp(reach[blank] + beta[t + 1, u])
            dx[b, t, u, y[u]] -= np.exp(reach[y[u]] + beta[t, u + 1])
        losses[b], dx[b] = -beta[0, 0], dx[b] * dloss[b].item()
        alphas[b, :frames, : last + 1], betas[b, :frames, : last + 1] = (
            alpha[:-1, :-1],
            beta[:-1, :-1],
        )
    return [torch.from_numpy(values).to(x.device) for values in (losses, dx, alphas, betas)]


def joint(f, g, cells, factor, dh):
    """h, df and dg in the padded form, where `factor` is the mask times the scale."""
    h = (f.detach().double()[:, :, None] + g.detach().double()[:, None]) * factor
    dh = (dh.double() * factor).masked_fill(~cells[..., None], 0)
    return h.masked_fill(~cells[..., None], -1), dh.sum(2), dh.sum(1)
