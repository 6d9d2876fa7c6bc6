"""Every public entry point under torch.compile and in CUDA graphs."""

import pytest
import torch

import scaled_masked_softmax_cuda
import xentropy_cuda
from apex._core import compat
from apex.contrib import xentropy
from apex.transformer import AttnMaskType, functional
from apex.transformer.functional import fused_rope, fused_softmax
from tests.transformer.oracle import BF16, leaf

needs_compile = pytest.mark.skipif(compat.TORCH_VERSION < (2, 7), reason="needs PyTorch 2.7")
CAUSAL = functional.FusedScaleMaskSoftmax(False, False, AttnMaskType.causal, True, None, True, 0.5)


class MegatronSoftmax(torch.autograd.Function):
    """A client's own Function over the low-level module, with the scale in a CPU tensor."""

    @staticmethod
    def forward(ctx, x, mask):
        scale = torch.tensor([0.5])
        y = scaled_masked_softmax_cuda.forward(x, mask, scale[0])
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx, dy):
        y, scale = ctx.saved_tensors
        return scaled_masked_softmax_cuda.backward(dy, y, scale[0]), None


def draw(device, *shape):
    return leaf(torch.randn(shape, device=device))


def scores(n, device):
    return draw(device, 2, 3, n, n), torch.rand(2, 1, n, n, device=device) < 0.3


def logits(n, device):
    return draw(device, n, 203), torch.randint(203, (n,), device=device)


def layer(n, device):
    return draw(device, n, 16), draw(device, 203, 16), logits(n, device)[1], draw(device, 203)


def heads(n, device):
    return draw(device, n, 2, 3, 32), torch.randn(n, 1, 1, 16, device=device)


def packed(n, device):
    x, freqs = heads(n, device)
    return leaf(x[:, 0]), torch.tensor([0, 2, n - 1], device=device, dtype=torch.int32), freqs


def image(n, device):
    tables = [torch.randn(1, n, 1, 16, device=device) for _ in range(4)]
    return draw(device, 2, 2 * n, 3, 32), *tables


def autocast_linear(x, weight, labels, bias):
    with torch.autocast(x.device.type, BF16):
        return xentropy.fused_linear_cross_entropy(x, weight, labels, bias)


FUNCTIONS = {
    "cross entropy": (xentropy.FusedCrossEntropyLoss(label_smoothing=0.1), logits),
    "linear": (xentropy.FusedLinearCrossEntropyLoss(chunk_size=4), layer),
    "linear unreduced": (xentropy.FusedLinearCrossEntropyLoss(reduction="none"), layer),
    "softmax": (CAUSAL, scores),
    "rotary": (lambda x, freqs: functional.fused_apply_rotary_pos_emb(x, freqs, True), heads),
    "cached": (lambda x, t: functional.fused_apply_rotary_pos_emb_cached(x, t, t.sin()), heads),
    "packed": (functional.fused_apply_rotary_pos_emb_thd, packed),
    "image": (
        lambda x, *t: functional.fused_apply_rotary_pos_emb_2d(x, 2, t[0].shape[1], *t),
        image,
    ),
}
CASES = {
    **FUNCTIONS,
    "linear autocast": (autocast_linear, layer),
    "apex cross entropy": (lambda x, y: xentropy.SoftmaxCrossEntropyLoss.apply(x, y), logits),
    "masked": (lambda x, m: fused_softmax.GenericScaledMaskedSoftmax.apply(x, m, 0.5), scores),
    "rotary function": (lambda x, freqs: fused_rope.FusedRoPEFunc.apply(x, freqs), heads),
    "megatron": (lambda x, mask: MegatronSoftmax.apply(x, mask), scores),
}


def train(function, args):
    y = function(*args)
    dy = torch.linspace(1, 2, y.numel(), device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, [arg for arg in args if arg.requires_grad], dy)


@needs_compile
@pytest.mark.parametrize("name", CASES)
def test_one_compiled_graph_serves_every_length(real_device, name):
    function, make = CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(lambda *a: function(*a), fullgraph=True, backend="aot_eager")
    for n, stance in ((5, "default"), (7, "default"), (12, "fail_on_recompile")):
        args = make(n, real_device)
        with torch.compiler.set_stance(stance):
            found = train(compiled, args)
        torch.testing.assert_close(found, train(function, args))


@needs_compile
def test_inductor_compiles_them_all(cuda):
    def run(*arguments):
        return [function(*args) for (function, _), args in zip(CASES.values(), arguments)]

    arguments = [make(8, cuda) for _, make in CASES.values()]
    leaves = [arg for args in arguments for arg in args if arg.requires_grad]
    torch.compiler.reset()
    expected, found = run(*arguments), torch.compile(run, fullgraph=True)(*arguments)
    dys = [torch.randn_like(y) for y in expected]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(ys, leaves, dys) for ys in (found, expected)))


@needs_compile
def test_compiled_inference(real_device):
    def run(x, weight, labels, bias):
        losses = xentropy_cuda.forward(x @ weight.t(), labels, 0.0, True)[0]
        return losses, xentropy.fused_linear_cross_entropy(x, weight, labels, bias)

    args = layer(5, real_device)
    with torch.no_grad():
        compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*args), run(*args))


@pytest.mark.parametrize("name", CASES)
def test_a_cuda_graph_replays_on_new_data(cuda, name):
    """Capture also proves that nothing waits for the GPU."""
    function, make = CASES[name]
    train(function, make(8, cuda))
    args, graph = make(8, cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = train(function, args)
    fresh = make(8, cuda)
    for arg, new in zip(args, fresh):
        arg.detach().copy_(new)
    graph.replay()
    torch.testing.assert_close(found, train(function, fresh))
