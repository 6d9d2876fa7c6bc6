"""What we know of bitsandbytes' four-bit layer, whose `forward` no symbolic run can follow.

It casts its input and its bias to its compute dtype, multiplies by the decoded weight, and casts
the result back. Its first call stores that dtype, if none was given, and the cast bias.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from apex._core import compat, modes
from apex._core.compat.state import dispatch_modes_paused
from apex._core.compat.subclasses import functions_disabled
from apex._fuse.proof import source
from apex._fuse.rule import Unproven, public
from apex._fuse.swap import class_forward, probe

WEIGHT, _NESTED = "apex.fused_dense:FourBitWeight", "apex.fused_dense:NestedScales"
_LAYERS, _PRODUCTS = "bitsandbytes.nn.modules", "bitsandbytes.autograd._functions"
# All that `Linear4bit.forward` names in 0.49 and 0.51, which we have read.
_NAMES = frozenset(
    """
    _convert_weight_packed_for_cpu bias bnb compute_dtype compute_type_is_set data device dtype
    fix_4bit_weight_quant_state_from_module getattr matmul_4bit quant_state requires_grad
    set_compute_type support_avx512bf16_for_cpu t to training type weight
    """.split()
)
STATE = "quant_state"  # The attribute in which a Parameter has its scales and its shape.
UNKNOWN_CODE = "its code has been replaced, or is of a bitsandbytes that we do not know"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _class(name: str) -> Any:
    return getattr(sys.modules.get(_LAYERS), name, ())


def is_four_bit(module: nn.Module) -> bool:
    return isinstance(module, _class("Linear4bit"))


def is_eight_bit(module: nn.Module) -> bool:
    return isinstance(module, _class("Linear8bitLt"))


def is_packed(tensor: Any) -> bool:
    """Whether this is the Parameter of four-bit codes. Its memory is that of a plain one."""
    return type(tensor) is _class("Params4bit")


@functools.lru_cache(maxsize=16)
def _are_known(forward: Any, *products: Any) -> bool:
    if not source.is_from(forward, _LAYERS) or not _NAMES.issuperset(forward.__code__.co_names):
        return False
    return all(source.is_from(function, _PRODUCTS) for function in products)


def has_known_code(module: nn.Module) -> bool:
    """For a four-bit layer: whether nobody has replaced a function that it runs."""
    node, product = sys.modules[_PRODUCTS].MatMul4Bit, sys.modules["bitsandbytes"].matmul_4bit
    return _are_known(class_forward(module), product, node.forward, node.backward)


def stand_in(module: Any) -> Callable[[Tensor], Tensor]:
    """A `forward` with the layer's shapes and dtypes, which reads none of its tensors."""
    shape = module.in_features, module.out_features
    product = lambda x: (x @ x.new_empty(()).expand(shape)).to(x.dtype)  # noqa: E731
    return product if module.bias is None else lambda x: product(x) + 1


def compute_dtypes(layer: nn.Module) -> list[torch.dtype]:
    """Those of the four-bit layers in `layer`, which round to them whatever their input is."""
    coded: Any = filter(is_four_bit, layer.modules())
    return [module.compute_dtype for module in coded if module.compute_dtype is not None]


def tensors_of_states(layer: nn.Module) -> Iterator[Tensor]:
    """What the four-bit weights in `layer` need beside their Parameters."""
    for module in filter(is_four_bit, layer.modules()):
        state = _state(module, module.weight)
        while state is not None:
            yield from (value for value in vars(state).values() if isinstance(value, Tensor))
            state = state.state2


def _state(module: Any, weight: Any) -> Any:
    """FSDP replaces the Parameter by one without a state, so the layer keeps that too."""
    state = getattr(weight, STATE, None)
    return module.quant_state if state is None else state


@functools.lru_cache(maxsize=None)
def _table(kind: str, device: torch.device) -> Tensor:
    """Its kernels go by the name of the format, and not by the table in the state."""
    with torch.inference_mode(False), dispatch_modes_paused():
        table: Tensor = sys.modules["bitsandbytes.functional"].get_4bit_type(kind, device=device)
    if table.dtype is not torch.float32:
        raise Unproven("PyTorch's default dtype is not float32, so its table would be rounded")
    return table


def _weight(module: Any, weight: Any) -> Any:
    state = _state(module, weight)
    if state is None:
        raise Unproven("its weight has not been quantized yet")
    with functions_disabled():  # Its own take several times as long.
        packed = weight.data if is_packed(weight) or type(weight) in modes.PLAIN_TYPES else None
    shape, scales, inner = state.shape, state.absmax, state.state2
    if type(packed) is not Tensor or 2 * packed.nbytes < shape[0] * shape[-1]:
        raise Unproven("its weight is sharded")
    if vars(state).get("packing_format_for_cpu"):
        raise Unproven("its weight has been rearranged for a CPU")
    device, nested = packed.device, None
    fits = len(shape) == 2 and shape[1] == module.in_features and state.dtype in _DTYPES
    fits = fits and packed.nbytes == (shape[0] * shape[1] + 1) // 2 and scales.device == device
    if state.nested:
        offset = state.offset  # One that was loaded has the default dtype of that time.
        offset = offset if offset.dtype is torch.float32 else offset.float()
        nested = public(_NESTED)(inner.code, inner.absmax, offset, inner.blocksize)
        fits = fits and inner.code.dtype is inner.absmax.dtype is torch.float32
        fits = fits and inner.code.device == offset.device == device
    fits = fits and scales.dtype is (torch.uint8 if nested else torch.float32)
    if not fits or state.quant_type not in ("nf4", "fp4"):
        raise Unproven("we cannot read its quantization state: its format, shape or device")
    table = _table(state.quant_type, device)
    return public(WEIGHT)(packed, shape, table, scales, state.blocksize, state.dtype, nested)


def read(module: Any, dtype: torch.dtype) -> tuple[Any, Tensor | None, torch.dtype]:
    """The weight, the bias and the compute dtype of a call on `dtype`. Raises `Unproven`."""
    if not has_known_code(module):
        raise Unproven(UNKNOWN_CODE)
    table = compat.parameter_table(module)
    try:
        stored, bias = table["weight"], table["bias"]
    except KeyError:  # FSDP has put tensors in their place.
        stored, bias = module.weight, module.bias
    weight = _weight(module, stored)
    if bias is not None and type(bias) not in modes.PLAIN_TYPES:
        raise Unproven("its bias is not a plain tensor")
    compute = module.compute_dtype or dtype
    if not module.compute_type_is_set or (bias is not None and bias.dtype is not compute):
        # An input without a gradient could make it rearrange its weight.
        probe(module, weight.table.new_empty((0, weight.shape[1]), dtype=dtype).requires_grad_())
        compute = module.compute_dtype or dtype
        bias = None if bias is None else bias.to(compute)
    if compute not in _DTYPES:
        raise Unproven(f"it computes in {compute}")
    return weight, bias, compute
