"""The rule in plain PyTorch, chunk by chunk. It never reads the bounds on the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._core import modes
from apex._core.tensors import compute_type
from apex._linear_attention.bounds import rising
from apex._linear_attention.delta.plans import CHUNK


def reference(options: Any, q: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:
    if modes.autocast_dtype(q) is None:
        return _rule(options, q, *others)
    with torch.autocast(q.device.type, enabled=False):
        return _rule(options, q, *others)


def _rule(
    options: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    wide = compute_type(q.dtype)
    tensors = [x.to(wide) for x in (q, k, v, g.unsqueeze(-1), beta.unsqueeze(-1))]
    tensors = tensors if q.dim() == 4 else [x.unsqueeze(0) for x in tensors]
    initial = None if initial is None else initial.to(wide)
    if bounds is None:
        o, final = _rows(options, tensors, initial)
    else:
        o, final = _packed(options, tensors, initial, bounds)
    o = o.reshape(v.shape).to(v.dtype).clone(memory_format=torch.contiguous_format)
    return o, final if options.return_state else None


def _rows(options: Any, tensors: list[Tensor], initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row is a sequence. Tokens of zeros, which fill the last chunk, change no state."""
    batch, tokens = tensors[0].shape[:2]
    count = max(1, (tokens + CHUNK - 1) // CHUNK)
    tensors = [pad(x, (0, 0, 0, 0, 0, count * CHUNK - tokens)) for x in tensors]
    chunks = _chunks(options, *[x.reshape(batch, count, CHUNK, *x.shape[2:]) for x in tensors])
    state, outputs = _zeros(batch, tensors) if initial is None else initial, []
    for chunk in chunks:
        o, state = _step(state, *chunk)
        outputs.append(o)
    return torch.cat(outputs, 1)[:, :tokens], state.contiguous()


def _packed(
    options: Any, tensors: list[Tensor], initial: Tensor | None, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """The chunks of sequence i begin at `bounds[i] // CHUNK + i`, so it has at least one."""
    tokens, sequences, device = tensors[0].shape[1], bounds.shape[0] - 1, bounds.device
    bounds, count = rising(bounds, tokens), tokens // CHUNK + sequences + 1
    starts = bounds.div(CHUNK, rounding_mode="floor") + torch.arange(sequences + 1, device=device)

    # The spare tokens are one more sequence, which reads and gives only a last row of zeros.
    chunk, token = torch.arange(count, device=device), torch.arange(tokens, device=device)
    owner = torch.searchsorted(starts, chunk, right=True) - 1
    source = (bounds[owner] + (chunk - starts[owner]) * CHUNK)[:, None]
    source = source + torch.arange(CHUNK, device=device)
    source = source.masked_fill(source >= pad(bounds[1:], (0, 1))[owner][:, None], tokens)
    sequence = torch.searchsorted(bounds, token, right=True) - 1
    place = starts[sequence] * CHUNK + token - bounds[sequence]
    place = place.masked_fill(sequence == sequences, count * CHUNK)

    chunks = _chunks(options, *[pad(x, (0, 0, 0, 0, 0, 1))[:, source] for x in tensors])
    state, outputs, states = _zeros(1, tensors), [], []
    fresh = [state] * count if initial is None else torch.cat((initial, state))[owner].split(1)
    for parts, begins, new in zip(chunks, (chunk == starts[owner]).unbind(), fresh):
        o, state = _step(torch.where(begins, new, state), *parts)
        outputs.append(o)
        states.append(state)
    o = pad(torch.cat(outputs, 1), (0, 0, 0, 0, 0, 1))[:, place]
    return o, torch.cat(states)[starts[1:] - 1].contiguous() if options.return_state else state


def _zeros(batch: int, tensors: list[Tensor]) -> Tensor:
    q, _, v = tensors[:3]
    return q.new_zeros(batch, v.shape[2], q.shape[3], v.shape[3])


def _chunks(options: Any, *tensors: Tensor) -> Any:
    """For each chunk of [batch, chunks, CHUNK, heads, width], all that needs no state."""
    q, k, v, g, beta = [x.transpose(2, 3) for x in tensors]
    if options.normalize:
        q, k = [x * ((x * x).sum(-1, keepdim=True) + options.eps).rsqrt() for x in (q, k)]
    group = v.shape[2] // q.shape[2]
    q, k = [x.unsqueeze(3).expand(-1, -1, -1, group, -1, -1) for x in (q * options.scale, k)]
    q, k = q.flatten(2, 3), k.flatten(2, 3)
    # The decay from token j to token i has a sum of its own: a difference could be inf - inf.
    decay = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()
    since_start, until_end = g.cumsum(-2).exp(), decay[..., -1, :].unsqueeze(-1)
    keys, identity = k.transpose(-1, -2), torch.eye(CHUNK, dtype=q.dtype, device=q.device)
    system = (beta * (k @ keys) * decay).tril(-1) + identity
    solver = torch.linalg.solve_triangular(system, beta * identity, upper=False)
    parts = (
        solver @ v,
        solver @ (since_start * k),
        since_start * q,
        (q @ keys) * decay,
        (until_end * k).transpose(-1, -2),
        since_start[..., -1:, :],
    )
    return zip(*[part.unbind(1) for part in parts])


def _step(state: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's outputs [batch, CHUNK, heads, value width], and the state after it."""
    values, erasers, queries, scores, keys, decay = parts
    written = values - erasers @ state
    return (queries @ state + scores @ written).transpose(1, 2), decay * state + keys @ written
