"""`apex.fuse(model, loss=True)` on transformers' models, beside their unfused twins."""

import copy

import pytest
import torch
from torch import distributed as dist

import apex
from apex._core.compat import TORCH_VERSION
from apex.contrib.xentropy import fused_linear_cross_entropy
from tests.support.processes import spawn

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:apex.fuse left alone")

SIZES = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MODELS = {
    "LlamaForCausalLM": LLAMA,
    "Qwen3ForCausalLM": {**LLAMA, "tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": {**LLAMA, **EXPERTS, "output_router_logits": True},
    "Gemma2ForCausalLM": {**LLAMA, "final_logit_softcapping": 0.5},
    "Gemma3ForCausalLM": {**LLAMA, "final_logit_softcapping": 0.5},
    "GraniteForCausalLM": {**LLAMA, "logits_scaling": 4.0},
    "CohereForCausalLM": {**LLAMA, "logit_scale": 0.25},
    "PhiForCausalLM": LLAMA,  # Its head has a bias.
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {"intermediate_size": 16},
}


def twins(name, device="cpu"):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES, **MODELS[name], initializer_range=0.2)).to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if getattr(module, "attention_dropout", 0) or getattr(module, "dropout_prob", 0):
            module.attention_dropout = module.dropout_prob = 0.0
    return model.train(), copy.deepcopy(model)


def batch(device="cpu", seed=0):
    tokens = torch.randint(99, (2, 80), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 50, -100)}


def compare(model, twin, inputs, lazy=True):
    outputs = [each(**inputs) for each in (model, twin)]
    for output in outputs:
        output.loss.backward()
    assert not lazy or outputs[0].logits.head.built_for is None
    torch.testing.assert_close(outputs[0].loss, outputs[1].loss)
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_every_gradient(real_device, name):
    model, twin = twins(name, real_device)
    assert apex.fuse(model, loss=True).swapped[""] == "loss without logits"
    compare(model, twin, batch(real_device))


def test_what_a_trainer_passes(real_device):
    model, twin = twins("LlamaForCausalLM", real_device)
    apex.fuse(model, loss=True)
    inputs = batch(real_device)
    compare(model, twin, {**inputs, "num_items_in_batch": torch.tensor(300)})
    compare(model, twin, {**inputs, "shift_labels": inputs["input_ids"].flip(1)})
    for each in (model, twin):
        each.gradient_checkpointing_enable()
    compare(model, twin, {**inputs, "use_cache": False})
    found = [each(**inputs, return_dict=False)[:2] for each in (model, twin)]
    torch.testing.assert_close(*[(loss, logits.detach()) for loss, logits in found])


def test_evaluation_and_generation():
    model, twin = twins("Gemma2ForCausalLM")
    apex.fuse(model, loss=True)
    inputs = batch()
    assert type(model.eval()(**inputs).logits) is torch.Tensor
    prompt = inputs["input_ids"][:, :4]
    assert torch.equal(*[m.eval().generate(prompt, max_new_tokens=3) for m in (model, twin)])


@pytest.mark.parametrize("head", [False, True])
def test_lora(head):
    peft = pytest.importorskip("peft")
    config = {"target_modules": ["q_proj"] + ["lm_head"] * head, "init_lora_weights": False}
    model = peft.get_peft_model(
        twins("LlamaForCausalLM")[0], peft.LoraConfig(task_type="CAUSAL_LM", **config)
    )
    twin, report = copy.deepcopy(model), apex.fuse(model, loss=True)
    assert "loss without logits" in report.swapped["base_model.model"]
    compare(model, twin, batch(), lazy=True)


def wrappers(device, ranks):
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    def shard(model, *parts, **options):
        mesh = dist.device_mesh.init_device_mesh(device, (ranks,))
        for module in (*model.model.layers, *parts, model):
            fully_shard(module, mesh=mesh, **options)
        return model

    def tail(model):
        return [model.model.norm, model.lm_head]

    tied, untied = "Gemma2ForCausalLM", "LlamaForCausalLM"
    yield tied, DistributedDataParallel
    yield tied, lambda model: DistributedDataParallel(model, find_unused_parameters=True)
    yield tied, shard
    yield tied, lambda model: shard(model, reshard_after_forward=True)
    yield untied, lambda model: shard(model, model.lm_head)
    yield untied, lambda model: shard(model, tail(model))
    # This is how accelerate shards a tied head.
    yield tied, lambda m: shard(m, [*tail(m), m.model.embed_tokens], reshard_after_forward=False)


def run_rank(rank, path, device, ranks):
    backend, store = "gloo" if device == "cpu" else "nccl", dist.FileStore(path, ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    for name, wrap in wrappers(device, ranks):
        model, twin = twins(name, device)
        apex.fuse(model, loss=True)
        model = wrap(model)
        for seeds in ((0, 1), (2, 3)):
            output = model(**batch(device, seeds[rank]))
            if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
                with torch.no_grad():  # This frees the gathered weights once more.
                    model(**batch(device))
            output.loss.backward()
            assert output.logits.head.built_for is None
            (sum(twin(**batch(device, seed)).loss for seed in seeds[:ranks]) / ranks).backward()
        for ours, theirs in zip(model.parameters(), twin.parameters()):
            whole = getattr(ours.grad, "full_tensor", ours.grad.clone)()
            torch.testing.assert_close(whole, theirs.grad, rtol=1e-4, atol=1e-5)
    hidden = torch.ones(2, 16, device=device)
    with pytest.raises(RuntimeError, match="weight is a DTensor"):
        fused_linear_cross_entropy(hidden, model.lm_head.weight, hidden[:, 0].long())
    dist.destroy_process_group()


@pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="needs FSDP2 on the CPU")
@pytest.mark.no_launch  # The ranks are other processes.
def test_data_parallel_and_sharded_models(real_device, tmp_path):
    ranks = 2 if real_device.type == "cpu" else 1  # NCCL takes one rank for each GPU.
    arguments = str(tmp_path / "store"), real_device.type, ranks
    spawn(run_rank, arguments, nprocs=ranks)
