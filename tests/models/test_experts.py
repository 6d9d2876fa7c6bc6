"""The experts of mixture models are swapped where that is proven to change nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import apex
from apex._dense.experts.op import experts as operator
from tests.models.architectures import assert_alike, batch_for, build, outcome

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


def test_lora_on_the_stacked_weights(kernel_device):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    model = peft.get_peft_model(build("qwen3_moe", kernel_device), adapters)
    fused, batch = copy.deepcopy(model), batch_for("qwen3_moe", kernel_device)
    apex.fuse(fused)
    before = operator.backward_calls.kernel
    assert_alike(outcome(fused, batch), outcome(model, batch))
    assert operator.backward_calls.kernel == before + 2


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


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (gating(lambda self, z: self.act_fn(halves(z)[1]) * halves(z)[0]), "something other"),
        (gating(lambda self, z: self.act_fn(z[:, ::2]) * z[:, 1::2]), "something other"),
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
        (lambda: make(hidden_act="relu"), "neither SiLU nor GELU"),
        (lambda: make(implementation="sonicmoe"), "asks for the implementation 'sonicmoe'"),
        (lambda: make().double(), "no weights of torch.float64"),
        (lambda: build("llama4_text", "cpu"), "Llama4TextExperts: its forward is not"),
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
