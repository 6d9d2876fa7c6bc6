"""PEFT's LoRA layers after `apex.fuse`, beside twins that were not fused."""

import copy

import pytest
import torch
from torch import nn

import apex
from apex._fuse.proof import recognizer
from tests.models.architectures import build

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytest.importorskip("apex.fused_dense")
pytestmark = pytest.mark.no_launch
BF16 = torch.bfloat16


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mlp = nn.Linear(16, 16, bias=False), Mlp()

    def forward(self, x, **keywords):
        return self.mlp(self.first(x))


def config(**options):
    targets = ["first", "gate", "up", "down"]
    options = {"r": 4, "init_lora_weights": False, "target_modules": targets, **options}
    return peft.LoraConfig(**options)


def twins(device, dtype=torch.float32, net=Net, **options):
    plain = peft.get_peft_model(net().to(dtype), config(**options)).to(device)
    fused = copy.deepcopy(plain)
    return fused, plain, apex.fuse(fused)


def nodes():
    return apex.paths().get("lora", {}).get("kernel", 0)


def outcome(model, dtype, **keywords):
    torch.manual_seed(1)
    x = torch.randn(2, 5, 16).to(next(model.parameters()).device, dtype).requires_grad_()
    y = model(x, **keywords)
    leaves = [x, *[parameter for parameter in model.parameters() if parameter.requires_grad]]
    grads = torch.autograd.grad(y, leaves, torch.randn(y.shape).to(y), allow_unused=True)
    return [y, *grads]


