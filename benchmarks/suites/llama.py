"""A step of a 1.2B transformers Llama: 4 x 2048 tokens, fp32 weights, bf16 autocast, AdamW.

With bf16 weights the two would not do the same work: PyTorch's AdamW keeps bf16 moments there.
"""

from __future__ import annotations

import importlib.util
from functools import partial

import torch
from torch import Tensor

import apex
from apex.contrib.xentropy import fused_linear_cross_entropy
from apex.optimizers import FusedAdam
from benchmarks.harness import Bench
from benchmarks.steps import compare_steps, training_step
from benchmarks.timing import Call

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "use_cache": False,
}
BATCH = (4, 2048)
OPTIONS = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}


def build(library: str) -> Call:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama import modeling_llama

    torch.manual_seed(0)
    with torch.device("cuda"):
        tokens = torch.randint(SHAPE["vocab_size"], BATCH)
        model = LlamaForCausalLM(LlamaConfig(**SHAPE))
    if library == "apex":
        apex.fuse(model)
        targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)

        def fused_loss() -> Tensor:
            hidden = model.model(tokens).last_hidden_state
            return fused_linear_cross_entropy(hidden, model.lm_head.weight, targets)

        optimizer = FusedAdam(model.parameters(), max_grad_norm=1.0, **OPTIONS)
        return training_step(optimizer, fused_loss, None)

    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # Liger patches the whole module. Keep its patches to its own model's forward.
    before = dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=model)
    patched = dict(vars(modeling_llama))
    vars(modeling_llama).update(before)

    def liger_loss() -> Tensor:
        vars(modeling_llama).update(patched)
        try:
            return model(tokens, labels=tokens).loss
        finally:
            vars(modeling_llama).update(before)

    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    return training_step(
        torch.optim.AdamW(model.parameters(), fused=True, **OPTIONS), liger_loss, clip
    )


def run(bench: Bench) -> None:
    if importlib.util.find_spec("transformers") is None:
        print("llama: skipped, since it needs transformers")
        return
    ours = "apex.fuse, with the loss and the optimizer changed by hand"
    builders = {ours: partial(build, "apex")}
    if bench.has_peer("liger"):
        builders["liger"] = partial(build, "liger")
    compare_steps(bench, "Llama 1B step", builders, {ours: ("liger", None, None)})
