import threading
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex._core import compat
from tests.amp.loops import BF16, F16, F32, assert_same, backward, need_fp16, sgd

F64 = torch.float64


def o1(device, model=None, level="O1", **options):
    need_fp16(device)
    model = (model or nn.Linear(4, 4)).to(device)
    options = {"opt_level": level, "loss_scale": 8, "verbosity": 0, **options}
    return amp.initialize(model, sgd(model.parameters()), **options)


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def dtypes(*args, **kwargs):
    flat = [*args, *kwargs.values()]
    flat = [t for value in flat for t in (value if isinstance(value, (list, tuple)) else [value])]
    return [t.dtype for t in flat if isinstance(t, torch.Tensor)]


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_casts_reach_the_model_loss_code_and_threads(real_device, half):
    functions = torch.mm, functional.linear, torch.Tensor.__matmul__, torch.Tensor.cpu
    model, _ = o1(real_device, half_dtype=half)
    assert (torch.mm, functional.linear, torch.Tensor.__matmul__, torch.Tensor.cpu) == functions
    x = torch.randn(4, 4, device=real_device)
    y = model(x)
    assert y.dtype == (y @ x).dtype == in_thread(lambda: model(x)).dtype == half
    assert functional.mse_loss(y, x).dtype == model.weight.dtype == F32


def test_fp64_and_moves_to_the_cpu_are_left_alone(real_device):
    o1(real_device)
    x = torch.randn(4, 4, device=real_device, dtype=F64)
    assert (x @ x).dtype == x.exp().dtype == (x + x.half()).dtype == F64
    assert x.half().cpu().dtype == F16
    assert amp.half_function(dtypes)(x) == amp.promote_function(dtypes)(x, x.half())[:1] == [F64]


def test_a_cuda_model_leaves_cpu_tensors_alone(cuda):
    o1(cuda)
    x = torch.ones(2, 2)
    assert [(x @ x).dtype] == amp.half_function(dtypes)(x) == [F32]


def test_a_model_moved_to_cuda_too_late_warns(cuda):
    model, optimizer = o1(torch.device("cpu"))
    with pytest.warns(UserWarning, match="move the model"):
        backward(model.to(cuda).weight.sum(), optimizer)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_changed_weight_is_seen_at_once(real_device, through_data):
    model, _ = o1(real_device, nn.Sequential(nn.Linear(4, 4, bias=False)))
    x, weight = torch.ones(1, 4, device=real_device), model[0].weight
    for value in (1.0, 2.0):
        with torch.no_grad():
            (weight.data if through_data else weight).fill_(value)
        assert model(x)[0, 0] == model[0](x)[0, 0] == (x @ weight)[0, 0] == 4 * value


