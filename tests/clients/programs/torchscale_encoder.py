"""torchscale takes Apex's LayerNorm whenever it can import it."""

import torch
from torchscale.architecture.config import EncoderConfig
from torchscale.architecture.encoder import Encoder

from tests.clients.programs.common import class_of, flat


def main(device, folder, with_apex):
    config = EncoderConfig(
        encoder_embed_dim=32, encoder_attention_heads=4, encoder_ffn_embed_dim=64,
        encoder_layers=2, vocab_size=64, subln=True, multiway=True,
    )  # fmt: skip
    model = Encoder(config, embed_tokens=torch.nn.Embedding(64, 32)).to(device)
    output = model(torch.randint(64, (3, 10)).to(device), multiway_split_position=4)["encoder_out"]
    output.backward(torch.randn(output.shape).to(device))
    gradients = flat(parameter.grad for parameter in model.parameters())
    values = {"output": output.detach(), "gradients": gradients}
    return {"values": values, "classes": [class_of(model.layer_norm.B)]}
