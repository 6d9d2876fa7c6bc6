"""Attention with sinks, which transformers computes score by score, since PyTorch's has none.

A sink is one more score in each softmax, without a value. A run on symbols proves that the model's
function computes that. A packed batch then goes to `varlen_attention`, and any other to PyTorch's
attention with one more key. Neither gives the weights, so the layer must be seen to drop them.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from operator import attrgetter
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core import compat, modes
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, attribute_name, given, match, unknown
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, why_not_plain
from apex._fuse.swap import fusion_of
from apex._models.libraries import transformers
from apex._models.rules.attention_weights import are_dropped, rewrite, without_weights
from apex._models.tower.packing.batch import Batch

NAME = "attention sinks"
_CHANNELS = 8  # The kernels take widths, and lengths of masks, in steps of so many.


def _repeated(x: Symbol) -> Symbol:
    batch, heads, length, width = (x.shape[axis] for axis in range(4))
    copies = x[:, :, None, :, :].expand(batch, heads, unknown("groups"), length, width)
    return copies.reshape(batch, heads * unknown("groups"), length, width)


def _softmaxes(x: Symbol) -> Iterator[Symbol]:
    for scores in (x, x - x.max(dim=-1, keepdim=True)[0]):
        yield from (scores.softmax(dim=-1, dtype=d) for d in (scores.dtype, torch.float32))
        yield scores.softmax(dim=-1)


def _spellings(repeat: Callable[[Symbol], Symbol]) -> Iterator[Symbol]:
    q, k, v, mask, scale, dropout = map(given, range(6))
    scores, sinks = q.matmul(repeat(k).transpose(2, 3)) * scale + mask, unknown("sinks")

    def mixed(weights: Symbol) -> Symbol:
        kept = weights.derive("dropout", weights, p=dropout, training=unknown("training"))
        return kept.matmul(repeat(v))

    column = sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)
    yield from (mixed(p[..., :-1]) for p in _softmaxes(q.derive("cat", (scores, column), -1)))
    share = (scores.logsumexp(dim=-1) - sinks.view(1, -1, 1)).sigmoid().unsqueeze(-1)
    yield from (mixed(weights) * share for weights in _softmaxes(scores))


class Formula(NamedTuple):
    sinks: str  # The attribute's name.
    groups: int
    drops: bool


def _interpret(term: Term) -> Formula | None:
    for out in itertools.chain(_spellings(_repeated), _spellings(lambda x: x)):
        found = match((out.transpose(1, 2).contiguous(), unknown("weights")), term)
        name = found and attribute_name(found["sinks"])
        if found and name and type(found["training"]) is bool:
            groups = found.get("groups", 1)
            return Formula(name, groups, found["training"]) if type(groups) is int else None
    return None


_formula = Recognizer(_interpret, count=6, casts=True, rank=4)


@functools.lru_cache(maxsize=64)
def _reads_two_options(function: Any) -> bool:
    """Whether `scaling` and `dropout` follow the mask, and it looks at no other keyword."""
    code = function.__code__
    names, count = code.co_varnames, code.co_argcount
    if names[5:count] != ("scaling", "dropout") or code.co_kwonlyargcount or code.co_cellvars:
        return False
    others = names[count : count + 1] if code.co_flags & inspect.CO_VARKEYWORDS else ()
    used = [step.argval for step in dis.get_instructions(code)]
    is_used = any(others[0] in (u if type(u) is tuple else (u,)) for u in used) if others else True
    return not (is_used or code.co_flags & inspect.CO_VARARGS)


class Sinks(NamedTuple):
    """One call of such a function."""

    sinks: Tensor
    dropout: float
    scale: float

    def packed(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> tuple[Tensor, None]:
        y = batch.attend(q, k, v, self.dropout, False, self.scale, self.sinks)
        return y.transpose(1, 2).contiguous(), None

    def masked(self, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> tuple[Tensor, None]:
        """The new key is 1 in two new channels, where a query has its sink and its rounding."""
        from torch.nn.attention import SDPBackend, sdpa_kernel

        dtype, (keys, width) = modes.autocast_dtype(q) or q.dtype, k.shape[2:]
        most = torch.finfo(dtype).max / 4  # People switch sinks off with -inf.
        exact = (self.sinks.float() / self.scale).clamp(-most, most)
        rounded = exact.to(dtype)
        parts = torch.stack((rounded, (exact - rounded).detach().to(dtype)), 1)
        parts = functional.pad(parts, (0, _CHANNELS - 2))[:, None].expand(*q.shape[:3], -1)
        more, group = _CHANNELS - keys % _CHANNELS, q.shape[1] // k.shape[1]
        k = functional.pad(k.to(dtype), (0, _CHANNELS, 0, more))
        k[:, :, keys, width : width + 2] = 1
        v = functional.pad(v.to(dtype), (0, 0, 0, more))
        mask = q.new_zeros(1, keys) if mask is None else mask
        mask = functional.pad(mask.to(dtype), (0, more), value=-torch.inf)
        mask[..., keys] = 0
        q = torch.cat((q.to(dtype), parts), 3)
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        # cuDNN would plan each new length for longer than a step takes.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            y = functional.scaled_dot_product_attention(
                q, k, v, mask, self.dropout, scale=self.scale
            )
        return y.transpose(1, 2).contiguous(), None


def sinks_of(interface: Any, module: Any, q: Any, k: Any, options: dict[str, Any]) -> Sinks | None:
    """None unless `interface` is such a function, and the user has not excluded this rule."""
    fusion = fusion_of(module)
    if fusion is not None and NAME in fusion.options.exclude:
        return None
    is_own = inspect.isfunction(interface) and _reads_two_options(interface)
    formula = _formula(module, interface) if is_own else None
    scale, dropout = options.get("scaling"), options.get("dropout")
    if formula is None or not {type(scale), type(dropout)} <= {int, float}:
        return None
    sinks = attrgetter(formula.sinks)(module)
    fits = q.dim() == k.dim() == 4 and sinks.shape == (q.shape[1],)
    if not (fits and q.shape[1] == k.shape[1] * formula.groups and scale > 0):  # type: ignore[operator]
        return None
    return Sinks(sinks, dropout if formula.drops else 0.0, scale)  # type: ignore[arg-type]


def check_masked(module: Any, found: Sinks, given: Any, options: Any) -> None:
    """Raises unless `Sinks.masked` may serve the call."""
    q, k, v, mask = given
    tensors = [q, k, v, found.sinks, *[mask] * (mask is not None)]
    if compat.TORCH_VERSION < (2, 3):
        raise Unproven("it needs PyTorch 2.3 or newer")
    if not all(map(is_plain, tensors)):
        raise Unproven(why_not_plain(*tensors))
    if not are_dropped(module, options):
        raise Unproven("its weights may be read")
    if q.shape[2] < 2 or q.dtype is torch.float64 or q.shape[3] % _CHANNELS:
        raise Unproven("it has a single query, or heads that the kernels do not take")
    if mask is not None and not (mask.is_floating_point() and mask.shape[-1:] == k.shape[2:3]):
        raise Unproven("its mask is not a number for each key")


def _offer(module: nn.Module) -> Edit | None:
    attentions = names_of(module, transformers.has_sinks)
    return Edit(rewrite, (attentions,), (without_weights,)) if attentions else None


RULE = Rule(NAME, _offer)
