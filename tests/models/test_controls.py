"""What a user has for bisecting a run, and what other libraries see of a fused model."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

import apex
from apex._models.fuse import RULE_NAMES
from apex._models.libraries import transformers as known
from tests.models.architectures import assert_alike, batch_for, build, outcome
from tests.models.layers import SwappingAttention

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.no_launch


def described(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def test_unfuse_restores_everything(kernel_device):
    model, batch = build("qwen3", kernel_device), batch_for("qwen3", kernel_device, padded=True)
    expected, before = outcome(model, batch), described(model)
    apex.fuse(model, loss=True, memory="least")
    outcome(model, batch), outcome(model, batch)
    apex.unfuse(model)
    calls = apex.paths()
    assert_alike(outcome(model, batch), expected, 1e-6)
    assert described(model) == before and apex.paths() == calls


def test_the_variable_switches_it_off(monkeypatch):
    model = build("llama", "cpu")
    before = described(model)
    monkeypatch.setenv("APEX_FUSE", "0")
    assert "APEX_FUSE=0" in str(apex.fuse(model, loss=True)) and described(model) == before


def test_an_excluded_module_runs_its_own_code_with_its_children(kernel_device):
    model, batch = build("llama", kernel_device), batch_for("llama", kernel_device)
    names = ["model.layers.0", "model.layers.1.self_attn.k_proj", "model.layers.1.mlp.up_proj"]
    report = apex.fuse(model, exclude=names)
    calls, linear = [], torch.nn.functional.linear
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("apex._fuse.swap._are_pytorchs", lambda functions: True)
        patch.setattr(nn.functional, "linear", lambda x, w, b: calls.append(w) or linear(x, w, b))
        outcome(model, batch)
    assert not any(name.startswith(names[0]) for name in report.swapped)
    for name in names[1:]:
        assert any(weight is model.get_submodule(name).weight for weight in calls)
    assert [report.calls(rule).fused for rule in ("RMSNorm", "joint projections")] == [2, 0]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"exclude": ["model.layer.0"]}, ValueError, "Did you mean.*model.layers.0"),
        ({"exclude": "RMSNorm"}, TypeError, "exclude must be a list"),
        ({"memory": 0}, ValueError, "memory must be"),
        ({"memory": True}, ValueError, "memory must be"),
        ({"unpad": 1}, TypeError, "unpad must be True or False"),
    ],
)
def test_bad_options_change_nothing(options, error, words):
    model = build("llama", "cpu")
    before = described(model)
    with pytest.raises(error, match=words):
        apex.fuse(model, **options)
    assert described(model) == before


def test_fusing_again_finds_adapters_and_keeps_the_options(kernel_device):
    peft = pytest.importorskip("peft")
    model = build("llama", kernel_device)
    apex.fuse(model, loss=True)
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, adapters)
    plain, batch = pickle.loads(pickle.dumps(model)), batch_for("llama", kernel_device)
    report = apex.fuse(model)
    assert_alike(outcome(model, batch), outcome(plain, batch))
    assert report.calls("LoRA").fused == 2 and report.calls("loss without logits").fused == 1


def test_fusing_again_keeps_what_is_excluded_under_its_new_name():
    model = build("llama", "cpu")
    apex.fuse(model, exclude=["model.layers.0", "SwiGLU"])
    wrapped = nn.ModuleDict({"inner": model})
    swapped = apex.fuse(wrapped).swapped
    assert "inner.model.layers.1.input_layernorm" in swapped and "SwiGLU" not in swapped.values()
    assert not any("layers.0" in name for name in swapped)
    assert apex.fuse(wrapped, exclude=[]).swapped["inner.model.layers.0.mlp"] == "SwiGLU"


def test_the_report_counts_only_what_ran():
    model = build("llama", "cpu")
    report = apex.fuse(model)
    assert "None has run yet" in report.summary()
    outcome(model, batch_for("llama", "cpu"))
    assert not report.calls("RMSNorm").fused and "not on an NVIDIA GPU" in report.summary()


def test_the_report_names_what_is_left_alone():
    assert "rotary embedding" in apex.fuse(SwappingAttention()).left_alone[""]
    reasons = " ".join(apex.fuse(build("deepseek_v3", "cpu")).left_alone.values())
    assert "projections stay apart" in reasons


def test_like_layers_keep_one_class():
    """accelerate's FSDP policy takes the class of the first layer that has the name."""
    model = build("modernbert", "cpu", num_hidden_layers=4)
    apex.fuse(model, loss=True, exclude=["model.layers.2"])
    assert len({type(layer) for layer in model.model.layers}) == 1


def test_diffusers_finds_its_blocks():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1}
    model = diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=8, pooled_projection_dim=8
    )
    block = model.transformer_blocks[0]
    kind = type(block)
    apex.fuse(model, exclude=[])
    assert type(block) is not kind
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    assert model.is_cache_enabled


def test_replicas_are_plain():
    model = build("llama", "cpu")
    plain = copy.deepcopy(model)
    apex.fuse(model, loss=True)
    replicas = [module._replicate_for_data_parallel() for module in model.modules()]
    assert [type(replica) for replica in replicas] == [type(module) for module in plain.modules()]


def test_an_explicit_implementation_of_experts_is_heeded():
    report = apex.fuse(build("qwen3_moe", "cpu", experts_implementation="eager"))
    assert "experts" not in report.swapped.values() and "'eager'" in str(report)


def test_the_names_that_we_know_resolve():
    if not transformers.__version__.startswith("5."):
        pytest.skip("older releases lack some, and lose those rules")
    for key, path in known.NAMES.items():
        importlib.import_module(path.partition(":")[0])
        assert known.find(key) is not None, path
    model = build("qwen3_moe", "cpu")
    model.gradient_checkpointing_enable()
    layer = model.model.layers[0]
    assert known.can_checkpoint(layer) and known.is_plain_checkpointing(
        known.checkpointing_of(layer)
    )
    assert known.mask_maker(model.config) and known.sdpa_is_unpatched()
    experts = layer.mlp.experts
    assert known.is_experts(type(experts).forward)
    assert all(known.functions_of_experts(type(experts), known.experts_implementation(experts)))
    assert len(set(RULE_NAMES)) == len(RULE_NAMES)


def fused_on_meta(name):
    """None if transformers itself cannot build it from its default configuration."""
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(name)
            model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception:
        return None
    return apex.fuse(model, loss=True, graphs=True)


def test_a_window_that_differs_by_layer():
    if "neomme" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no such model")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("neomme"))
    assert "failed on it" not in str(apex.fuse(model, loss=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_causal_language_model():
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    reports = {name: str(fused_on_meta(name)) for name in names}
    assert sum(report != "None" for report in reports.values()) > 100
    assert not [name for name, report in reports.items() if "failed on it" in report]
