"""The experts of mixture models are swapped where that is proven to change nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import apex
from apex._core.compat import TORCH_VERSION
from apex._dense.experts.op import experts as operator
from apex._models.rules import expert_adapters
from tests.models.architectures import assert_alike, batch_for, build, outcome
from tests.models.packed import Pair

moe = pytest.importorskip("transformers.integrations.moe")
mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")


def make(kind=mixtral.MixtralExperts, device="cpu", implementation="grouped_mm", **changes):
    sizes = {"num_local_experts": 4, "hidden_size": 16, "intermediate_size": 8}
    config = mixtral.MixtralConfig(**sizes, **changes)
    config._experts_implementation = implementation
    module = kind(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.to(device)


def routed(device):
    shares, indices = torch.randn(9, 4, device=device).softmax(-1).topk(2)
    return torch.randn(9, 16, device=device), indices, shares


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("qwen2_moe", {}),
        ("olmoe", {}),
        ("gpt_oss", {}),
    ],
)
def test_models_match_their_twins_under_checkpointing(name, changes, kernel_device):
    model, batch = build(name, kernel_device, **changes), batch_for(name, kernel_device)
    fused = copy.deepcopy(model)
    report, before = apex.fuse(fused), operator.backward_calls.kernel
    assert [*report.swapped.values()].count("experts") == 2
    assert fused.config.to_dict() == model.config.to_dict()
    assert fused.config._experts_implementation == model.config._experts_implementation
    fused.gradient_checkpointing_enable()
    assert_alike(outcome(fused, batch), outcome(model, batch))
    assert operator.backward_calls.kernel == before + 2


def test_experts_without_a_gate(kernel_device):
    modeling = pytest.importorskip("transformers.models.nemotron_h.modeling_nemotron_h")
    config = modeling.NemotronHConfig(n_routed_experts=4, hidden_size=16, moe_intermediate_size=8)
    config._experts_implementation = "grouped_mm"
    module, inputs = modeling.NemotronHExperts(config).to(kernel_device), routed(kernel_device)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    twin, report = copy.deepcopy(module), apex.fuse(module)
    torch.testing.assert_close(module(*inputs), twin(*inputs), rtol=1e-4, atol=1e-4)
    assert report.calls("experts").fused == 1


def llama4(device, **changes):
    return build("llama4_text", device, num_local_experts=4, interleave_moe_layer_step=1, **changes)


@pytest.mark.parametrize("choices", [1, 2])
def test_only_the_experts_with_a_score_run(kernel_device, choices):
    pair = Pair(llama4(kernel_device, num_experts_per_tok=choices), kernel_device, True)
    before = operator.backward_calls.kernel
    assert pair.step(rule="experts") >= 2 and operator.backward_calls.kernel == before + 2
    assert not any("Experts" in reason for reason in pair.report.left_alone.values())


def scoring(filler=-torch.inf, then=lambda scores, places: scores):
    def forward(self, x):
        logits = functional.linear(x, self.weight)
        values, places = logits.topk(1, dim=1)
        scores = torch.full_like(logits, filler).scatter_(1, places, values).sigmoid()
        return then(scores, places), logits

    return forward


@pytest.mark.parametrize(
    ("forward", "is_sparse"),
    [
        (scoring(), True),
        (scoring(-3.0), False),
        (scoring(then=lambda scores, places: scores + 0.1), False),
        (scoring(then=lambda scores, places: scores.sigmoid()), False),
        (scoring(then=lambda scores, places: (scores[0].add_(1), scores)[1]), False),
        (scoring(then=lambda scores, places: (places.zero_(), scores)[1]), False),
    ],
    ids=["plain", "finite", "shifted", "twice", "written", "moved"],
)
def test_scores_that_may_not_be_zero_run_every_expert(kernel_device, forward, is_sparse):
    block = llama4(kernel_device).model.layers[0].feed_forward
    block.router.__class__ = type("Router", (type(block.router),), {"forward": forward})
    x, twin = torch.randn(2, 5, 64, device=kernel_device), copy.deepcopy(block)
    report = apex.fuse(block)
    with torch.no_grad():
        torch.testing.assert_close(block(x), twin(x), rtol=1e-4, atol=1e-4)
    assert report.calls("experts").fused == is_sparse


def by_name(model, batch):
    """PEFT's own call changes the order of the experts' parameters."""
    return dict(sorted(outcome(model, batch).items()))


def adapted(name, device, monkeypatch, weights=("gate_up_proj", "down_proj")):
    peft = pytest.importorskip("peft")
    if not hasattr(peft.tuners.lora.ParamWrapper, "get_delta_factors"):
        pytest.skip("this PEFT only merges")
    monkeypatch.setattr(expert_adapters, "LEAST_WITHOUT_GROUPS", 0)
    targets = [f"experts.{weight}" for weight in weights]
    adapters = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    model = llama4(device) if name == "llama4_text" else build(name, device)
    return Pair(peft.get_peft_model(model, adapters), device)


@pytest.mark.parametrize("name", ["olmoe", "gpt_oss", "llama4_text"])
def test_lora_on_the_stacked_weights_stays_unmerged(name, kernel_device, monkeypatch):
    pair = adapted(name, kernel_device, monkeypatch)
    assert [pair.step(run=by_name, rule=expert_adapters.NAME) for _ in range(2)] == [2, 2]
    if name != "llama4_text" and TORCH_VERSION >= (2, 8):
        assert pair.fused_calls("unpad") == 2, str(pair.report)


def test_each_state_of_an_adapter(kernel_device, monkeypatch):
    pair, rule = adapted("olmoe", kernel_device, monkeypatch, ["down_proj"]), expert_adapters.NAME
    pair.each(lambda model: model.get_output_embeddings().requires_grad_())
    with pair.plain.disable_adapter(), pair.fused.disable_adapter():
        assert pair.step(rule=rule) == 2
    pair.each(lambda model: model.merge_adapter())
    assert pair.step(rule=rule) == 2
    pair.each(lambda model: model.unmerge_adapter())
    assert pair.step(rule=rule) == 2
    monkeypatch.setattr(expert_adapters, "LEAST_WITHOUT_GROUPS", 10**6)
    before = operator.backward_calls.kernel
    assert pair.step(rule=rule) == 0 and operator.backward_calls.kernel == before + 2
    assert pair.declined("faster to merge", rule)


def test_a_wrapper_that_adds_something_else_runs_itself(kernel_device, monkeypatch):
    pair = adapted("olmoe", kernel_device, monkeypatch)
    kind = pytest.importorskip("peft").tuners.lora.ParamWrapper
    monkeypatch.setattr(
        kind, "_activate_lora", lambda self, names, f=kind._activate_lora: f(self, names * 2)
    )
    assert pair.step(rule=expert_adapters.NAME) == 0
    assert pair.declined("does more than add", expert_adapters.NAME)


def test_other_instances_and_pickles_keep_the_class(kernel_device):
    module, inputs = make(device=kernel_device), routed(kernel_device)
    other = copy.deepcopy(module)
    apex.fuse(module)
    assert type(other) is type(pickle.loads(pickle.dumps(module))) is mixtral.MixtralExperts
    before = operator.calls.kernel
    torch.testing.assert_close(module(*inputs), other(*inputs), rtol=1e-4, atol=1e-4)
    assert operator.calls.kernel == before + 1


def test_autocast_keeps_the_dtype_of_the_input(kernel_device):
    module, inputs = make(device=kernel_device), routed(kernel_device)
    expected = module(*inputs)
    apex.fuse(module)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        found = module(*inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.03 * expected.abs().max().item())


@pytest.mark.no_launch
def test_a_dispatch_mode_gets_the_original(kernel_device):
    from torch.utils.flop_counter import FlopCounterMode

    module, inputs = make(device=kernel_device, implementation="eager"), routed(kernel_device)
    apex.fuse(module)
    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    assert counter.get_total_flops() == 2 * inputs[1].numel() * 3 * 16 * 8


def gating(function):
    return type("Block", (mixtral.MixtralExperts,), {"_apply_gate": function})


def halves(both):
    return both.chunk(2, -1)


class Limited(mixtral.MixtralExperts):
    limit = None

    def _apply_gate(self, both):
        return super()._apply_gate(both if self.limit is None else both.clamp(max=self.limit))


class Noisy(mixtral.MixtralExperts):
    def _apply_gate(self, both):
        return super()._apply_gate(both if self.training else both * 0.5)


class CappedExperts(mixtral.MixtralExperts):
    def forward(self, x, indices, shares):
        return super().forward(x, indices, shares * (len(x) < 1000))


class Shaped(mixtral.MixtralExperts):
    low, high = -0.5, 0.5

    def _apply_gate(self, both):
        gate, up = both[..., ::2].clamp(max=self.high), both[..., 1::2].clamp(self.low, self.high)
        return (up + 0.25) * self.act_fn(gate)


def test_a_gate_with_limits_is_followed_as_it_changes(kernel_device):
    module, inputs = make(Shaped, kernel_device), routed(kernel_device)
    twin, report = copy.deepcopy(module), apex.fuse(module)
    for low, high, fused in [(-0.5, 0.5, 1), (-2, 2, 2), (-1, 2, 2)]:
        module.low, module.high = twin.low, twin.high = low, high
        torch.testing.assert_close(module(*inputs), twin(*inputs), rtol=1e-4, atol=1e-4)
        assert report.calls("experts").fused == fused


def test_a_gate_that_the_forward_does_not_call_is_not_applied():
    report = apex.fuse(make(Shaped, implementation=None))
    assert not report.swapped and "needs more" in report.left_alone[""]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (gating(lambda self, z: self.act_fn(halves(z)[1]) * halves(z)[0]), "something other"),
        (gating(lambda self, z: self.act_fn(z[:, 1::2]) * z[:, ::2]), "something other"),
        (gating(lambda self, z: self.act_fn(z[:, :4]) * z[:, 4:] * 1.0001), "something other"),
        (gating(lambda self, z: self.act_fn(halves(z)[0]) * halves(z.data)[1]), "something other"),
        (gating(lambda self, z: self.act_fn(halves(z)[0]) * halves(z)[1].clamp(max=1e9)), "clamp"),
        (gating(lambda self, z: functional.relu(halves(z)[0]) * halves(z)[1]), "relu"),
        (gating(lambda self, z: halves(z)[0] * self.config.rms_norm_eps), "needs more"),
        (CappedExperts, "not that of transformers' interface"),
    ],
    ids=["swapped", "interleaved", "scaled", "detached", "clamped", "relu", "config", "capped"],
)
def test_near_misses_are_left_alone(kind, reason):
    report = apex.fuse(make(kind))
    assert not report.swapped and reason in report.left_alone[""]


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (lambda: make(hidden_act="tanh"), "none of our kernels' activations"),
        (lambda: make(implementation="sonicmoe"), "asks for the implementation 'sonicmoe'"),
        (lambda: make().double(), "no weights of torch.float64"),
    ],
)
def test_the_report_gives_the_reason(module, reason):
    assert any(reason in found for found in apex.fuse(module()).left_alone.values())


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Limited, lambda module: setattr(module, "limit", 0.1)),
        (Noisy, nn.Module.eval),
        (Limited, lambda module: setattr(module, "act_fn", nn.Tanh())),
        (Limited, lambda module: module.act_fn.register_forward_hook(lambda *args: args[2] + 1)),
        (Limited, lambda module: setattr(module, "_apply_gate", lambda both: halves(both)[0])),
    ],
    ids=["attribute", "eval", "activation", "hook", "method"],
)
def test_a_change_after_fusing_is_heeded(kind, change, kernel_device):
    module, inputs = make(kind, kernel_device), routed(kernel_device)
    twin = copy.deepcopy(module)
    assert apex.fuse(module).swapped == {"": "experts"}
    before = module(*inputs)
    change(module), change(twin)
    assert torch.equal(module(*inputs), twin(*inputs))
    assert not torch.allclose(module(*inputs), before)
