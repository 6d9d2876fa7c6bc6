"""transformers 4 builds T5 from Apex's RMSNorm, and in fp16 feeds it fp32 input."""

import torch
import transformers

from tests.clients.programs.common import class_of, flat


def main(device, folder, with_apex):
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0
    )
    model = transformers.T5EncoderModel(config).to(device)
    tokens = torch.randint(64, (3, 10)).to(device)
    output = model(tokens).last_hidden_state
    output.backward(torch.randn(output.shape).to(device))
    model.save_pretrained(folder)
    half = transformers.T5EncoderModel.from_pretrained(folder, dtype=torch.float16).to(device)
    values = {
        "output": output.detach(),
        "gradients": flat(parameter.grad for parameter in model.parameters()),
        "fp16": half(tokens).last_hidden_state.detach(),
    }
    return {"values": values, "classes": [class_of(half.encoder.final_layer_norm)]}
