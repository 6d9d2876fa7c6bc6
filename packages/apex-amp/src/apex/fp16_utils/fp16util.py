"""Converting networks to fp16, and moving values between a model and its fp32 masters."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor, nn

from apex._amp import multi_tensor
from apex._amp.containers import call_with_casts
from apex._amp.model import convert_module as convert_module
from apex._amp.model import convert_modules
from apex._core.compat import training

clip_grad_norm = torch.nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    """Casts its input to fp16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """Converts `network` to fp16, affine batch norms aside, and casts floating inputs to match."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return call_with_casts(self.network, inputs, {}, torch.float16)


def _is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, training.BatchNorm) and module.affine


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Make every affine batch norm fp32, in place."""
    for child in filter(_is_affine_batch_norm, module.modules()):
        child.float()
    return module


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast everything but affine batch norms, in place."""
    convert_modules(network, dtype, _is_affine_batch_norm)
    return network


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Make `network` fp16 with fp32 affine batch norms, and put a `tofp16` before it."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[Tensor]]:
    """The trainable parameters, and fp32 copies: one each, or with `flat_master` one for all."""
    params = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [p.detach().to(torch.float32, copy=True).requires_grad_() for p in params]
    master = nn.Parameter(torch.cat([param.detach().float().flatten() for param in params]))
    master.grad = torch.zeros_like(master)
    return params, [master]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Copy gradients, still scaled. An absent one stays None, or is zero in a flat master."""
    params, masters = _paired(model_params, master_params, flat_master)
    if flat_master:
        if masters[0].grad is None:
            masters[0].grad = torch.empty_like(masters[0])
        targets = _pieces(masters[0].grad, params)
        multi_tensor.copy(
            targets, [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        )
        return
    targets, sources = [], []
    for param, master in zip(params, masters):
        grad = param.grad
        if grad is None or grad.is_sparse:
            master.grad = None if grad is None else grad.to(master.dtype, copy=True)
            continue
        if master.grad is None:
            master.grad = torch.empty_like(master)
        targets.append(master.grad)
        sources.append(grad)
    multi_tensor.copy(targets, sources)


def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model's parameters."""
    params, masters = _paired(model_params, master_params, flat_master)
    multi_tensor.copy(params, _pieces(masters[0], params) if flat_master else masters)


def to_python_float(t: Any) -> Any:
    """The one number in a tensor or sequence."""
    return t.item() if hasattr(t, "item") else t[0]


def _paired(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat: bool
) -> tuple[list[Tensor], list[Tensor]]:
    params, masters = list(model_params), list(master_params)
    expected = [(sum(p.numel() for p in params),)] if flat else [tuple(p.shape) for p in params]
    found = [tuple(master.shape) for master in masters]
    if found != expected:
        raise ValueError(
            f"with flat_master={flat}, master_params must have the shapes {expected}, got {found}"
        )
    return params, masters


def _pieces(flat: Tensor, params: list[Tensor]) -> list[Tensor]:
    pieces = flat.detach().split([param.numel() for param in params])
    return [piece.view(param.shape) for piece, param in zip(pieces, params)]
