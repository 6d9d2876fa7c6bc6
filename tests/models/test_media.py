"""Models with a tower for images or speech match their twins, and are packed where they can be."""

import copy

import pytest
import torch

import apex
from tests.models import media
from tests.models.architectures import assert_alike, outcome
from tests.models.packed import Pair, needs_packing

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
slow, MASK = pytest.mark.slow, "mask without a wait"
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Twins(Pair):
    def __init__(self, name, device, checkpoints=False, text=None, **options):
        super().__init__(media.build(name, device, **text or {}), device, checkpoints, **options)
        self.name = name

    def calls(self, form="right", run=outcome, **more):
        """Compares what `run` gives, and returns how many calls each rule ran fused."""
        batch = {**media.batch_for(self.name, self.device, form), **more}
        self.report.outcomes.clear()
        assert_alike(run(self.fused, batch), run(self.plain, batch))
        return {rule: n for (rule, reason), n in self.report.outcomes.items() if reason is None}


@needs_packing
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_vl", {}, {"unpad": 3, "attention over images": 2, "features between layers": 2}),
        pytest.param("qwen2_5_vl", {}, {"unpad": 3, "attention without copies": 2}, marks=slow),
        pytest.param("gemma3", {}, {"joint projections": 4}, marks=slow),
        ("gemma4", SHARING, {"unpad": 6}),
        ("whisper", {}, {"attention without copies": 6, "joint projections": 4, MASK: 1}),
    ],
)
@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=slow)])
def test_loss_and_gradients(name, text, expected, checkpoints, kernel_device):
    twins = Twins(name, kernel_device, checkpoints, text)
    twins.calls()
    for form in ("right", "left"):
        found = twins.calls(form)
        assert all(found.get(rule, 0) >= n for rule, n in expected.items()), str(twins.report)


@needs_packing
@pytest.mark.parametrize(
    ("name", "text"), [("qwen3_vl", {}), pytest.param("gemma4", SHARING, marks=slow)]
)
def test_padding_that_is_read_later_has_seen_the_images(name, text, kernel_device):
    twins = Twins(name, kernel_device, text=text)

    def late(model, batch):
        seen = []
        hook = model.model.register_forward_hook(lambda m, args, out: seen.append(out[0]))
        model.zero_grad()
        model(**batch)
        hook.remove()
        seen[0].square().mean().backward()
        return {"loss": seen[0] + 0, **{name: p.grad for name, p in model.named_parameters()}}

    twins.calls()
    assert twins.calls(run=late)["unpad"] >= 3


@needs_packing
def test_features_that_are_added_to_padding(kernel_device):
    model = media.build("qwen3_vl", kernel_device).model.language_model
    pair = Pair(model, kernel_device, loss=False, unpad=True)
    flags = torch.zeros(3, 9, dtype=torch.bool, device=kernel_device)
    flags[:, 3:5] = True  # The second row has four tokens.
    features = torch.randn(6, 64, device=kernel_device, requires_grad=True)

    def run(model, batch):
        y = model(**batch)[0][batch["attention_mask"].bool()]
        return {"loss": y, "features": torch.autograd.grad(y.sin().sum(), features)[0]}

    for _ in range(3):
        pair.step(run=run, visual_pos_masks=flags, deepstack_visual_embeds=[features])


@needs_packing
@pytest.mark.parametrize("copies", ["alike", "unlike", "missing"])
def test_features_that_are_added_to_a_shared_prompt(kernel_device, copies):
    twins, batch = Twins("qwen3_vl", kernel_device), media.pair_with_one_image(kernel_device)

    def spoil(module, args, given):
        features = given["deepstack_visual_embeds"]
        if copies == "unlike":
            features[0][-1] += 1
        if copies == "missing":
            given["visual_pos_masks"][1, 4], features[:] = False, [x[:-1] for x in features]

    for model in (twins.plain, twins.fused):
        model.model.visual.requires_grad_(False), model.get_input_embeddings().requires_grad_(False)
        model.model.language_model.register_forward_pre_hook(spoil, with_kwargs=True)
    found = [twins.calls(**batch).get("shared prompt", 0) for _ in range(3)]
    assert found == {"alike": [0, 3, 3]}.get(copies, [0, 1, 0]), str(twins.report)


