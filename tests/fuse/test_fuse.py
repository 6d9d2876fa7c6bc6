import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import apex
from apex._core.compat import TORCH_VERSION
from apex._fuse import fuse as fuse_module
from tests.fuse import models
from tests.support.marks import needs_torchscript
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate

WIDTH = 64
SWAPPED = {
    "layer_norm": lambda: nn.LayerNorm(WIDTH, eps=1e-2),
    "plain_layer_norm": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "llama_norm": lambda: models.LlamaNorm(WIDTH),
    "late_rounding_norm": lambda: models.LateRoundingNorm(WIDTH),
    "gated_mlp": lambda: gated_mlp(nn.SiLU),
    "gelu_gated_mlp": lambda: gated_mlp(nn.GELU),
}
if hasattr(nn, "RMSNorm"):
    SWAPPED["rms_norm"] = lambda: nn.RMSNorm(WIDTH, eps=1e-2)


def gated_mlp(activation):
    pytest.importorskip("apex.fused_dense")
    return models.GatedMLP(WIDTH, activation)


def pair(make, device, dtype=torch.float32):
    original = make()
    if dtype is torch.float16 and torch.device(device).type == "cpu" and TORCH_VERSION < (2, 2):
        pytest.skip("this PyTorch has no fp16 layers on the CPU")
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.3)
    original.to(device, dtype)
    fused = copy.deepcopy(original)
    assert apex.fuse(fused).swapped
    return original, fused


def results(module, x, dy):
    x = x.detach().requires_grad_()
    y = module(x)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], dy.to(y.dtype))]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("kind", SWAPPED)
def test_values_and_gradients_are_kept(device, kind, dtype):
    original, fused = pair(SWAPPED[kind], device, dtype)
    x, dy = torch.randn(2, 3, 5, WIDTH, device=device).to(dtype)
    exact = results(copy.deepcopy(original).double(), x.double(), dy)
    for ours, peer, truth in zip(results(fused, x, dy), results(original, x, dy), exact):
        assert ours.dtype == peer.dtype
        assert_accurate(ours, truth, peer)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", SWAPPED)
