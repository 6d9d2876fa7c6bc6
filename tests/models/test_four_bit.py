"""bitsandbytes' four-bit layers after `apex.fuse`, beside twins that were not fused."""

import copy
import pickle

import pytest
import torch
from torch import nn

import apex
from apex._models.tower.memory import plan
from tests.models import replaying
from tests.models.architectures import assert_alike, build, outcome
from tests.models.packed import FORMS, Pair, needs_packing, real_batch

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
pytest.importorskip("apex.fused_dense")
pytestmark = pytest.mark.filterwarnings("ignore:.*erge lora module", "ignore::FutureWarning")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
BITS, LORA, MLP, JOINT, GRAPH = "four bits", "LoRA", "SwiGLU", "joint projections", "CUDA graph"


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"):  # On a CPU it would compile for half a minute.
        yield


def quantize(root, device, compute=F32, **options):
    options = {"quant_type": "nf4", **options}
    for parent in list(root.modules()):
        for name, old in list(parent.named_children()):
            if type(old) is nn.Linear:
                new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, compute)
                new.quant_storage = options.get("quant_storage", torch.uint8)
                new.weight = bnb.nn.Params4bit(old.weight.data, module=new, **options).to(device)
                new.bias, new.support_avx512bf16_for_cpu = old.bias, False
                setattr(parent, name, new)


def adapt(model, targets, **options):
    model.is_loaded_in_4bit = True
    options = {"r": 8, "init_lora_weights": False, "target_modules": targets, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64, bias=n % 2 == 1) for n in range(4))
        self.mlp = Mlp()

    def forward(self, x):
        q = self.q(x)
        k = self.k(x)
        v = self.v(x)
        self.dtypes = [q.dtype, k.dtype, v.dtype]
        return self.mlp(self.out(q * k + v))


ALL = ["q", "k", "v", "out", "gate", "up", "down"]


class Twins:
    def __init__(self, device, dtype=F32, compute=F32, targets=ALL, lora=(), **options):
        plain = Net().to(device, dtype).requires_grad_(False)
        quantize(plain, device, compute, **options)
        self.plain = adapt(plain, targets, **dict(lora)) if targets else plain
        self.fused, self.device = copy.deepcopy(self.plain), device
        self.report = apex.fuse(self.fused)

    def each(self, change):
        change(self.plain), change(self.fused)

    def outcome(self, model, dtype):
        torch.manual_seed(1)
        x = torch.randn(10, 64).to(self.device, dtype).requires_grad_()
        y = model(x)
        leaves = [x, *[parameter for parameter in model.parameters() if parameter.requires_grad]]
        return [y, *torch.autograd.grad(y, leaves, torch.randn(y.shape).to(y), allow_unused=True)]

    def compare(self, dtype=F32, share=2e-5):
        """Returns the fused calls by rule."""
        self.report.outcomes.clear()
        pairs = zip(self.outcome(self.fused, dtype), self.outcome(self.plain, dtype))
        for found, wanted in pairs:
            bound = 0 if wanted is None else share * wanted.abs().max().item()
            torch.testing.assert_close(found, wanted, rtol=0, atol=bound)
        assert self.fused.dtypes == self.plain.dtypes
        return {rule: count for (rule, why), count in self.report.outcomes.items() if why is None}

    def declined(self, text, rule=BITS):
        return any(text in reason for reason in self.report.calls(rule).declined)


WHOLE = {JOINT: 1, LORA: 1, MLP: 1}
BASES = {BITS: 7, MLP: 1}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quant_type": "fp4", "compress_statistics": False},
        {"quant_type": "fp4", "blocksize": 256, "quant_storage": BF16},
        {"compress_statistics": False, "blocksize": 4096, "quant_storage": F32},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*(aligned|blocksize)")
def test_every_format(kernel_device, options):
    twins = Twins(kernel_device, **options)
    assert not twins.report.left_alone and twins.compare() == WHOLE
    ours, theirs = twins.fused.state_dict(), twins.plain.state_dict()
    assert list(ours) == list(theirs)
    for name in ours:
        assert torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8))


