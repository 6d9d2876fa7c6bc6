"""`apex.fuse` on the Llama-style models of transformers."""

import torch
import transformers

from tests.clients.programs.common import flat


def main(device, folder, with_apex):
    values, swapped = {}, {}
    for kind in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "gemma"):
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, head_dim=16, eos_token_id=2,
        )  # fmt: skip
        model = transformers.AutoModelForCausalLM.from_config(config).to(device)
        if with_apex:
            import apex

            names = apex.fuse(model).swapped.values()
            swapped[kind] = sum(name in ("RMSNorm", "SwiGLU", "GeGLU") for name in names)
        tokens = torch.randint(64, (3, 10)).to(device)
        model(tokens, labels=tokens).loss.backward()
        model.save_pretrained(folder / kind)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / kind).to(device)
        values[f"{kind} gradients"] = flat(parameter.grad for parameter in model.parameters())
        values[f"{kind} reloaded"] = loaded(tokens).logits.detach()
    return {"values": values, "classes": [], "swapped": swapped}