def test_output_dtype_or_refusal_is_kept(device, kind, autocast):
    def outcome(module, x):
        try:
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                return module(x).dtype
        except RuntimeError:
            return "refused"

    for weight_dtype in FLOAT_DTYPES:
        original, fused = pair(SWAPPED[kind], device, weight_dtype)
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            x = torch.randn(3, WIDTH, device=device).to(dtype)
            assert outcome(fused, x) == outcome(original, x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    original, fused = pair(SWAPPED["layer_norm"], device)
    x = LAYOUTS[layout](torch.randn(3, 5, WIDTH, device=device))
    torch.testing.assert_close(fused(x), original(x), check_stride=True)


@pytest.mark.skipif(not hasattr(nn, "RMSNorm"), reason="needs PyTorch 2.4")
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_default_eps_of_rms_norm_is_pytorchs(device, dtype):
    original, fused = pair(lambda: nn.RMSNorm(WIDTH), device, dtype)
    x = (1e-3 * torch.randn(3, WIDTH, device=device)).to(dtype)
    torch.testing.assert_close(fused(x), original(x), rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("kind", SWAPPED)
def test_identity_is_kept(device, kind):
    module = SWAPPED[kind]().to(device)
    kind, text, state = type(module), repr(module), module.state_dict(keep_vars=True)
    calls = []
    for part in module.modules():
        if not isinstance(part, (nn.SiLU, nn.GELU)):
            part.register_forward_hook(lambda part, *_: calls.append(part))
    x = torch.randn(3, WIDTH, device=device)
    module(x)
    before, calls[:] = calls[:], []
    report = apex.fuse(module)
    module(x)
    assert calls == before and isinstance(module, kind) and repr(module) == text
    after = module.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[key] is state[key] for key in state)
    swapped = type(module)
    assert apex.fuse(module) == report and type(module) is swapped


def test_copies_stay_fused_and_pickles_need_no_apex():
    original, fused = pair(SWAPPED["layer_norm"], "cpu")
    twin = copy.deepcopy(fused)
    assert type(twin) is type(fused) and twin.weight is not fused.weight
    stored = pickle.dumps(fused)
    loaded = pickle.loads(stored)
    assert b"apex" not in stored and type(loaded) is nn.LayerNorm
    assert torch.equal(loaded.weight, original.weight) and torch.equal(twin.bias, original.bias)


@pytest.mark.skipif(TORCH_VERSION < (1, 13), reason="cannot copy parametrized modules")
@pytest.mark.no_launch
def test_a_module_parametrized_later_can_be_copied(device):
    original, fused = pair(SWAPPED["layer_norm"], device)
    for module in (original, fused):
        parametrize.register_parametrization(module, "weight", nn.Softplus())
    x = torch.randn(3, WIDTH, device=device)
    torch.testing.assert_close(copy.deepcopy(fused)(x), original(x))


@pytest.mark.no_launch
@pytest.mark.parametrize("name", [name for name in SWAPPED if name != "plain_layer_norm"])
def test_a_later_parametrization_runs_once_in_each_call(device, name):
    fused, change, calls = pair(SWAPPED[name], device)[1], nn.Softplus(), []
    owner, _, attribute = next(fused.named_parameters())[0].rpartition(".")
    parametrize.register_parametrization(fused.get_submodule(owner), attribute, change)
    change.register_forward_hook(lambda *args: calls.append(args))
    fused(torch.randn(3, WIDTH, device=device))
    assert len(calls) == 1


def test_a_learnt_eps_gets_its_gradient(device):
    original, fused = pair(SWAPPED["llama_norm"], device)
    x, dy = torch.randn(2, 3, WIDTH, device=device)
    fused(x)
    for module in (original, fused):
        module.variance_epsilon = nn.Parameter(torch.tensor(0.5, device=device))
    torch.testing.assert_close(results(fused, x, dy), results(original, x, dy))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", SWAPPED)
@needs_torchscript
def test_tracing_records_the_original(device, kind):
    original, fused = pair(SWAPPED[kind], device)
    x = torch.randn(3, WIDTH, device=device)
    traced = [torch.jit.trace(module, x, check_trace=False) for module in (original, fused)]
    steps = [[node.kind() for node in each.inlined_graph.nodes()] for each in traced]
    assert steps[0] == steps[1]
    torch.testing.assert_close(traced[1](x), fused(x), rtol=1e-4, atol=1e-4)


def test_later_changes_are_seen(device):
    original, fused = pair(SWAPPED["llama_norm"], device)
    x = torch.randn(3, WIDTH, device=device)
    fused(states=x)
    for weight in (torch.randn(WIDTH), torch.randn(1)):
        for module in (original, fused):
            module.variance_epsilon = 3.0
            module.weight = nn.Parameter(weight.to(device))
        torch.testing.assert_close(fused(x), original(x))


def test_a_changed_or_hooked_activation_is_called(device):
    original, fused = pair(SWAPPED["gated_mlp"], device)
    x = torch.randn(3, WIDTH, device=device)
    fused(x)
    for module in (original, fused):
        module.act_fn.register_forward_hook(lambda module, x, y: 2 * y)
    torch.testing.assert_close(fused(x), original(x))
    original.act_fn = fused.act_fn = nn.GELU()
    torch.testing.assert_close(fused(x), original(x))


def test_first_call_may_be_checkpointed(device):
    class FreshLayerNorm(nn.LayerNorm):
        pass

    original, fused = pair(lambda: FreshLayerNorm(WIDTH), device)
    x = torch.randn(3, WIDTH, device=device, requires_grad=True)
    checkpoint(fused, x, use_reentrant=False).sum().backward()
    original(x).sum().backward()
    torch.testing.assert_close(fused.weight.grad, original.weight.grad)


@pytest.mark.skipif(not hasattr(torch, "export"), reason="needs PyTorch 2.1")
def test_compiles_whole(real_device):
    parts = lambda: nn.Sequential(*(make() for make in SWAPPED.values()))  # noqa: E731
    original, fused = pair(parts, real_device)
    x = torch.randn(3, WIDTH, device=real_device)
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), original(x))
    torch.testing.assert_close(fused(x), original(x), rtol=1e-4, atol=1e-4)


def patched():
    module = nn.LayerNorm(WIDTH)
    module.forward = lambda x: x
    return module


