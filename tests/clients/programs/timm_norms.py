"""timm's fast norm, on a ConvNeXt and on the layers that it does not contain."""

import timm
import torch

from tests.clients.programs.common import flat


def main(device, folder, with_apex):
    torch.backends.cudnn.allow_tf32 = False
    timm.layers.set_fast_norm()
    model = torch.nn.Sequential(
        timm.create_model("convnext_atto", num_classes=24, ls_init_value=0.1),
        timm.layers.LayerNorm(24, affine=False),
        timm.layers.RmsNorm(24),
        timm.layers.RmsNorm(24, affine=False),
    ).to(device)
    output = model(torch.randn(2, 3, 32, 32).to(device))
    output.backward(torch.randn(output.shape).to(device))
    gradients = flat(parameter.grad for parameter in model.parameters())
    return {"values": {"output": output.detach(), "gradients": gradients}, "classes": []}
