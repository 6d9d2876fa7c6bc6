"""The transformers of diffusers match their plain twins, and each of their steps is fused."""

import copy

import pytest
import torch

import apex
from apex._core.dispatch import CALLS as CALLS_OF
from apex._models.rules import concatenation, whole_rows
from apex._models.tower.memory import kept
from apex._models.tower.replay import replay
from apex.attention import varlen_attention_is_own
from tests.models import replaying
from tests.models.architectures import assert_alike

diffusers = pytest.importorskip("diffusers")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
POOLED = {**HEADS, "in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
SD3 = {"sample_size": 8, "caption_projection_dim": 64, "qk_norm": "rms_norm"}
MODELS = {
    "flux": ("Flux", {**POOLED, "num_single_layers": 2, "axes_dims_rope": (8, 12, 12)}),
    "sd3": ("SD3", {**POOLED, **SD3, "out_channels": 4, "dual_attention_layers": (0,)}),
    "wan": ("Wan", {**HEADS, "in_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 128}),
}
# The calls of one forward: modulated norms and gated sums, joint projections, and rotations.
CALLS = {"flux": (21, 6, 12), "sd3": (16, 5, 0), "wan": (13, 2, 4)}
ONE_QUICK = ["flux", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sd3", "wan"))]
RULES = ("modulation", "joint projections", "rotary embedding")


@pytest.fixture(autouse=True)
def small_inputs_are_split(monkeypatch):
    monkeypatch.setattr(concatenation, "LEAST_INPUT", 0)


@pytest.fixture(autouse=True)
def without_cudnn_attention():
    """On PyTorch 2.11 its backward fails on the plain Flux, which then is no reference."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(before)


def build(name, device, lora=False):
    torch.manual_seed(0)
    family, sizes = MODELS[name]
    model = getattr(diffusers, f"{family}Transformer{2 + (name == 'wan')}DModel")(**sizes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    if lora:
        peft = pytest.importorskip("peft")
        targets = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
        model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    return model.to(device).train()


def batch_for(name, device, by_token=False):
    random = torch.Generator().manual_seed(1)
    latents = {"flux": (2, 6, 4), "sd3": (2, 4, 4, 6), "wan": (2, 4, 2, 2, 6)}[name]
    shapes = {"hidden_states": latents, "encoder_hidden_states": (2, 3, 8)}
    shapes.update(timestep=(2, 6) if by_token else (2,))
    shapes.update({"pooled_projections": (2, 8)} if name != "wan" else {})
    shapes.update({"img_ids": (6, 3), "txt_ids": (3, 3)} if name == "flux" else {})
    return {key: torch.randn(size, generator=random).to(device) for key, size in shapes.items()}


def outcome(model, batch, autocast=False):
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, autocast):
        loss = model(**batch).sample.float().square().mean()
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


def distance(found, exact):
    pairs = [(found[key], value) for key, value in exact.items() if value is not None]
    return sum((ours - value).square().sum() for ours, value in pairs).sqrt()


def twins(name, device, lora=False, **options):
    plain = build(name, device, lora)
    fused = copy.deepcopy(plain)
    return fused, plain, apex.fuse(fused, **options)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_twins(kernel_device, name, lora):
    (fused, plain, report), batch = twins(name, kernel_device, lora), batch_for(name, kernel_device)
    assert_alike(outcome(fused, batch), outcome(plain, batch), 1e-3)
    calls = [report.calls(rule).fused for rule in RULES]
    assert calls[::2] == list(CALLS[name][::2]) and (lora or calls[1] == CALLS[name][1]), str(
        report
    )
    assert not report.calls("modulation").declined and not report.calls("rotary embedding").declined


@pytest.mark.slow
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_autocast_is_as_accurate_as_the_plain_model(kernel_device, name, weights):
    (fused, plain, report), batch = twins(name, kernel_device), batch_for(name, kernel_device)
    batch["timestep"].fill_(0.125)  # Flux multiplies it by 1000, which bf16 must hold.
    exact = outcome(copy.deepcopy(plain).to(weights).float(), batch)
    batch = {key: value if "ids" in key else value.to(weights) for key, value in batch.items()}
    errors = [distance(outcome(each.to(weights), batch, True), exact) for each in (fused, plain)]
    assert errors[0] < 1.5 * errors[1]
    assert not report.calls("modulation").declined and not report.calls("rotary embedding").declined


@pytest.mark.parametrize("cudnn", [False, True])
def test_flux_narrows_its_norms_and_splits_its_last_product(kernel_device, cudnn):
    if cudnn and kernel_device.type != "cuda":
        pytest.skip("cuDNN needs a GPU")
    fused, plain, report = twins("flux", kernel_device, True)
    for model in (fused, plain):  # On a CPU, autocast widens no norm of a 16-bit stream.
        for embedder in (model.x_embedder, model.context_embedder):
            embedder.register_forward_hook(lambda _, args, y: y.float())
    batch = batch_for("flux", kernel_device)
    exact = outcome(plain, batch)
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    assert_alike(outcome(fused, batch, True), exact, 0.15)
    assert [report.calls(rule).fused for rule in ("narrow norm", "concatenated input")] == [10, 2]


@pytest.mark.parametrize("name", MODELS)
def test_large_attention_runs_on_our_kernels(kernel_device, monkeypatch, name):
    """Those of Flux and Wan go through the library's dispatch, and Wan's keys are others."""
    monkeypatch.setattr(whole_rows, "LEAST_SCORES", 0)
    monkeypatch.setattr(torch.backends.cuda, "cudnn_sdp_enabled", lambda: False)
    if not varlen_attention_is_own(kernel_device, torch.bfloat16, 32):
        pytest.skip("needs compute capability 9.0")
    (fused, plain, _), batch = twins(name, kernel_device), batch_for(name, kernel_device)
    before = CALLS_OF["varlen_attention"].kernel
    exact, theirs, ours = outcome(plain, batch), *(outcome(m, batch, True) for m in (plain, fused))
    assert CALLS_OF["varlen_attention"].kernel == before + {"flux": 4, "sd3": 3, "wan": 4}[name]

    def error(found):
        return sum((found[key] - x).square().sum() for key, x in exact.items() if x is not None)

    assert error(ours) <= 4 * error(theirs)


def test_a_timestep_for_each_token(kernel_device):
    (fused, plain, report), batch = (
        twins("wan", kernel_device),
        batch_for("wan", kernel_device, True),
    )
    assert_alike(outcome(fused, batch), outcome(plain, batch), 1e-3)
    assert report.calls("modulation") == (CALLS["wan"][0], {})


@pytest.mark.parametrize("name", ONE_QUICK)
def test_hooks_see_the_plain_values(kernel_device, name):
    (*models, _), batch, seen = twins(name, kernel_device), batch_for(name, kernel_device), []
    for model in models:
        seen.append(values := {})
        for path, module in model.named_modules():
            if path.rpartition(".")[2] in ("norm", "norm2", "norm3", "norm_q", "norm_added_k"):
                module.register_forward_hook(
                    lambda _, args, y, path=path, values=values: values.update({path: (args, y)})
                )
    assert_alike(*[outcome(model, batch) for model in models], 1e-3)
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-3)


def test_a_processor_may_be_exchanged_or_its_rules_excluded(kernel_device):
    fused, plain, report = twins("flux", kernel_device, exclude=["rotary embedding"])
    batch = batch_for("flux", kernel_device)
    assert_alike(outcome(fused, batch), outcome(plain, batch), 1e-3)
    assert report.calls("rotary embedding") == (0, {}) and report.calls("joint projections").fused
    for model in (fused, plain):
        model.single_transformer_blocks[0].attn.set_processor(lambda attn, x, *_: attn.to_v(x))
        model.transformer_blocks[1].attn.fuse_projections()
    assert_alike(outcome(fused, batch), outcome(plain, batch), 1e-3)


@pytest.mark.parametrize("room", [2**40, 9000, 0])
@pytest.mark.parametrize("name", ONE_QUICK)
def test_checkpointed_layers_keep_what_fits(kernel_device, monkeypatch, name, room):
    replaying.Card(monkeypatch, room)
    found, recompute = [], kept.Kept.recompute
    monkeypatch.setattr(
        kept.Kept, "recompute", lambda self: (found.append(bool(self._attentions)), recompute(self))
    )
    (fused, plain, _), batch = twins(name, kernel_device, True), batch_for(name, kernel_device)
    fused.enable_gradient_checkpointing()
    expected, layers = outcome(plain, batch), 4 if name == "flux" else 2
    for _ in range(2):
        found.clear()
        assert_alike(outcome(fused, batch), expected, 1e-3)
    assert len(found) == (0 if room > 9000 else layers) and any(found) == (room == 9000)


def test_a_recomputed_layer_has_the_adapters_scale_of_its_forward(kernel_device, monkeypatch):
    replaying.Card(monkeypatch, 0)
    fused, plain, _ = twins("wan", kernel_device, True)
    batch = {**batch_for("wan", kernel_device), "attention_kwargs": {"scale": 0.5}}
    fused.enable_gradient_checkpointing()
    expected = outcome(plain, batch)
    for _ in range(2):
        assert_alike(outcome(fused, batch), expected, 1e-3)


def test_other_checkpointing_and_offloading_are_left_alone(kernel_device, monkeypatch):
    replaying.Card(monkeypatch)
    (fused, plain, report), calls = twins("wan", kernel_device), []
    batch = batch_for("wan", kernel_device)
    fused.enable_gradient_checkpointing(lambda layer, *args: calls.append(1) or layer(*args))
    assert_alike(outcome(fused, batch), outcome(plain, batch), 1e-3)
    fused.enable_gradient_checkpointing()
    for block in fused.blocks:
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(block.ffn).register_hook(
            diffusers.hooks.ModelHook(), "offloading"
        )
    assert_alike(outcome(fused, batch), outcome(plain, batch), 1e-3)
    declined = report.calls("memory").declined
    assert len(calls) == 2 and list(declined.values()) == [2, 2] and "offloading" in str(declined)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_replay(kernel_device, monkeypatch, name):
    replaying.always(kernel_device, monkeypatch)
    fused, plain, report = twins(name, kernel_device, True, graphs=True)
    fused.enable_gradient_checkpointing()
    batch = batch_for(name, kernel_device)
    for _ in range(replay.WATCHED_PASSES + 2):
        found = outcome(fused, batch)
    assert report.graphs.replayed, str(report)
    assert_alike(found, outcome(plain, batch), 1e-3)
