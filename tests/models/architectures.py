"""Tiny versions of transformers' architectures, and a batch for each."""

import pytest
import torch

WIDTH, VOCABULARY = 64, 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
T5 = {"d_model": WIDTH, "d_ff": 2 * WIDTH, "d_kv": 32, "num_layers": 1, "decoder_start_token_id": 0}
LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
IMAGES = {"image_size": 8, "patch_size": 4, "num_labels": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], **LINEAR}
SHARED = {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": WIDTH}
# A dense layer, and then a mixture with a shared expert.
ROUTED = {**EXPERTS, "n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
ROUTED.update(n_group=1, topk_group=1)
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 2, "v_head_dim": 32}
LATENT.update(qk_rope_head_dim=16, qk_nope_head_dim=32, head_dim=16)
PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
# The last two layers take the keys and values of the first two.
GEMMA4 = {**MIXED, **PER_LAYER, "layer_types": MIXED["layer_types"] * 2, "num_hidden_layers": 4}
GEMMA4.update(num_kv_shared_layers=2)
BART = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2}
BART.update(encoder_ffn_dim=2 * WIDTH, decoder_ffn_dim=2 * WIDTH)
LLAMA4 = {"intermediate_size_mlp": 2 * WIDTH, "num_local_experts": 2}
LLAMA4.update(interleave_moe_layer_step=2, no_rope_layers=[1, 0], attention_chunk_size=4)
CAUSAL, MASKED = "AutoModelForCausalLM", "AutoModelForMaskedLM"
SEQ2SEQ, VISION = "AutoModelForSeq2SeqLM", "AutoModelForImageClassification"