@pytest.mark.parametrize(
    "targets, expected",
    [
        (None, {BITS: 4, MLP: 1}),
        (["q", "v"], {JOINT: 1, BITS: 1, MLP: 1}),
        (["down"], {BITS: 4, MLP: 1}),
    ],
    ids=str,
)
def test_layers_without_adapters(kernel_device, targets, expected):
    assert Twins(kernel_device, targets=targets).compare() == expected


@pytest.mark.parametrize(
    "given, compute, cast, expected",
    [
        (BF16, BF16, None, WHOLE),
        (BF16, BF16, BF16, WHOLE),
        (BF16, F32, None, WHOLE),
        (BF16, None, None, WHOLE),
        (F32, BF16, None, WHOLE),
        (F32, BF16, BF16, WHOLE),
        (F32, F16, F16, WHOLE),
        (F16, F16, None, WHOLE),
        (F16, None, None, WHOLE),
        (F32, F16, None, BASES),
    ],
    ids=str,
)
def test_each_precision(kernel_device, given, compute, cast, expected):
    twins = Twins(kernel_device, given, compute)
    with torch.autocast(kernel_device.type, cast or BF16, enabled=cast is not None):
        assert twins.compare(given, share=0.04) == expected
    for ours, theirs in zip(twins.fused.modules(), twins.plain.modules()):
        if isinstance(theirs, bnb.nn.Linear4bit):
            assert ours.compute_dtype is theirs.compute_dtype
            assert theirs.bias is None or ours.bias.dtype is theirs.bias.dtype


@pytest.mark.parametrize("lora", [{"bias": "all"}, {"lora_dropout": 0.3}], ids=str)
def test_trained_biases_and_dropout_keep_the_nodes(kernel_device, lora):
    twins = Twins(kernel_device, lora=lora)
    assert twins.compare() == WHOLE
    twins.each(nn.Module.eval)
    assert twins.compare() == WHOLE


def requantize(model):
    layer = model.mlp.up.base_layer
    values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    codes, state = bnb.functional.quantize_4bit(2 * values, quant_type="fp4", blocksize=128)
    layer.weight.data, layer.weight.quant_state = codes, state


def lose_state(model):
    """As FSDP does."""
    layer = model.out.base_layer
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)


def round_offset(model):
    """As loading under a default dtype of bf16 does."""
    state = model.out.base_layer.weight.quant_state
    state.offset = state.offset.bfloat16()


def second_adapter(model, **options):
    torch.manual_seed(2)
    model.add_adapter("second", peft.LoraConfig(target_modules=["out"], **options))
    model.base_model.set_adapter("second")


def doubled(module):
    module.register_forward_hook(lambda module, args, y: 2 * y)


CHANGES = {
    "merged": (lambda m: m.merge_adapter(), BASES),
    "unmerged": (lambda m: (m.merge_adapter(), m.unmerge_adapter()), WHOLE),
    "unloaded": (lambda m: m.merge_and_unload(), {BITS: 4, MLP: 1}),
    "disabled": (lambda m: m.base_model.disable_adapter_layers(), BASES),
    "dora": (lambda m: second_adapter(m, use_dora=True), BASES),
    "requantized": (requantize, WHOLE),
    "without its state": (lose_state, WHOLE),
    "with a bf16 offset": (round_offset, WHOLE),
    "hooked base": (lambda m: doubled(m.out.base_layer), {JOINT: 1, BITS: 1, MLP: 1}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_call_heeds_a_later_change(kernel_device, change):
    twins, (apply, expected) = Twins(kernel_device), CHANGES[change]
    assert twins.compare() == WHOLE
    twins.each(apply)
    assert twins.compare() == expected


def test_layers_of_unlike_compute_dtypes_stay_apart(kernel_device):
    twins = Twins(kernel_device)
    for name in ("k", "mlp.down"):
        twins.each(
            lambda m, name=name: setattr(
                m.base_model.model.get_submodule(name).base_layer, "compute_dtype", BF16
            )
        )
    assert twins.compare(share=0.04) == {LORA: 7, MLP: 1}


@pytest.mark.parametrize("owner, name", [(bnb, "matmul_4bit"), (bnb.nn.Linear4bit, "forward")])
def test_patched_code_runs(kernel_device, monkeypatch, owner, name):
    twins, original = Twins(kernel_device), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))
    assert twins.compare() == {MLP: 1} and twins.declined("four-bit base", LORA)
    assert (
        "code has been replaced"
        in apex.fuse(twins.fused).left_alone["base_model.model.q.base_layer"]
    )


