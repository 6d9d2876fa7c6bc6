"""What a release saved, and how each saved object is used afterwards.

`record.py` runs these on the release, and `test_saved.py` on this checkout. A case that a release
has recorded must therefore stay as it is.
"""

import contextlib
import io
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import apex
from apex import amp, fp16_utils, fused_dense, mlp, normalization, optimizers, parallel
from apex._core import compat
from apex.contrib import (
    bottleneck,
    cudnn_gbn,
    group_norm,
    groupbn,
    layer_norm,
    multihead_attn,
    transducer,
    xentropy,
)
from apex.contrib.bottleneck.bottleneck import FrozenBatchNorm2d
from apex.contrib.fmha.fmha import FMHA
from apex.contrib.optimizers import fused_adam, fused_lamb, fused_sgd
from apex.parallel.LARC import LARC
from apex.transformer import AttnMaskType, layers
from apex.transformer.functional import fused_softmax

DATA = Path(__file__).with_name("data")
BF16 = torch.bfloat16


def wave(*shape, seed=0):
    """Numbers in [-1, 1] that bf16 holds exactly, and that need no random generator."""
    index = torch.arange(torch.Size(shape).numel()) + 31 * seed + 1
    return ((index * index * 37 + index * 11) % 257 - 128).view(shape) / 128


def from_bytes(file, device="cpu"):
    trusted = {"weights_only": False} if compat.TORCH_VERSION >= (1, 13) else {}
    return torch.load(io.BytesIO(file), device, **trusted)


def filled(module):
    for seed, param in enumerate(module.parameters()):
        param.data.copy_(wave(*param.shape, seed=seed) / 2)
    return module


# Old PyTorch can deadlock if it frees a group whose worker still waits for the GIL.
GROUPS = []


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    GROUPS.append(dist.group.WORLD)
    try:
        yield
    finally:
        dist.destroy_process_group()


def hide(scores, mask):
    return scores.masked_fill(mask, -1e4)


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 16, False), nn.Linear(16, 16, False)
        self.down_proj, self.act_fn = nn.Linear(16, 16, False), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def fused_model():
    model = nn.Sequential(nn.LayerNorm(16), GatedBlock())
    assert len(apex.fuse(model).swapped) == 2
    return model


def network():
    return filled(nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)))


def rows():
    return [wave(6, 16)]


def image():
    return [wave(2, 3, 3, 16).permute(0, 3, 1, 2)]


def scores():
    return [4 * wave(2, 2, 16, 16), wave(2, 1, 16, 16, seed=1) > 0.5]


def labelled(*tensors):
    return [*tensors, torch.tensor([0, 5, 3, 15, 7, 2])]


def sequences():
    return [wave(5, 2, 16, seed=seed) for seed in range(3)]


def lengths():
    return [torch.tensor([4, 3]), torch.tensor([2, 1])]


def with_statistics(module):
    for seed, buffer in enumerate(module.buffers()):
        buffer.copy_(wave(*buffer.shape, seed=seed) / 2 + 1)
    return module