def test_a_weight_used_several_times_gets_every_gradient(real_device):
    class Reuses(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                super().forward(x)
            return super().forward(x) + super().forward(x)

    model, optimizer = o1(real_device, Reuses(4, 4))
    x = torch.ones(1, 4, device=real_device)
    backward((model(x) + model(x)).sum(), optimizer)
    assert_same(model.weight.grad, torch.full_like(model.weight, 4))


def test_disable_casts_nests_and_survives_exceptions(real_device):
    model, _ = o1(real_device)
    x, handle = torch.ones(4, 4, device=real_device), amp._amp_state.handle
    with pytest.raises(KeyError), amp.disable_casts():
        with amp.disable_casts():
            pass
        assert [model(x).dtype] == [(x @ x).dtype] == amp.half_function(dtypes)(x) == [F32]
        assert not handle.is_active()
        assert in_thread(lambda: model(x)).dtype == F16
        raise KeyError
    assert (x @ x).dtype == F16 and handle.is_active()
    handle._clear_cache()
    handle._deactivate()
    assert model(x).dtype == (x @ x).dtype == F32 and torch.is_autocast_cache_enabled()


def test_casts_are_off_in_step(real_device):
    class Multiplies(torch.optim.SGD):
        def step(self):
            return (model.weight @ model.weight).dtype

    need_fp16(real_device)
    model = nn.Linear(2, 2).to(real_device)
    _, optimizer = amp.initialize(model, Multiplies(model.parameters(), lr=1.0), verbosity=0)
    assert optimizer.step() == F32 and (model.weight @ model.weight).dtype == F16


class Product(torch.autograd.Function):
    """Written as for Apex, without `custom_fwd` and `custom_bwd`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.t(), x.t() @ grad


@pytest.mark.skipif(not compat.HAS_NODE_PREHOOK, reason="needs PyTorch 1.13")
def test_backward_casts_in_python_functions_but_keeps_fp32_regions_exact(real_device):
    model, optimizer = o1(real_device)
    fine = torch.full((1, 4), 1 + 2**-20, device=real_device)
    other = torch.ones(4, 4, device=real_device, requires_grad=True)
    with amp.disable_casts():
        exact = fine @ model.weight
    backward(Product.apply(exact, other).sum(), optimizer)
    assert_same(model.weight.grad, torch.full_like(model.weight, 4 + 2**-18))
    assert (fine @ other).dtype == F16


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(real_device, reentrant):
    model, optimizer = o1(real_device, nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    x, found = torch.randn(3, 4, device=real_device, requires_grad=True), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        optimizer.zero_grad()
        backward(run(x).sum(), optimizer)
        found.append([param.grad.clone() for param in model.parameters()])
    assert_same(*found)


def test_binary_cross_entropy_works_in_fp32(real_device):
    model, optimizer = o1(real_device)
    logits = model(torch.randn(3, 4, device=real_device))
    target = torch.rand(3, 4, device=real_device)
    loss = nn.BCELoss()(logits.float().sigmoid(), target)
    exact = functional.binary_cross_entropy_with_logits(logits.double(), target.double())
    torch.testing.assert_close(loss, exact.float())
    backward(loss, optimizer)
    expected = ((logits.double().sigmoid() - target) / 12).sum(0).float()
    torch.testing.assert_close(model.bias.grad, expected, rtol=0, atol=1e-3)


def test_binary_cross_entropy_refuses_half_probabilities(cuda):
    o1(cuda)
    p = torch.rand(4, device=cuda)
    with pytest.raises(NotImplementedError, match="with_logits"):
        functional.binary_cross_entropy(p.half(), p)
    handle = amp.init(allow_banned=True)
    assert functional.binary_cross_entropy(p.half(), p).dtype == F32
    handle._deactivate()
    with pytest.raises(RuntimeError, match="unsafe to autocast"), torch.autocast("cuda"):
        functional.binary_cross_entropy(p, p)


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_decorators(real_device, half):
    narrow, widen = amp.half_function(dtypes), amp.float_function(dtypes)
    promote = amp.promote_function(dtypes)
    x, index = torch.ones(2, device=real_device), torch.arange(2, device=real_device)
    h = x.to(half)
    assert narrow(x) == [F32]
    o1(real_device, half_dtype=half)
    assert narrow(x, index, [x, h], key=x) == [half, torch.int64, half, half, half]
    assert narrow([x, 1.0]) == [F32]
    assert widen(h, key=(h, h)) == promote(h, key=[x, h]) == [F32] * 3
    assert promote(h, h) == [half, half]
    o1(real_device, level="O2")
    assert narrow(x) == [F32] and widen(h) == [half]


def test_registered_functions_are_cast_from_initialize_to_deactivate(real_device):
    class Tools:
        static = staticmethod(dtypes)

        def method(self, x):
            return dtypes(x)

    module = types.ModuleType("user")
    module.narrow = module.promote = dtypes
    sigmoid, x = torch.sigmoid, torch.ones(2, 2, device=real_device)
    amp.register_half_function(module, "narrow")
    amp.register_promote_function(module, "promote")
    for owner, name in [(torch, "sigmoid"), (torch, "mm"), (Tools, "static"), (Tools, "method")]:
        amp.register_float_function(owner, name)
    with pytest.raises(ValueError, match="absent"):
        amp.register_float_function(module, "absent")
    assert module.narrow is dtypes
    o1(real_device)
    h = x.half()
    assert module.narrow(x) == [F16] and module.promote(x, h) == [F32, F32]
    assert dtypes(torch.sigmoid(h), torch.mm(h, h)) == [F32, F32]
    assert Tools().static(h) == Tools().method(h) == [F32]
    amp._amp_state.handle._deactivate()
    assert module.narrow is dtypes and torch.sigmoid is sigmoid


def test_the_older_interface():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    need_fp16(device)
    x = torch.ones(2, 2, device=device)
    disabled = amp.init(enabled=False)
    with disabled.scale_loss(x, None) as loss:
        assert loss is x and not disabled.is_active() and (x @ x).dtype == F32
    handle = amp.init()
    assert handle.is_active() and (x @ x).dtype == F16
    with pytest.raises(RuntimeError, match="initialize"), handle.scale_loss(x, None):
        pass
