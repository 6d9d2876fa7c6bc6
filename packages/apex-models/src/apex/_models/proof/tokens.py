"""Proves that a layer treats its tokens one by one, but for the calls that we know.

The layer's own code runs on tensors without values, whose count of tokens is a symbol. The proof
fails at any step along that axis, at any use of the count as a number, and at any branch on it.
The backward of such steps is of the same kind. A layer with a backward of its own is not tried.
"""

from __future__ import annotations

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, NoReturn, Sequence

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat import symbols
from apex._core.compat.modules import tree_flatten
from apex._core.compat.symbols import formula_of, is_symbol
from apex._fuse.rule import Unproven
from apex._fuse.swap import class_forward
from apex._models.libraries import bitsandbytes, peft, transformers
from apex._models.proof.course import Course
from apex._models.proof.zeros import Zeros
from apex._models.rules import expert_adapters
from apex._models.tower.arguments import Arguments
from apex._models.tower.packing.batch import ALONG_ROWS, Batch, absent

_HINT, _OTHER_HINT = 1009, 1511
# These may be told the count, and keep each token's values together if `_same_rows` holds.
_RESHAPES = frozenset("view _unsafe_view reshape".split())
_SHAPES = frozenset(
    """
    _to_copy alias clone detach empty empty_like expand full_like lift_fresh new_empty new_ones
    new_zeros ones ones_like permute squeeze t transpose unsqueeze view_as_complex view_as_real
    zeros zeros_like
    """.split()
)
_ELEMENTWISE = frozenset(
    """
    add_ bernoulli bernoulli_ copy_ div_ fill_ masked_fill masked_fill_ mul_ native_dropout normal_
    polar rand_like randn_like softplus sub_ uniform_ zero_
    """.split()
)
_ROW_NORMS = frozenset("_fused_rms_norm native_layer_norm".split())
_PRODUCTS = frozenset("addmm baddbmm bmm mm".split())
# These work along their argument `dim`.
_ALONG = frozenset(
    """
    _log_softmax _softmax amax amin any argmax cat cumsum gather index_select linalg_vector_norm
    logsumexp max mean min scatter scatter_ select slice sort split split_with_sizes stack sum topk
    unbind var var_mean
    """.split()
)


USES_NUMBER = "a layer uses its number"