def parametrized():
    return parametrize.register_parametrization(nn.LayerNorm(WIDTH), "weight", nn.Softplus())


@pytest.mark.parametrize(
    "make",
    [
        models.OffsetRMSNorm,
        models.OverwritingRMSNorm,
        models.ChannelLayerNorm,
        models.BranchingLayerNorm,
        models.RecordingLayerNorm,
        models.ClampingLayerNorm,
        lambda width: gated_mlp(nn.Tanh),
        lambda width: nn.GroupNorm(4, width),
        lambda width: patched(),
        lambda width: parametrized(),
    ],
)
def test_near_misses_are_left_alone_and_reported(make):
    model = nn.Sequential(make(WIDTH), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH))
    kind = type(model[0])
    report = apex.fuse(model)
    assert type(model[0]) is kind and list(report.left_alone) == ["0"]
    assert "LayerNorm: in 2 modules" in str(report) and "left alone 0: " in str(report)


def test_norms_and_mlps_need_no_other_package(monkeypatch):
    monkeypatch.setattr(fuse_module, "installed_families", list)
    model = nn.Sequential(nn.LayerNorm(WIDTH), gated_mlp(nn.SiLU))
    assert apex.fuse(model).swapped == {"0": "LayerNorm", "1": "SwiGLU"}
    with pytest.raises(ModuleNotFoundError, match="the option loss needs apex-models"):
        apex.fuse(model, loss=True)
    apex.unfuse(model)
    assert type(model[0]) is nn.LayerNorm


def test_says_so_when_a_rules_family_is_absent(monkeypatch):
    rules = [rule._replace(needs=["apex.absent:kernel"]) for rule in fuse_module.RULES]
    monkeypatch.setattr(fuse_module, "installed_families", list)
    monkeypatch.setattr(fuse_module, "RULES", rules)
    assert "apex.absent" in apex.fuse(nn.LayerNorm(WIDTH)).left_alone[""]


def test_only_takes_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        apex.fuse([nn.LayerNorm(WIDTH)])


class SwitchedNorm(nn.Module):
    def __init__(self, narrows):
        super().__init__()
        self.weight, self.narrows = nn.Parameter(torch.ones(WIDTH)), narrows

    def forward(self, x):
        y = nn.functional.layer_norm(x.float(), (WIDTH,), self.weight)
        return y.to(x.dtype) if self.narrows else y


def test_an_attribute_may_choose_the_output_dtype(device):
    norms = nn.ModuleList([SwitchedNorm(True), SwitchedNorm(False)]).to(device)
    assert len(apex.fuse(norms).swapped) == 2
    x = torch.randn(3, WIDTH, device=device).bfloat16()
    assert [norm(x).dtype for norm in norms] == [torch.bfloat16, torch.float32]
    norms[0].narrows = False
    assert norms[0](x).dtype is torch.float32


@needs_torchscript
def test_a_scripted_part_is_passed_over():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    assert apex.fuse(nn.Sequential(scripted, nn.LayerNorm(WIDTH))).swapped == {"1": "LayerNorm"}


def test_a_wrapper_that_holds_the_old_forward_is_reported():
    """This is what `Accelerator.prepare` does for mixed precision."""
    norm = nn.LayerNorm(WIDTH)
    norm._original_forward = norm.forward
    norm.forward = torch.autocast("cpu")(norm.forward)
    report = apex.fuse(norm)
    assert not report.swapped and "replaced its forward" in report.left_alone[""]


@pytest.mark.parametrize(
    ("kind", "name"), [("layer_norm", "layer_norm"), ("gated_mlp", "linear"), ("gated_mlp", "silu")]
)
def test_a_replaced_function_of_pytorch_is_heeded(device, monkeypatch, kind, name):
    original, fused = pair(SWAPPED[kind], device)
    x, plain = torch.randn(4, WIDTH, device=device), getattr(nn.functional, name)
    fused(x)
    monkeypatch.setattr(nn.functional, name, lambda *args, **kwargs: 2 * plain(*args, **kwargs))
    torch.testing.assert_close(fused(x), original(x))


def test_a_module_whose_code_was_generated():
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    assert list(apex.fuse(traced).swapped) == ["1"]