BERT = SimpleNamespace(attention_probs_dropout_prob=0.0, num_attention_heads=2, hidden_size=16)
ATTENTION = {"bias": True, "include_norm_add": True, "impl": "default"}
Softmax = fused_softmax.FusedScaleMaskSoftmax
LOSS = {"ignore_index": 3, "reduction": "sum", "label_smoothing": 0.1}
# A name, what makes the module, and what makes its arguments. Options differ from their defaults,
# so that one which is lost shows in the results.
MODULES = {
    "FusedLayerNorm": (partial(normalization.FusedLayerNorm, 16, 0.1), rows),
    "FusedLayerNorm-plain": (partial(normalization.FusedLayerNorm, 16, 0.1, False), rows),
    "FusedLayerNorm-centred": (
        partial(normalization.FusedLayerNorm, 16, 0.1, True, True, zero_centered_gamma=True),
        rows,
    ),
    "FusedRMSNorm": (partial(normalization.FusedRMSNorm, 16, 0.1, zero_centered_gamma=True), rows),
    "MixedFusedLayerNorm": (partial(normalization.MixedFusedLayerNorm, 16, 0.1), rows),
    "MixedFusedRMSNorm": (partial(normalization.MixedFusedRMSNorm, 16, 0.1), rows),
    "FastLayerNorm": (partial(layer_norm.FastLayerNorm, 16, 0.1), rows),
    "GroupNorm": (partial(group_norm.GroupNorm, 2, 16, 0.1, act="silu"), image),
    "FusedDense": (partial(fused_dense.FusedDense, 16, 16), rows),
    "FusedDense-no-bias": (partial(fused_dense.FusedDense, 16, 16, False), rows),
    "FusedDenseGeluDense": (partial(fused_dense.FusedDenseGeluDense, 16, 16, 16), rows),
    "FusedDenseGeluDense-exact": (
        partial(fused_dense.FusedDenseGeluDense, 16, 16, 16, approximate="none", recompute=True),
        rows,
    ),
    "FusedSwiGLU": (partial(fused_dense.FusedSwiGLU, 16, 16, bias=True, recompute=True), rows),
    "MLP": (partial(mlp.MLP, [16, 16, 16]), rows),
    "MLP-sigmoid": (partial(mlp.MLP, [16, 16, 16], False, "sigmoid"), rows),
    "FusedScaleMaskSoftmax": (
        partial(Softmax, False, False, AttnMaskType.causal, True, hide, True, 0.5),
        scores,
    ),
    "FusedScaleMaskSoftmax-unfused": (
        partial(Softmax, False, False, AttnMaskType.padding, False, hide, True, 0.5),
        scores,
    ),
    "GenericFusedScaleMaskSoftmax": (
        partial(fused_softmax.GenericFusedScaleMaskSoftmax, False, False, True, hide, True, 0.5),
        scores,
    ),
    "FusedCrossEntropyLoss": (
        lambda: xentropy.FusedCrossEntropyLoss(wave(16) + 2, **LOSS),
        lambda: labelled(wave(6, 16)),
    ),
    "FusedLinearCrossEntropyLoss": (
        lambda: xentropy.FusedLinearCrossEntropyLoss(class_weight=wave(16) + 2, **LOSS),
        lambda: labelled(wave(6, 16), wave(16, 16, seed=1)),
    ),
    "SyncBatchNorm": (partial(parallel.SyncBatchNorm, 16, 0.1, 0.3, fuse_relu=True), image),
    "DistributedDataParallel": (lambda: parallel.DistributedDataParallel(network()), rows),
    "FP16Model": (lambda: fp16_utils.FP16Model(nn.Identity()), rows),
    "tofp16": (fp16_utils.tofp16, rows),
    "fused": (fused_model, rows),
    "FusedLayerNorm-sequence-parallel": (
        partial(layers.FusedLayerNorm, 16, 0.1, sequence_parallel_enabled=True),
        rows,
    ),
    "SelfMultiheadAttn": (
        partial(multihead_attn.SelfMultiheadAttn, 16, 2, **ATTENTION),
        sequences,
    ),
    "EncdecMultiheadAttn": (
        partial(multihead_attn.EncdecMultiheadAttn, 16, 2, **ATTENTION),
        sequences,
    ),
    "FMHA": (partial(FMHA, BERT), lambda: [wave(7, 48), torch.tensor([0, 3, 7]).int(), 4]),
    "TransducerJoint": (
        partial(transducer.TransducerJoint, relu=True),
        lambda: [wave(2, 4, 8), wave(2, 2, 8, seed=1), *lengths()],
    ),
    "TransducerLoss": (
        transducer.TransducerLoss,
        lambda: [wave(2, 4, 3, 8), torch.tensor([[1, 5], [7, 2]]), *lengths(), 0],
    ),
    "FrozenBatchNorm2d": (lambda: with_statistics(FrozenBatchNorm2d(16)), image),
    "Bottleneck": (lambda: with_statistics(bottleneck.Bottleneck(16, 4, 8, stride=2)), image),
    "SpatialBottleneck": (lambda: with_statistics(bottleneck.SpatialBottleneck(16, 4, 8)), image),
    "GroupBatchNorm2d": (partial(cudnn_gbn.GroupBatchNorm2d, 16, 1, 0.1, 0.3), image),
    "BatchNorm2d_NHWC": (
        partial(groupbn.BatchNorm2d_NHWC, 16, fuse_relu=True),
        lambda: [wave(2, 3, 3, 16)],
    ),
}


def use_module(module, arguments, device):
    """The result, every gradient, and the buffers afterwards."""
    arguments = [each.to(device) if torch.is_tensor(each) else each for each in arguments]
    inputs = [t.requires_grad_() for t in arguments if torch.is_tensor(t) and t.is_floating_point()]
    y = module.to(device)(*arguments)
    y = y[0] if isinstance(y, tuple) else y
    leaves = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    module.zero_grad(set_to_none=True)
    y.backward(wave(*y.shape, seed=2).to(y))
    grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return [y.detach(), *grads, *module.buffers()]


def larc(groups):
    return LARC(optimizers.FusedSGD(groups, 0.1, 0.9), trust_coefficient=0.05)


def fp16_optimizer(groups):
    scaling = {
        "dynamic_loss_scale": True,
        "dynamic_loss_args": {"init_scale": 8, "scale_window": 2},
    }
    return fp16_utils.FP16_Optimizer(optimizers.FusedAdam(groups, 0.1), verbose=False, **scaling)


def muon(groups, **options):
    return optimizers.FusedMuon([groups[0], {**groups[1], "use_muon": False}], 0.1, **options)


def wrapper_of_2019(package):
    def make(groups):
        inner = fused_adam.FusedAdam(groups, 0.1, max_grad_norm=2.0)
        scaling = {"init_scale": 8, "scale_window": 2}
        return package.FP16_Optimizer(inner, dynamic_loss_scale=True, dynamic_loss_args=scaling)

    return make


def sgd_of_2019(groups):
    return apex.contrib.optimizers.FP16_Optimizer(fused_sgd.FusedSGD(groups, 0.1, 0.9), 8.0)