def test_the_report_says_why_a_layer_was_left_alone():
    assert "eight bits" in apex.fuse(nn.Sequential(bnb.nn.Linear8bitLt(8, 8))).left_alone["0"]
    report = Twins("cpu", lora={"use_dora": True}).report
    assert "one plain adapter" in report.left_alone["base_model.model.q"]
    report = apex.fuse(Twins("cpu").fused, exclude=[BITS])
    assert "excluded" in report.left_alone["base_model.model.q"]


def test_generation_keeps_the_kernel_of_bitsandbytes(kernel_device):
    twins = Twins(kernel_device)
    for mode in (torch.no_grad, torch.inference_mode):
        for rows, expected in ((2, 0), (65, 4)):
            twins.report.outcomes.clear()
            x = torch.randn(rows, 64, device=kernel_device)
            with mode():
                torch.testing.assert_close(twins.fused(x), twins.plain(x), rtol=1e-4, atol=1e-4)
            assert twins.report.calls(LORA).fused == expected
            assert twins.declined("few tokens") == (not expected)


def test_copies_and_pickles(kernel_device):
    twins = Twins(kernel_device)
    twins.fused = copy.deepcopy(twins.fused)
    assert twins.compare() == WHOLE
    layer = pickle.loads(pickle.dumps(twins.fused.q.base_layer))
    assert type(layer) is bnb.nn.Linear4bit


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp(kernel_device, tmp_path, version):
    from torch.distributed import fsdp

    twins = Twins(kernel_device, quant_storage=F32)
    backend = "nccl" if kernel_device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = twins.fused
        if version == 1:
            model = fsdp.FullyShardedDataParallel(
                model, use_orig_params=True, device_id=kernel_device
            )
        else:
            mesh = torch.distributed.device_mesh.init_device_mesh(kernel_device.type, (1,))
            for part in (model.mlp, model):
                fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True)
        x = torch.randn(3, 64, device=kernel_device)
        for each in (model, twins.plain) * 2:
            each(x).square().sum().backward()
        assert [twins.report.calls(rule).fused for rule in (*WHOLE, BITS)] == [2, 2, 2, 0]
        for ours, theirs in zip(twins.fused.parameters(), twins.plain.parameters()):
            if theirs.requires_grad:
                grad = ours.grad.full_tensor() if version == 2 else ours.grad.view_as(theirs)
                torch.testing.assert_close(grad, theirs.grad, rtol=1e-4, atol=1e-4)
    finally:
        torch.distributed.destroy_process_group()


def qlora(device, dtype=F32, prepare=False, lora=(), **options):
    model = build("llama", device).to(dtype)
    quantize(model.model.layers, device, dtype, **options)
    model.is_loaded_in_4bit = True
    if prepare:
        model = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": True})
    model = adapt(model, "all-linear", **dict(lora))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.mul_(0.3)
    return model


@needs_packing
@pytest.mark.parametrize("form", FORMS)
def test_a_llama_runs_packed(kernel_device, form):
    pair = Pair(qlora(kernel_device), kernel_device, checkpoints=True)
    assert [pair.step(form) for _ in range(2)] == [0, 2]
    assert not any(pair.report.calls(rule).declined for rule in WHOLE)


def with_autocast(enabled):
    def run(model, batch):
        model.zero_grad()
        with torch.autocast(batch["labels"].device.type, BF16, enabled=enabled):
            loss = model(**batch).loss
        loss.backward()
        return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}

    return run


@needs_packing
@pytest.mark.parametrize("cast", [False, True])
def test_a_model_that_peft_has_prepared(kernel_device, cast):
    pair = Pair(qlora(kernel_device, BF16, prepare=True), kernel_device)
    assert pair.fused.base_model.model.model.norm.weight.dtype is F32

    assert [pair.step(run=with_autocast(cast), share=0.1) for _ in range(2)] == [0, 2]
    assert all(pair.fused_calls(rule) for rule in WHOLE)
    assert not any(pair.report.calls(rule).declined for rule in WHOLE)