class _Poison:
    """Stands for a layer's number, so that one proof serves all layers that do not use theirs."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise Unproven(USES_NUMBER)

    __bool__ = __eq__ = __hash__ = __repr__ = _refuse


class _Attention(Batch):
    looks_ahead = False
    is_added: bool | None = None  # Whether the mask was one of numbers, if there was one.
    zeros: Zeros
    course: Course
    key_counts: list[Any]  # That of its own tokens, or that of an encoder's states.

    def is_blank(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def masked(self, x: Tensor) -> Tensor:
        rows = [formula_of(size) for size in x.shape[:-1]]
        if rows != [1, formula_of(self.size.tokens)] or not x.is_floating_point():
            raise Unproven("a layer multiplies something else than its tokens by its mask")
        return self.course.as_if_same(self.zeros.masked, x)

    def carry(
        self, run: Any, by_token: Sequence[Tensor], others: Sequence[Tensor], keeps_zeros: bool
    ) -> Tensor:
        self.require_rows()
        row, x = [1, formula_of(self.size.tokens)], by_token[0]
        is_own = all([formula_of(size) for size in t.shape[:2]] == row for t in by_token)
        if not is_own or any(map(_token_axes, others)):
            raise Unproven("a layer carries a state along something else than its own tokens")
        if self.blind is not None and not (keeps_zeros and x in self.zeros):
            raise Unproven("padding on the left reaches the state that a layer carries")
        self.course.note("carry", (by_token, others), None)
        return self.zeros.add(x.new_empty(x.shape))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        if self.reach == ALONG_ROWS:
            raise Unproven("a layer's attention is not given the mask of its sequences")
        self.looks_ahead |= self.reach is None and not options[1]
        # Under a mask of numbers, a token that sees nothing gets zeros only if there is a sink.
        if self.is_added not in (None, len(options) > 3):
            raise Unproven("a layer's attention takes another kind of mask than it is given")
        if self.encoded and options[1]:
            raise Unproven("a layer's attention to an encoder's states is causal")
        for x, counts in zip((q, k, v), ([self.size.tokens], self.key_counts, self.key_counts)):
            rows = [[1, formula_of(count)] for count in counts]
            if x.dim() != 4 or list(map(formula_of, x.shape[::2])) not in rows:
                raise Unproven("a layer's attention is not one over its own tokens")
        self.course.note("attend", (q, k, v, options), None)
        return q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(nest)[0] if isinstance(leaf, Tensor)]


def _token_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if is_symbol(size)]


def _same_rows(before: Tensor, after: Tensor) -> bool:
    """Whether as many elements lie outside the token axis, so that no two tokens interleave."""
    outside = [
        [formula_of(math.prod(t.shape[:axis])) for axis in _token_axes(t)] for t in (before, after)
    ]
    return outside[0] == outside[1]


def _is_tokenwise(op: Any, name: str, named: dict[str, Any], result: Any) -> bool:
    inputs = _tensors(named)
    first: Any = next(iter(named.values()), None)
    if name in _RESHAPES:
        return _same_rows(first, result)
    if name in _ELEMENTWISE or torch.Tag.pointwise in op.tags:
        return True
    if name in _ROW_NORMS:
        return all(
            axis < first.dim() - len(named["normalized_shape"]) for axis in _token_axes(first)
        )
    if name in _PRODUCTS:
        return not is_symbol(inputs[-2].shape[-1])
    if name == "embedding":
        return not _token_axes(first)
    if name == "repeat":
        return all(named["repeats"][axis - first.dim()] == 1 for axis in _token_axes(first))
    if name not in _ALONG:
        return False
    is_all = name == "slice" and not named["start"] and named["step"] == 1
    if is_all and (named["end"] is None or named["end"] >= 2**62):
        return True
    whole, dims = result if name == "stack" else inputs[0], named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(whole.dim())
    return not any(
        is_symbol(t.shape[dim])
        for t in (whole, *_tensors(result)[:1])
        if t.dim() == whole.dim()
        for dim in dims
    )


def _only_asks(op: Any) -> bool:
    return op.namespace == "prim" or op.overloadpacket.__name__.startswith("sym_")  # type: ignore[no-any-return]


def _step(op: Any, args: Any, kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if _only_asks(op):
        return op(*args, **kwargs)
    if op.namespace != "aten":
        raise Unproven(f"a layer calls {op.namespace}.{name}, of which we know nothing")
    named = symbols.arguments_of(op, args, kwargs)
    if (
        name not in _SHAPES
        and name not in _RESHAPES
        and any(map(is_symbol, tree_flatten(named)[0]))
    ):
        raise Unproven(f"a layer uses the count of its tokens, in {name}")
    result = op(*args, **kwargs)
    axes = [len(_token_axes(tensor)) for tensor in _tensors(result)]
    has_effects = symbols.writes(op) or torch.Tag.nondeterministic_seeded in op.tags
    if has_effects and not (axes and axes[0]):
        raise Unproven(f"a layer writes or draws something for the whole batch, in {name}")
    touches = any(axes) or any(map(_token_axes, _tensors(named)))
    if max(axes, default=0) > 1 or (
        touches and name not in _SHAPES and not _is_tokenwise(op, name, named, result)
    ):
        raise Unproven(f"a layer mixes its tokens, in {name}")
    return result


def _experts(x: Tensor, *routing: Tensor) -> Tensor:
    """transformers' interface for experts treats all tokens alike, however many there are."""
    if any(_token_axes(tensor) != [0] for tensor in (x, *routing)):
        raise Unproven("a layer's experts do not get its tokens one by one")
    return torch.empty_like(x)


def _only_adapts(wrapper: nn.Module, experts: list[nn.Module]) -> bool:
    try:
        return expert_adapters.unwrapped(wrapper)[0] in experts
    except Unproven:
        return False


def _check_stored(table: Any, count: Any) -> None:
    for entry in table.values():
        for x in entry if type(entry) is tuple else [None]:
            sizes = [formula_of(size) for size in x.shape] if isinstance(x, Tensor) else []
            if len(sizes) != 4 or sizes[::2] != [1, formula_of(count)]:
                raise Unproven("a layer stores more than heads of its tokens for later layers")