RULES = {
    "FusedAdam": partial(optimizers.FusedAdam, lr=0.1, betas=(0.8, 0.9), max_grad_norm=2.0),
    "FusedAdam-capturable": partial(optimizers.FusedAdam, lr=0.1, capturable=True),
    "FusedAdagrad": partial(optimizers.FusedAdagrad, lr=0.1, adagrad_w_mode=True),
    "FusedLAMB": partial(optimizers.FusedLAMB, lr=0.1, use_nvlamb=True),
    "FusedLion": partial(optimizers.FusedLion, lr=0.1),
    "FusedNovoGrad": partial(optimizers.FusedNovoGrad, lr=0.1, reg_inside_moment=True),
    "FusedSGD": partial(optimizers.FusedSGD, lr=0.1, momentum=0.9, wd_after_momentum=True),
}
LEAN = {
    "FusedAdam-16": partial(RULES["FusedAdam"], state_bits=16),
    "FusedAdam-remainders": partial(RULES["FusedAdam"], remainder_bits=16),
    "FusedAdam-8+8": partial(RULES["FusedAdam"], state_bits=8, remainder_bits=8),
    "FusedAdam-8-masters": partial(RULES["FusedAdam"], state_bits=8, master_weights=True),
    "FusedMuon-16+8": partial(muon, state_bits=16, remainder_bits=8),
}
# A name, what makes the optimizer from its groups, and the parameters' dtype.
OPTIMIZERS = {
    **{name: (make, torch.float32) for name, make in RULES.items()},
    **{
        f"{name}-masters": (partial(make, master_weights=True), BF16)
        for name, make in RULES.items()
    },
    "FusedAdam-rounding": (partial(RULES["FusedAdam"], stochastic_rounding=True), BF16),
    "FusedMixedPrecisionLamb": (
        partial(optimizers.FusedMixedPrecisionLamb, lr=0.1, reduced_precision_dtype=BF16),
        BF16,
    ),
    "LARC": (larc, torch.float32),
    "FP16_Optimizer": (fp16_optimizer, torch.float16),
    **{name: (make, BF16) for name, make in LEAN.items()},
    "FusedMuon": (partial(muon, momentum=0.9, max_grad_norm=2.0), torch.float32),
    "FusedMuon-masters": (partial(muon, master_weights=True, capturable=True), BF16),
    "FusedAdam-2019": (partial(fused_adam.FusedAdam, lr=0.1, eps_inside_sqrt=True), torch.float32),
    "FusedLAMB-2019": (partial(fused_lamb.FusedLAMB, lr=0.1), torch.float32),
    "FusedSGD-2019": (sgd_of_2019, torch.float16),
    "FP16_Optimizer-2019": (wrapper_of_2019(apex.contrib.optimizers), torch.float16),
    "FP16_Optimizer-flat": (wrapper_of_2019(optimizers), torch.float16),
}
CANNOT_BE_PICKLED = {"FP16_Optimizer"}


def parameters(name, dtype):
    shapes = [(3, 4), (5,), (7,)]
    if name.startswith("FusedMuon"):
        shapes = [(8, 16), (8, 2, 2, 2), (7,)]
    elif name.startswith("FusedAdam-8"):  # Only a large matrix gets 8 bits.
        shapes[0] = (64, 64)
    return [nn.Parameter(wave(*shape).to(dtype)) for shape in shapes]


def make_optimizer(name, params):
    return OPTIMIZERS[name][0](
        [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:]}]
    )


def take_steps(optimizer, params, steps):
    """The parameters afterwards, then the optimizer's state for each."""
    for step in steps:
        optimizer.zero_grad()
        loss = sum(
            (param.float() * wave(*param.shape, seed=step).to(param.device)).sum()
            for param in params
        )
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
    states = [optimizer.state[p] for group in optimizer.param_groups for p in group["params"]]
    return [param.detach() for param in params], [dict(state) for state in states]


LEVELS = ("O0", "O1", "O2", "O3")


def initialize(level, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    options = {"half_dtype": BF16, "loss_scale": "dynamic", "num_losses": 2, "verbosity": 0}
    return amp.initialize(model, optimizer, opt_level=level, **options)


def train(model, optimizer, steps):
    """The masters and the scales afterwards. Step 1 overflows."""
    for step in steps:
        optimizer.zero_grad()
        loss = model(wave(6, 16, seed=step)).float().square().mean()
        with amp.scale_loss(loss * (float("inf") if step == 1 else 1), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    return [param.detach() for param in amp.master_params(optimizer)], amp.state_dict()


SCALERS = {
    "amp": partial(amp.scaler.LossScaler, "dynamic", 64.0, 4.0, 3),
    "fixed": partial(fp16_utils.LossScaler, 32),
    "dynamic": partial(fp16_utils.DynamicLossScaler, 64, 4.0, 3),
}


def follow_scale(scaler, steps):
    """The scale after each of some steps without an overflow."""
    scales = []
    for _ in range(steps):
        if isinstance(scaler, amp.scaler.LossScaler):
            scaler.update_scale()
            scales.append(scaler.loss_scale())
        else:
            scaler.update_scale(False)
            scales.append(scaler.loss_scale)
    return scales