@pytest.mark.no_launch
@pytest.mark.parametrize("scaling", [0.3, -0.3, 0.0])
def test_any_scale_of_the_queries(kernel_device, scaling):
    attention = media.build("whisper", kernel_device).model.encoder.layers[0].self_attn
    attention.scaling, x = scaling, torch.randn(2, 6, 64, device=kernel_device)
    twin, report = copy.deepcopy(attention), apex.fuse(attention)
    with torch.no_grad():
        torch.testing.assert_close(attention(x)[0], twin(x)[0], rtol=1e-4, atol=1e-4)
    assert report.calls("attention without copies").fused == 1


@needs_packing
@pytest.mark.no_launch
def test_cudnn_plans_only_the_first_shapes(kernel_device):
    from torch.overrides import TorchFunctionMode

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return func(*args, **kwargs or {})

    attention, allowed = media.build("whisper", kernel_device).model.encoder.layers[0].self_attn, []
    apex.fuse(attention)
    with torch.no_grad(), Watcher():
        for length in (5, 6, 5, 7, 8, 6, 8):
            attention(torch.randn(2, length, 64, device=kernel_device))
    assert allowed == [True, True, True, True, False, True, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("edges", [(0, 5, 12), (3, 4, 9, 15), (0, 5, 11)])
def test_any_bounds_of_images(kernel_device, edges):
    attention = media.build("qwen3_vl", kernel_device).model.visual.blocks[0].attn
    twin, report = copy.deepcopy(attention), apex.fuse(attention)
    x, angles = torch.randn(12, 32, device=kernel_device), torch.randn(12, 16, device=kernel_device)
    bounds = torch.tensor(edges, device=kernel_device)
    if edges[-1] - edges[0] != 12:
        with pytest.raises(RuntimeError, match="split_with_sizes"):
            attention(x, bounds, (angles.cos(), angles.sin()))
        return
    for bounds[1] in (edges[1], edges[1] + 2):
        found = [module(x, bounds, (angles.cos(), angles.sin())) for module in (attention, twin)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert report.calls("attention over images").fused == 2


@slow
@needs_packing
def test_a_layer_that_runs_unpacked_finds_the_shared_keys(kernel_device):
    twins = Twins("gemma4", kernel_device, text=SHARING, unpad=True)
    twins.calls()
    twins.each(lambda m: m.model.language_model.layers[3].register_forward_hook(lambda *a: None))
    assert twins.calls()["unpad"] == 5


@slow
@needs_packing
def test_shared_keys_that_are_handed_out_are_those_of_the_padded_batch(kernel_device):
    twins = Twins("gemma4", kernel_device, text=SHARING)

    def keys(model, batch):
        table = model(**batch, return_shared_kv_states=True).shared_kv_states
        return {"loss": table["full_attention"][0], "values": table["full_attention"][1]}

    assert [twins.calls(run=keys).get("unpad", 0) for _ in range(2)] == [0, 2]


@slow
@pytest.mark.parametrize("name", ["qwen3_vl", "whisper"])
def test_eager_attention_and_generation(name, kernel_device):
    twins = Twins(name, kernel_device)
    batch = media.batch_for(name, kernel_device, "left")
    del batch["labels"]
    models = [copy.deepcopy(model).eval() for model in (twins.fused, twins.plain)]
    assert torch.equal(*(m.generate(**batch, max_new_tokens=3, use_cache=True) for m in models))
    twins.each(lambda model: model.set_attn_implementation("eager"))
    # Qwen3-VL's heads are parted without copies under any attention.
    unsuited = "attention over" if name == "qwen3_vl" else "attention"
    assert not any(rule.startswith(unsuited) for rule in twins.calls())


@pytest.mark.parametrize("name", media.CONFIGS)
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(name, cuda):
    model, batch = (
        media.build(name, cuda).bfloat16(),
        media.batch_for(name, cuda, "left", (40, 9, 23)),
    )
    exact, fused = outcome(copy.deepcopy(model).float(), batch), copy.deepcopy(model)
    apex.fuse(fused, loss=True, graphs=True)

    def error(model):
        with torch.autocast("cuda", torch.bfloat16):
            found = outcome(model, batch)
        return sum((found[k] - v).square().sum() for k, v in exact.items() if v is not None).sqrt()

    plain = error(model)
    assert all(error(fused) <= 2 * plain for _ in range(9))