def compare(fused, plain, expected_nodes, dtype=torch.float32, share=1e-5, **keywords):
    before, expected = nodes(), outcome(plain, dtype, **keywords)
    for found, wanted in zip(outcome(fused, dtype, **keywords), expected):
        assert (found is None) == (wanted is None)
        if wanted is not None:
            bound = share * wanted.abs().max().item()
            torch.testing.assert_close(found, wanted, rtol=0, atol=bound)
    assert nodes() - before == expected_nodes


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"bias": "all"}], ids=str)
def test_a_layer_and_a_whole_mlp_are_one_node_each(kernel_device, options):
    fused, plain, report = twins(kernel_device, **options)
    assert list(report.swapped.values()).count("LoRA") == 4 and not report.left_alone
    compare(fused, plain, 2)
    for model in (fused, plain):
        model.requires_grad_(True)
    compare(fused, plain, 2)
    assert list(fused.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize(
    "stored, given, cast, expected",
    [
        (BF16, BF16, None, 2),
        (BF16, torch.float32, BF16, 2),
        (torch.float32, torch.float32, BF16, 2),
        (torch.float16, torch.float16, torch.float16, 2),
    ],
)
def test_fp32_adapters_in_each_precision(kernel_device, stored, given, cast, expected):
    fused, plain, _ = twins(kernel_device, stored)
    assert fused.first.lora_A.default.weight.dtype is torch.float32
    with torch.autocast(kernel_device.type, cast or BF16, enabled=cast is not None):
        compare(fused, plain, expected, given, share=0.03)


def test_fp32_adapters_beside_fp16_without_autocast(kernel_device):
    fused, plain, report = twins(kernel_device, torch.float16)
    compare(fused, plain, 0, torch.float16, share=0.01)
    assert report.calls("LoRA") == report.calls("SwiGLU") == (1, {})


def test_an_mlp_with_one_adapter_is_one_node(kernel_device):
    fused, plain, report = twins(kernel_device, target_modules=["up"])
    compare(fused, plain, 1)
    assert report.calls("LoRA").fused == 0


def test_fp64_beside_fp32_adapters(kernel_device):
    fused, plain, _ = twins(kernel_device, torch.float64)
    for model in (fused, plain):
        model.mlp.up.lora_A.float(), model.mlp.up.lora_B.float()
    compare(fused, plain, 0, torch.float64)


def test_adapters_in_the_dtype_of_the_base(kernel_device):
    fused, plain, _ = twins(kernel_device)
    compare(fused.half(), plain.half(), 2, torch.float16, share=0.01)


def test_dropout_follows_the_mode_and_keeps_the_nodes(kernel_device):
    fused, plain, _ = twins(kernel_device, lora_dropout=0.3)
    compare(fused, plain, 2)
    compare(fused.eval(), plain.eval(), 2)


def second_adapter(model, **options):
    torch.manual_seed(2)
    model.add_adapter("second", config(r=2, lora_alpha=6, **options))
    model.base_model.set_adapter("second")


def doubled(module):
    module.register_forward_hook(lambda module, args, y: 2 * y)


class Quantized(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.mul(8).round() / 8, self.bias)


# What is done to both twins after the swap, and the nodes of ours that are then left.
CHANGES = {
    "merged": (lambda m: m.merge_adapter(), 0),
    "unmerged": (lambda m: (m.merge_adapter(), m.unmerge_adapter()), 2),
    "disabled": (lambda m: m.base_model.disable_adapter_layers(), 0),
    "switched": (second_adapter, 2),
    "several": (lambda m: (second_adapter(m), m.base_model.set_adapter(["default", "second"])), 0),
    "deleted": (lambda m: (second_adapter(m), m.delete_adapter("second")), 2),
    "dora": (lambda m: second_adapter(m, use_dora=True), 0),
    "beside dora": (lambda m: (second_adapter(m, use_dora=True), m.set_adapter("default")), 2),
    "biased": (lambda m: second_adapter(m, lora_bias=True), 0),
    "rescaled": (lambda m: m.mlp.up.scale_layer(3.0), 2),
    "hooked layer": (lambda m: doubled(m.mlp.up), 4),
    "hooked base": (lambda m: doubled(m.mlp.down.base_layer), 3),
    "hooked adapter": (lambda m: doubled(m.first.lora_B.default), 1),
    "hooked dropout": (lambda m: doubled(m.first.lora_dropout.default), 1),
    "quantized": (lambda m: setattr(m.first.base_layer, "__class__", Quantized), 1),
    "unloaded": (lambda m: m.merge_and_unload(), 0),
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("change", CHANGES)
def test_each_call_heeds_a_later_change(kernel_device, change):
    fused, plain, _ = twins(kernel_device)
    compare(fused, plain, 2)
    apply, expected = CHANGES[change]
    apply(fused), apply(plain)
    compare(fused, plain, expected)


def test_a_batch_that_mixes_adapters(kernel_device):
    fused, plain, _ = twins(kernel_device)
    second_adapter(fused), second_adapter(plain)
    compare(fused.eval(), plain.eval(), 0, adapter_names=["second", "__base__"])


def test_going_back_and_forth_proves_nothing_again(kernel_device, monkeypatch):
    fused, plain, _ = twins(kernel_device)
    for _ in range(2):
        with fused.disable_adapter(), plain.disable_adapter():
            compare(fused, plain, 0)
        compare(fused, plain, 2)
        monkeypatch.setattr(recognizer, "Run", None)


def test_a_class_is_judged_by_its_forward(kernel_device):
    class Other(peft.tuners.lora.Linear):
        def forward(self, x):
            a, b = self.lora_A["default"], self.lora_B["default"]
            return self.base_layer(x) + b(a(self.lora_dropout["default"](x)).relu()) * 2.0

    class Wider(peft.tuners.lora.Linear):
        def forward(self, x):
            a, b = self.lora_A["default"], self.lora_B["default"]
            return self.base_layer(x) + b(a(self.lora_dropout["default"](x.float()))) * 2.0

    plain = twins(kernel_device, BF16)[1]
    plain.mlp.down.__class__ = Wider
    plain.first.__class__ = Other
    plain.first.to(kernel_device, BF16)
    fused = copy.deepcopy(plain)
    assert list(apex.fuse(fused).left_alone) == ["base_model.model.first"]
    compare(fused, plain, 2, BF16, share=0.03)


def test_the_report_says_why_a_layer_was_left_alone():
    for options, reason in (
        ({"use_dora": True}, "one plain adapter"),
        ({"lora_bias": True}, "bias"),
    ):
        report = twins("cpu", target_modules=["up"], **options)[2]
        assert reason in report.left_alone["base_model.model.mlp.up"]


def test_a_transposed_base(kernel_device):
    def net():
        model = Net()
        model.first = transformers.pytorch_utils.Conv1D(16, 16)
        return model

    fused, plain, _ = twins(kernel_device, net=net, target_modules=["first"], fan_in_fan_out=True)
    compare(fused, plain, 1)


@pytest.mark.parametrize("inner, expected", [("mlp", 2), ("mlp.up.lora_A.default", 3)])
def test_fsdp2(kernel_device, tmp_path, inner, expected):
    from torch.distributed.fsdp import fully_shard

    fused, plain, _ = twins(kernel_device)
    backend = "nccl" if kernel_device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh(kernel_device.type, (1,))
        fully_shard(fused.base_model.model.get_submodule(inner), mesh=mesh)
        fully_shard(fused, mesh=mesh)
        x, before = torch.randn(3, 16, device=kernel_device), nodes()
        for model in (fused, plain):
            model(x).square().sum().backward()
        assert nodes() - before == expected
        for ours, theirs in zip(fused.parameters(), plain.parameters()):
            if theirs.requires_grad:
                torch.testing.assert_close(
                    ours.grad.full_tensor(), theirs.grad, rtol=1e-4, atol=1e-5
                )
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_mlp_without_a_gate_rounds_alike_with_its_adapters_off(kernel_device):
    model = build("gpt2", kernel_device).bfloat16()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    apex.fuse(model)
    mlp = model.get_base_model().transformer.h[0].mlp
    x = 4 * torch.randn(2, 9, model.config.hidden_size, device=kernel_device).bfloat16()
    with torch.no_grad(), model.disable_adapter():
        reference = mlp(x)
        exact = copy.deepcopy(mlp).double()(x.double())
    found = mlp(x)
    assert (reference - exact).norm() < 1.1 * (found - exact).norm()
    # On a GPU, the two passes differ by rounding in about half of their values.
    assert x.is_cuda or (found != reference).float().mean() < 0.1