@needs_packing
def test_reading_the_padding_allows_for_the_compute_dtype(kernel_device):
    model = qlora(kernel_device, BF16, prepare=True)
    model.gradient_checkpointing_disable()
    pair, batch = Pair(model, kernel_device), real_batch("right", kernel_device)
    pair.step(share=0.1)
    logits = pair.fused(**batch).logits
    assert pair.fused_calls("unpad") == 2
    # On a GPU, products of other sizes round otherwise by about this much.
    with torch.no_grad():
        pair.fused.base_model.model.model.layers[0].input_layernorm.weight.data.mul_(1.002)
        expected = pair.plain(**batch).logits
    torch.testing.assert_close(logits.detach(), expected, rtol=0, atol=0.05 * expected.max().item())


def test_a_checkpoint_that_holds_four_bits(kernel_device, tmp_path):
    transformers = pytest.importorskip("transformers")
    load, config = (
        transformers.AutoModelForCausalLM.from_pretrained,
        transformers.BitsAndBytesConfig,
    )
    build("llama", "cpu").save_pretrained(tmp_path / "plain")
    options = {"dtype": BF16, "device_map": {"": kernel_device}}
    config = config(
        load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    load(tmp_path / "plain", quantization_config=config, **options).save_pretrained(
        tmp_path / "four"
    )
    pair = Pair(adapt(load(tmp_path / "four", **options).train(), "all-linear"), kernel_device)
    assert pair.step(rule=LORA, share=0.1, use_cache=False) == 2
    assert not any(pair.report.calls(rule).declined for rule in WHOLE)


def test_reentrant_checkpointing_repeats_the_dropout(kernel_device):
    found = []
    for checkpoints in (False, True):
        model = qlora(kernel_device, BF16, prepare=True, lora={"lora_dropout": 0.3})
        if not checkpoints:
            model.gradient_checkpointing_disable()
        apex.fuse(model, memory=False)
        torch.manual_seed(1)
        found.append(outcome(model, real_batch("right", kernel_device)))
    assert_alike(*found, share=0.02)


@needs_packing
def test_least_memory_runs_in_tiles(kernel_device, monkeypatch):
    replaying.Card(monkeypatch)
    monkeypatch.setattr(plan, "TILE", 8)
    model = qlora(kernel_device)
    mlp = model.base_model.model.model.layers[0].mlp
    mlp.up_proj = mlp.up_proj.base_layer
    pair = Pair(model, kernel_device, memory="least")
    assert [pair.step() for _ in range(2)] == [0, 2]
    assert pair.step(rule=MLP) == 2 * 3


def until_replayed(pair, run=outcome):
    while not pair.fused_calls(GRAPH):
        assert sum(pair.report.calls(GRAPH).declined.values()) < 30, pair.report
        run(pair.fused, real_batch("right", pair.device))


@needs_packing
@pytest.mark.parametrize("prepare, memory", [(False, None), (False, "least"), (True, None)])
def test_replay_in_bf16(kernel_device, monkeypatch, prepare, memory):
    replaying.always(kernel_device, monkeypatch)
    model, run = qlora(kernel_device, BF16, prepare), with_autocast(prepare)
    pair = Pair(model, kernel_device, not prepare, graphs=True, memory=memory)
    until_replayed(pair, run)
    assert pair.step(lengths=(7, 8, 3), run=run, rule=GRAPH, share=0.1) == 2
    assert not any(pair.report.calls(rule).declined for rule in WHOLE)


def new_state(model):
    weight = model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight
    weight.quant_state = copy.deepcopy(weight.quant_state)
    weight.quant_state.state2.absmax.mul_(3)


def new_scales(model):
    state = model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight.quant_state
    state.state2.absmax = 3 * state.state2.absmax


@needs_packing
@pytest.mark.parametrize(
    "change",
    [new_state, new_scales, lambda m: (m.merge_adapter(), m.unmerge_adapter())],
    ids=["state", "scales", "merge"],
)
def test_replay_notices_other_weights(kernel_device, monkeypatch, change):
    replaying.always(kernel_device, monkeypatch)
    model = qlora(kernel_device, quant_storage=F32)
    model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.data[0] = torch.nan
    pair = Pair(model, kernel_device, checkpoints=True, graphs=True)
    until_replayed(pair)
    assert pair.step(rule=GRAPH) == 2
    pair.each(change)
    assert pair.step(rule=GRAPH) < 2
