"""A fused transformers model, used in the ways that people use one."""

import copy
import gc
import weakref

import pytest
import torch

import apex
from apex._core import gpu
from apex._core.compat import TORCH_VERSION
from tests.models.architectures import assert_alike, batch_for, build, outcome


def pair(name, device, **changes):
    model = build(name, device, **changes)
    fused = copy.deepcopy(model)
    apex.fuse(fused, loss=True)
    return model, fused


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(kernel_device, reentrant):
    model, fused = pair("qwen3", kernel_device)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = batch_for("qwen3", kernel_device)
    assert_alike(outcome(fused, batch), outcome(model, batch))


def test_packed_sequences_stay_apart(kernel_device):
    model, fused = pair("llama", kernel_device)
    batch = batch_for("llama", kernel_device)
    whole = outcome(fused, batch)["loss"]
    batch["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2, device=kernel_device)
    packed = outcome(fused, batch)
    assert_alike(packed, outcome(model, batch))
    assert packed["loss"] != whole


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "qwen3_moe", "gpt2"])
def test_a_step_never_waits_for_the_gpu(cuda, name):
    fused = pair(name, cuda)[1].bfloat16()
    if "mask without a wait" not in str(apex.fuse(fused)):
        pytest.skip("this transformers makes its positions in another way")
    fused.config.output_router_logits = False
    fused.config.pad_token_id = None  # Else GPT-2 itself waits, to look for it in the batch.
    batch = batch_for(name, cuda)
    outcome(fused, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = outcome(fused, batch)["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_autocast(kernel_device, name):
    model, fused = pair(name, kernel_device)
    batch = batch_for(name, kernel_device)
    exact = outcome(model, batch)
    fused.forward = torch.autocast(kernel_device.type, torch.bfloat16)(fused.forward)
    assert_alike(outcome(fused, batch), exact, share=0.1)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text", "bert"])
def test_changing_lengths_compile_nothing(kernel_device, name):
    fused = pair(name, kernel_device)[1]
    kernels = gpu.get_gpu(torch.empty(0, device=kernel_device).get_device()).kernels
    for padded in (False, True):
        outcome(fused, batch_for(name, kernel_device, 8, padded=padded))
    known = set(kernels)
    for length in (5, 16, 23):
        outcome(fused, batch_for(name, kernel_device, length, padded=True))
    assert set(kernels) == known


def test_generation_and_hidden_states(kernel_device):
    models = [model.eval() for model in pair("qwen3", kernel_device)]
    tokens = batch_for("qwen3", kernel_device)["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    assert torch.equal(*[model.generate(tokens, **options) for model in models])
    states = [model(tokens, output_hidden_states=True).hidden_states for model in models]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)


def test_other_instances_are_untouched(kernel_device):
    model, fused = pair("llama", kernel_device)
    batch = batch_for("llama", kernel_device)
    outcome(fused, batch)
    before = apex.paths()
    outcome(model, batch), outcome(build("llama", kernel_device), batch)
    assert apex.paths() == before and list(fused.state_dict()) == list(model.state_dict())


def test_a_model_whose_head_was_taken_off():
    model = build("bert", "cpu")
    model.cls = torch.nn.Identity()
    report = apex.fuse(model, loss=True)
    assert "LayerNorm" in report.swapped.values() and "The loss is left alone" in str(report)


def test_a_fused_model_is_freed(kernel_device):
    fused = pair("qwen3", kernel_device)[1]
    outcome(fused, batch_for("qwen3", kernel_device))
    weights = list(map(weakref.ref, fused.parameters()))
    del fused
    gc.collect()
    assert all(weight() is None for weight in weights)


def test_a_model_placed_by_a_device_map(kernel_device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = build("qwen3", kernel_device)
    here = "cpu" if kernel_device.type == "cpu" else 0
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], here)
    places.update({"model.rotary_emb": here, "model.layers.1": "disk"})
    placed = accelerate.dispatch_model(copy.deepcopy(model).cpu(), places, offload_dir=tmp_path)
    report = apex.fuse(placed)
    assert report.swapped == apex.fuse(copy.deepcopy(model)).swapped
    tokens, before = batch_for("qwen3", kernel_device)["input_ids"], apex.paths().get("rms_norm")
    with torch.no_grad():
        torch.testing.assert_close(
            placed(tokens).logits, model(tokens).logits, rtol=1e-3, atol=1e-3
        )
    assert apex.paths()["rms_norm"] != before


@pytest.mark.no_launch
@pytest.mark.skipif(TORCH_VERSION < (2, 6), reason="transformers does not compile whole")
def test_torch_compile_on_top(kernel_device):
    model, fused = pair("llama", kernel_device)
    for layer in fused.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    batch = batch_for("llama", kernel_device)
    assert_alike(outcome(fused, batch), outcome(model, batch))
    fused = pair("llama", kernel_device)[1]
    fused.compile(backend="eager")
    assert_alike(outcome(fused, batch), outcome(model, batch))


def timm_vit():
    timm = pytest.importorskip("timm.models.vision_transformer")
    return timm.VisionTransformer(8, 4, num_classes=5, embed_dim=64, depth=2, num_heads=2)


def diffusers_norms():
    norms = pytest.importorskip("diffusers.models.normalization")
    kinds = [
        norms.RMSNorm(8, 1e-3, bias=True),
        norms.FP32LayerNorm(8),
        norms.RMSNorm(8, 1e-3, False),
    ]
    return torch.nn.Sequential(*kinds)


BLOCK_RULES = ("residual add", "residual gradient", "narrow norm")


def timm_norms():
    norms = pytest.importorskip("timm.layers")
    return torch.nn.Sequential(norms.RmsNorm(8), norms.LayerNorm(8))


@pytest.mark.parametrize(
    ("make", "gains"),
    [
        (timm_vit, {"LayerNorm", "GELU MLP", "bias gradients", *BLOCK_RULES}),
        (timm_norms, {"LayerNorm", "RMSNorm"}),
        (diffusers_norms, {"LayerNorm", "RMSNorm"}),
    ],
)
def test_other_libraries(kernel_device, make, gains):
    model = make().to(kernel_device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    fused = copy.deepcopy(model)
    report = apex.fuse(fused)
    assert set(", ".join(report.swapped.values()).split(", ")) == gains and not report.left_alone
    x, found = torch.randn(2, 3, 8, 8, device=kernel_device), []
    for module in (fused, model):
        loss = module(x).sin().sum()
        loss.backward()
        found.append({"loss": loss, **{name: p.grad for name, p in module.named_parameters()}})
    assert_alike(*found, share=2e-3)