def numbers_of(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """The attributes that, by their names, count the layers."""
    return [
        (module, name)
        for module in layer.modules()
        for name, value in vars(module).items()
        if type(value) is int and name.startswith("layer_") and name[6:] in ("id", "idx", "number")
    ]


@contextlib.contextmanager
def _stand_ins(layer: nn.Module, any_number: bool) -> Iterator[None]:
    changes: list[Any] = [(*place, _Poison()) for place in numbers_of(layer) if any_number]
    experts = [m for m in layer.modules() if transformers.is_experts(class_forward(m))]
    experts += [m for m in layer.modules() if peft.wraps_parameter(m) and _only_adapts(m, experts)]
    changes += [(module, "forward", _experts) for module in experts]
    coded = filter(bitsandbytes.has_known_code, filter(bitsandbytes.is_four_bit, layer.modules()))
    changes += [(module, "forward", bitsandbytes.stand_in(module)) for module in coded]
    before = [(vars(module), dict(vars(module))) for module, _, _ in changes]
    try:
        for module, name, value in changes:
            vars(module)[name] = value
        yield
    finally:
        for table, copy in before:
            table.clear()
            table.update(copy)


def prove(
    layer: nn.Module,
    run: Callable[[list[Any]], Any],
    given: Arguments,
    by_token: Sequence[bool],
    grad: bool,
    any_number: bool,
    is_added: bool | None = None,
) -> bool:
    """Raises `Unproven` unless `run(leaves)` calls `layer`, and gives a row for each token.

    The arguments are packed, and the leaves that are `by_token` have the tokens on their axis 1.
    An encoder's states are counted by a symbol of their own.
    Tells whether attention without a mask lets a token see later ones.
    """
    device, states_at = given.tensors()[0].device, given.encoded_at and given.encoded_at[0]
    cast = compat.autocast_dtype(device.type)

    symbolic = symbols.Symbolic(_HINT)
    encoded = symbolic.another(_OTHER_HINT) if states_at else None

    def heads(x: Tensor) -> Tensor:
        return symbolic.empty([1, x.shape[1], symbolic.count, x.shape[3]], x)

    def blank(at: int, leaf: Any) -> Any:
        if isinstance(leaf, Batch):
            size = leaf.size._replace(tokens=symbolic.count)
            attention = _Attention(leaf.bounds, size, leaf.reach, leaf.blind)
            attention.key_bounds, attention.encoded = leaf.key_bounds, leaf.encoded
            attention.key_counts = [encoded if leaf.encoded else symbolic.count]
            attention.is_added = None if leaf.encoded else is_added
            return attention
        if transformers.is_table(leaf):
            return type(leaf)({key: tuple(map(heads, entry)) for key, entry in leaf.items()})
        if not (by_token[at] or at == states_at):
            return leaf
        count = encoded if at == states_at else symbolic.count
        shape = [count] if leaf.dim() == 1 else [1, count, *leaf.shape[2:]]
        return symbolic.empty(shape, leaf).requires_grad_(leaf.requires_grad).clone()

    def follow(blanks: list[Any]) -> list[Any]:
        zeros, course = Zeros(), Course([*_tensors(blanks), *layer.parameters(), *layer.buffers()])
        for leaf in (*blanks, absent.batch):
            if isinstance(leaf, _Attention):
                leaf.zeros, leaf.course = zeros, course

        def step(op: Any, args: Any, kwargs: Any) -> Any:
            result = _step(op, args, kwargs)
            zeros.follow(op.overloadpacket.__name__, args, result, symbols.writes(op))
            if not _only_asks(op):
                course.note(op, (args, kwargs), result)
            return result

        with symbolic.running(step):
            results = _tensors(run(blanks))
        rows = [[formula_of(size) for size in result.shape[:-1]] for result in results]
        if rows != [[1, formula_of(symbolic.count)]]:
            raise Unproven("a layer returns other tensors than its tokens' states")
        for table in filter(transformers.is_table, blanks):
            _check_stored(table, symbolic.count)
        zeros.check_unwritten()
        if symbolic.tests():
            raise Unproven(f"a layer takes a branch on its length ({symbolic.tests()[0]})")
        course.note("return", [[*x.values()] for x in blanks if transformers.is_table(x)], results)
        return course.steps

    def follow_without(masks: dict[int, _Attention]) -> list[Any] | None:
        first = next(iter(masks.values()))
        absent.batch = stand_in = _Attention(first.bounds, first.size, None)
        stand_in.key_counts = [mask.key_counts[0] for mask in masks.values()]
        blanks = [None if at in masks else blank(at, x) for at, x in enumerate(given.leaves)]
        try:
            return follow(blanks)
        except Exception:  # With the masks it has run to its end.
            return None

    def attempt() -> bool:
        autocast = torch.autocast(device.type, cast, cast is not None, cache_enabled=False)
        with torch.set_grad_enabled(grad), autocast:
            blanks = [blank(*each) for each in enumerate(given.leaves)]
            steps = follow(blanks)
            masks = {at: x for at, x in enumerate(blanks) if isinstance(x, _Attention)}
            extra = {at: mask for at, mask in masks.items() if mask.is_added is None}
            if extra and follow_without(extra) != steps:
                raise Unproven("a layer takes another course when it is given a mask")
        return any(mask.looks_ahead for mask in masks.values())

    # A new thread is in none of the caller's modes, such as checkpointing or recording outputs.
    with _stand_ins(layer, any_number), ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(attempt)
    error = outcome.exception()
    if error is not None and _Poison.__name__ in str(error):
        raise Unproven(USES_NUMBER)
    if error is not None:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
        needs = f"a layer needs real values or its own mask ({cause})"
        raise Unproven(str(error) if isinstance(error, Unproven) else needs)
    return outcome.result()
