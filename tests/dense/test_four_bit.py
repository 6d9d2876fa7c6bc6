"""Four-bit weights: their decoded values, and every function that takes them."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import fused_dense as ours
from apex._core import compat
from apex.fused_dense import FourBitWeight, NestedScales
from tests.dense.oracle import check, draw, results
from tests.dense.test_compile import compiled
from tests.dense.test_functions import FUNCTIONS, Block
from tests.dense.test_kernels import run
from tests.support.numerics import FLOAT_DTYPES, misaligned

BF16, F32 = torch.bfloat16, torch.float32


def random_weight(shape, device, dtype=BF16, block_size=64, nested=True):
    size = math.prod(shape)
    blocks = -(-size // block_size)
    packed = torch.randint(256, ((size + 1) // 2, 1), dtype=torch.uint8).to(device)
    table, scales, inner = torch.randn(16).to(device), (torch.rand(blocks) / 3).to(device), None
    if nested:
        scales = torch.randint(256, (blocks,), dtype=torch.uint8).to(device)
        parts = torch.randn(256), torch.rand(-(-blocks // 8)) / 9, torch.tensor(0.2)
        inner = NestedScales(*[part.to(device) for part in parts], 8)
    return FourBitWeight(packed, shape, table, scales, block_size, dtype, inner)


def stated(weight):
    """The format's definition, element by element."""
    at = torch.arange(math.prod(weight.shape), device=weight.table.device)
    byte, block = weight.packed.flatten().view(torch.uint8)[at // 2].long(), at // weight.block_size
    scale, nested = weight.scales[block], weight.nested
    if nested:
        scale = nested.table[scale.long()] * nested.scales[block // nested.block_size]
        scale = scale + nested.offset
    code = torch.where(at % 2 == 0, byte // 16, byte % 16)
    return (weight.table[code] * scale).to(weight.dtype).view(weight.shape)


def decoded(weight, dtype):
    def statement(steps, _, packed, table, scales, *inner):
        nested = weight.nested and NestedScales(*inner, weight.nested.block_size)
        record = weight._replace(packed=packed, table=table, scales=scales, nested=nested)
        return [steps.decode(record, dtype)]

    packed = weight.packed.view(torch.uint8).view(-1, 1)
    tensors = packed, weight.table, weight.scales, *(weight.nested or ())[:3]
    return run(statement, weight.table, *tensors)[0]


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype and found.shape == expected.shape
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    block_size=st.sampled_from([8, 32, 64, 4096]),
    nested=st.booleans(),
    dtypes=st.sampled_from([(BF16, BF16), (F32, F32), (torch.float16, BF16), (BF16, F32)]),
)
def test_decoding_follows_the_format(device, shape, block_size, nested, dtypes):
    torch.manual_seed(0)
    weight = random_weight(shape, device, dtypes[0], block_size, nested)
    assert_same_bits(decoded(weight, dtypes[1]), stated(weight).to(dtypes[1]))


@pytest.mark.large
def test_more_than_2_to_the_31_elements(cuda):
    weight = random_weight((64, 64), cuda, nested=False)
    times = 2**19 + 3
    tall = weight._replace(
        packed=weight.packed.repeat(times, 1),
        scales=weight.scales.repeat(times),
        shape=(64 * times, 64),
    )
    assert_same_bits(decoded(tall, BF16)[-64:], stated(weight))


def quantized(matrix, **options):
    """bitsandbytes' codes as our record, and its own decoded values."""
    functional = pytest.importorskip("bitsandbytes.functional")
    with torch.compiler.set_stance("force_eager"):  # On a CPU it would compile for half a minute.
        packed, state = functional.quantize_4bit(matrix, **options)
        values = functional.dequantize_4bit(packed, state)
    nested = None
    if state.nested:
        inner = state.state2
        nested = NestedScales(inner.code, inner.absmax, state.offset, inner.blocksize)
    weight = FourBitWeight(
        packed, state.shape, state.code, state.absmax, state.blocksize, state.dtype, nested
    )
    return weight, values


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_decoding_gives_the_bits_of_bitsandbytes(device, kind, nested, dtype):
    for shape, size in (((130, 256), 64), ((33, 35), 64), ((48, 512), 4096), ((40, 64), 32)):
        matrix = torch.randn(shape).to(device, dtype)
        options = {"blocksize": size, "compress_statistics": nested, "quant_type": kind}
        weight, expected = quantized(matrix, **options)
        # FP4's second zero is +0 in its table, and -0 in some of its kernels.
        assert_same_bits(decoded(weight, dtype), expected + 0 if kind == "fp4" else expected)


@pytest.mark.parametrize("storage", [torch.uint8, BF16, F32])
def test_a_parameter_of_bitsandbytes_in_any_storage(device, storage):
    matrix, x = torch.randn(24, 64, device=device), torch.randn(5, 64, device=device)
    weight, expected = quantized(matrix, quant_type="nf4", quant_storage=storage)
    parameter = pytest.importorskip("bitsandbytes").nn.Params4bit(weight.packed, False)
    for packed in (weight.packed, parameter, misaligned(weight.packed.flatten())):
        y = ours.fused_dense_function(x, weight._replace(packed=packed))
        torch.testing.assert_close(y, x @ expected.t(), rtol=1e-4, atol=1e-4)


class Coded(Block):
    """A block whose weights are four-bit. Its parameters hold their values, for the oracle."""

    def __init__(self, kind, device, dtype=F32, sizes=(16, 40, 24, 8), nested=True):
        super().__init__(kind, device, dtype, sizes)
        self.coded = {}
        for place, shape in enumerate(FUNCTIONS[kind][0].split()):
            if len(shape) == 2 and "r" not in shape:
                value = self.values[place].requires_grad_(False)
                self.coded[place] = random_weight(value.shape, device, dtype, 32, nested)
                value.copy_(stated(self.coded[place]))

    def forward(self, x):
        return self.call(x, *[self.coded.get(at, p) for at, p in enumerate(self.parameters())])


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_every_function_matches_fp64(device, needs_products, kind, dtype):
    needs_products(device, dtype)
    module = Coded(kind, device, dtype, nested=dtype is BF16)
    check(module, draw(module, 1, 21))
    del module.coded[min(module.coded)]  # A plain weight beside coded ones.
    check(module, draw(module, 1, 3))


def test_under_autocast_with_fp32_adapters(device, needs_products):
    needs_products(device, BF16)
    module = Coded("lora mlp", device)
    check(module, draw(module, 1, 9), torch.autocast(device.type, BF16)(module), dtype=BF16)


@pytest.mark.parametrize("kind", ["transposed", "geglu", "lora mlp", "lora projections"])
def test_no_decoded_weight_is_kept(device, kind):
    module, kept = Coded(kind, device, sizes=(64, 128, 96, 2)), []

    def pack(tensor):
        kept.append(tensor.numel() * tensor.is_floating_point())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(draw(module, 3))
    assert 0 < max(kept) < 64 * 96


def test_codes_are_read_again_in_every_call(device):
    module = Coded("lora", device)
    x = draw(module, 3)
    check(module, x)
    module.coded[0].packed.data.random_(256)
    module.values[0].copy_(stated(module.coded[0]))
    check(module, x)


def test_second_derivatives(device):
    module = Coded("lora mlp", device)
    x = draw(module, 4)
    leaves = [x, *[p for p in module.parameters() if p.requires_grad]]

    def penalty_gradients(y):
        grads = torch.autograd.grad(y.square().mean(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    expected = penalty_gradients(module.formula(x, *module.parameters()))
    for found, wanted in zip(penalty_gradients(module(x)), expected):
        assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")
@pytest.mark.parametrize("kind", ["lora mlp", "lora projections"])
def test_one_compiled_graph(device, kind):
    module = Coded(kind, device)
    call = compiled(module, device, dynamic=True)
    for tokens in (5, 9):
        check(module, draw(module, 1, tokens), call)


@pytest.mark.parametrize("kind", ["lora mlp", "lora projections"])
def test_cuda_graphs_on_a_token_count_that_is_new(cuda, kind):
    module = Coded(kind, cuda, BF16, (256, 1024, 128, 16))
    twin = copy.deepcopy(module)

    def step(module, x):
        y = module(x)
        return [tensor.detach() for tensor in results(y, y.detach(), [x, *module.parameters()])]

    step(module, draw(module, 1, 40))
    x, graph = draw(module, 1, 300), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(module, x)
    x.data.normal_()
    graph.replay()
    expected = step(twin, x.detach().requires_grad_())
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


def test_bad_records():
    x, good = torch.ones(2, 64), random_weight((6, 64), "cpu")
    for message, changes in [
        (r"weight must be .* \(n, 64\).* four-bit weight of shape \(64, 6\)", {"shape": (64, 6)}),
        (r"weight.packed must be .* \(192, 1\)", {"packed": good.packed[1:]}),
        (r"weight.table must be torch.float32 of shape \(16,\)", {"table": good.table.half()}),
        ("weight.scales must be torch.float32", {"nested": None}),
        (r"weight.scales must be .* \(3,\)", {"block_size": 128}),
        ("weight.scales must be .* on cpu", {"scales": good.scales.to("meta")}),
        ("weight.nested.offset must be", {"nested": good.nested._replace(offset=0.5)}),
        ("block_size must be a power of two", {"block_size": 48}),
        ("bfloat16 as its dtype", {"dtype": torch.uint8}),
        ("its table requires a gradient", {"table": good.table.clone().requires_grad_()}),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            ours.fused_dense_function(x, good._replace(**changes))