# By transformers' `model_type`: the kind of model, and what its configuration needs beside SIZES.
ARCHITECTURES = {
    "llama": (CAUSAL, {}),
    "llama4_text": (CAUSAL, LLAMA4),
    "mistral": (CAUSAL, {"sliding_window": 4}),
    "mixtral": (CAUSAL, {"num_local_experts": 4, "output_router_logits": True}),
    "qwen2": (CAUSAL, {}),
    "qwen2_moe": (CAUSAL, SHARED),
    "qwen3": (CAUSAL, {}),
    "qwen3_moe": (CAUSAL, {**EXPERTS, "num_experts": 4, "output_router_logits": True}),
    "qwen3_5_text": (CAUSAL, HYBRID),
    "gpt_oss": (CAUSAL, {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}),
    "gemma": (CAUSAL, {}),
    "gemma2": (CAUSAL, MIXED),
    "gemma3_text": (CAUSAL, MIXED),
    "gemma4_text": (CAUSAL, {**GEMMA4, "global_head_dim": 64}),
    "deepseek_v3": (CAUSAL, {**ROUTED, **LATENT}),
    "arcee": (CAUSAL, {}),
    "phi": (CAUSAL, {}),
    "phi3": (CAUSAL, {}),
    "cohere": (CAUSAL, {}),
    "granite": (CAUSAL, {"logits_scaling": 2.0, "residual_multiplier": 0.5}),
    "olmo2": (CAUSAL, {}),
    "olmoe": (CAUSAL, {"num_experts": 4, "num_experts_per_tok": 2}),
    "glm4": (CAUSAL, {}),
    "smollm3": (CAUSAL, {"no_rope_layers": [1, 0]}),
    "exaone4": (CAUSAL, MIXED),
    "stablelm": (CAUSAL, {}),
    "starcoder2": (CAUSAL, {}),
    "ministral": (CAUSAL, MIXED),
    "olmo": (CAUSAL, {}),
    "olmo3": (CAUSAL, MIXED),
    "helium": (CAUSAL, {}),
    "gpt2": (CAUSAL, {}),
    "gpt_neox": (CAUSAL, {}),
    "gpt_bigcode": (CAUSAL, {}),
    "opt": (CAUSAL, {"ffn_dim": 2 * WIDTH, "word_embed_proj_dim": WIDTH}),
    "bert": (MASKED, {}),
    "roberta": (MASKED, {}),
    "electra": (MASKED, {"embedding_size": WIDTH}),
    "distilbert": (MASKED, {"hidden_dim": 2 * WIDTH}),
    "modernbert": (MASKED, {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 4}),
    "t5": (SEQ2SEQ, T5),
    "mt5": (SEQ2SEQ, T5),
    "vit": (VISION, IMAGES),
    "dinov2": (VISION, IMAGES),
}
# These are tested only with --slow.
MORE = {
    "qwen3_next": (CAUSAL, {**HYBRID, **SHARED}),
    "qwen3_5_moe_text": (CAUSAL, {**HYBRID, **SHARED}),
    "deepseek_v2": (CAUSAL, {**ROUTED, **LATENT}),
    "minicpm3": (CAUSAL, LATENT),
    "glm": (CAUSAL, {}),
    "glm4_moe": (CAUSAL, {**ROUTED, "use_qk_norm": True}),
    "glm4_moe_lite": (CAUSAL, {**ROUTED, **LATENT}),
    "dots1": (CAUSAL, ROUTED),
    "ernie4_5": (CAUSAL, {}),
    "ernie4_5_moe": (CAUSAL, {"moe_intermediate_size": WIDTH, "moe_num_experts": 4, "moe_k": 2}),
    "hunyuan_v1_dense": (CAUSAL, {}),
    "hunyuan_v1_moe": (CAUSAL, {"num_experts": 4, "moe_topk": 2}),
    "minimax_m2": (CAUSAL, {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granitemoe": (CAUSAL, {"num_local_experts": 4}),
    "afmoe": (CAUSAL, {**MIXED, **EXPERTS, "num_experts": 4, "num_dense_layers": 1}),
    "exaone_moe": (CAUSAL, {**MIXED, **EXPERTS, "num_experts": 4}),
    "flex_olmo": (CAUSAL, {"num_experts": 4, "num_experts_per_tok": 2}),
    "cohere2": (CAUSAL, MIXED),
    "vaultgemma": (CAUSAL, MIXED),
    "cwm": (CAUSAL, MIXED),
    "ministral3": (CAUSAL, {}),
    "seed_oss": (CAUSAL, {}),
    "nemotron": (CAUSAL, {}),
    "nanochat": (CAUSAL, {}),
    "jais2": (CAUSAL, {}),
    "bitnet": (CAUSAL, {}),
    "persimmon": (CAUSAL, {}),
    "gptj": (CAUSAL, {"rotary_dim": 16}),
    "codegen": (CAUSAL, {"rotary_dim": 8, "num_attention_heads": 4}),
    "biogpt": (CAUSAL, {}),
    "xlm-roberta": (MASKED, {}),
    "bart": (SEQ2SEQ, BART),
    "clip": (VISION, {"vision_config": {**SIZES, **IMAGES}, **IMAGES}),
    "siglip": (VISION, {"vision_config": {**SIZES, **IMAGES}, **IMAGES}),
}
ARCHITECTURES.update(MORE)


def build(name, device, **changes):
    """A model without dropout, whose every parameter is random, norms and biases too."""
    transformers = pytest.importorskip("transformers")
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    kind, particular = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **{**SIZES, **particular, **changes})
    for key, value in config.to_dict().items():
        if isinstance(value, float) and "drop" in key and key not in changes:
            setattr(config, key, 0.0)
    config.use_cache = False
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device).train()


def batch_for(name, device, length=7, padded=False):
    generator = torch.Generator().manual_seed(length)
    kind = ARCHITECTURES[name][0]
    if kind == VISION:
        pixels = torch.randn(2, 3, 8, 8, generator=generator)
        return {"pixel_values": pixels.to(device), "labels": torch.tensor([1, 3], device=device)}
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=generator).to(device)
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    batch["labels"][0, 1:3] = -100
    if padded:
        batch["attention_mask"] = torch.ones_like(tokens)
        batch["attention_mask"][1, -2:], batch["labels"][1, -2:] = 0, -100
    return batch


def outcome(model, batch):
    """The loss and every gradient, by name."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


def assert_alike(found, expected, share=2e-4):
    """Each may differ by `share` of its largest value, or of a hundredth of any gradient's."""
    assert list(found) == list(expected)
    sizes = {name: 0 if t is None else t.abs().max().item() for name, t in expected.items()}
    floor = max(size for name, size in sizes.items() if name != "loss") / 100
    for name, wanted in expected.items():
        error = share * max(sizes[name], floor)
        torch.testing.assert_close(
            found[name], wanted, rtol=0, atol=error, msg=lambda text, name=name: f"{name}: {text}"
        )
