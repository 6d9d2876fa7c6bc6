"""Batch norm whose statistics cover the batches of all ranks."""

from __future__ import annotations

from typing import Any, Iterable

import torch.distributed as dist
from torch import Tensor, nn

from apex._core.batch_norm import batch_norm, consecutive_ranks
from apex._core.compat.training import BatchNorm
from apex._parallel.collectives import require_process_group

_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class SyncBatchNorm(BatchNorm):
    """`y = weight * (x - mean) / sqrt(var + eps) + bias`, then `+ z`, then ReLU if `fuse_relu`.

    In training, mean and variance cover every rank of `process_group`, whose batches may differ in
    size. The gradients of weight and bias are this rank's, for a data-parallel wrapper to average.
    Channels are dimension 1, or with `channel_last` the last dimension. Without
    `torch.distributed`, and in evaluation, it is plain batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        if z is not None and z.shape != input.shape:
            raise ValueError(f"z must have shape {tuple(input.shape)}, got {tuple(z.shape)}")
        if self.channel_last:
            y = self._normalize(input.flatten(0, -2)).reshape(input.shape)
        else:
            y = self._normalize(input)
        if z is not None:
            y = (y + z).to(y.dtype)
        return y.relu() if self.fuse_relu else y

    def _check_input_dim(self, input: Tensor) -> None:
        dim = -1 if self.channel_last else 1
        if input.dim() < 2 or input.shape[dim] != self.num_features:
            raise ValueError(
                f"input must have at least 2 dimensions, and {self.num_features} channels in "
                f"dimension {dim}, got shape {tuple(input.shape)}"
            )

    def _normalize(self, x: Tensor) -> Tensor:
        group = None
        distributed = self.training and dist.is_available() and dist.is_initialized()
        if distributed and dist.get_world_size(self.process_group) > 1:
            group = dist.group.WORLD if self.process_group is None else self.process_group
        return batch_norm(self, x, self.weight, self.bias, group, counts=True)


def convert_syncbn_model(
    module: nn.Module,
    process_group: Any = None,
    channel_last: bool = False,
    *,
    keep_local: Iterable[type] = (),
) -> nn.Module:
    """Replace every batch norm in `module` by a `SyncBatchNorm`, in place. Returns the root.

    The new layers take over the old ones' parameters and statistics, so optimizers stay valid.
    A subclass with behaviour or state of its own cannot be replaced, and raises `ValueError`.
    Layers of the classes in `keep_local` stay as they are, with the statistics of their own rank.
    """
    spared = tuple(keep_local)
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, BatchNorm) and not isinstance(layer, spared)
    }
    for name, layer in layers.items():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(f"{name or 'module'} is still lazy: run a batch through it first")
    special = {name: type(m).__name__ for name, m in layers.items() if not _is_plain(m)}
    local = [
        name for name in special if not isinstance(layers[name], (SyncBatchNorm, nn.SyncBatchNorm))
    ]
    if local:
        raise ValueError(
            f"layers of the classes {sorted({special[name] for name in local})}, such as "
            f"{local[0] or 'module'}, do more than a batch norm, and cannot be replaced: derive "
            "them from SyncBatchNorm, or list their classes in keep_local to leave them "
            "unsynchronized"
        )
    plain = [layer for name, layer in layers.items() if name not in special]
    converted = {old: _converted(old, process_group, channel_last) for old in plain}
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if child in converted:
                parent._modules[name] = converted[child]
    return converted.get(module, module)  # type: ignore[call-overload]


def _is_plain(layer: nn.Module) -> bool:
    forwards = (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    state = [name for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    overrides = type(layer).forward not in forwards or type(layer).train is not nn.Module.train
    return not overrides and set(state) <= set(_STATE)


def _converted(old: BatchNorm, process_group: Any, channel_last: bool) -> SyncBatchNorm:
    options = (old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats)
    fuse_relu = isinstance(old, SyncBatchNorm) and old.fuse_relu
    new = SyncBatchNorm(*options, process_group, channel_last, fuse_relu)
    for name in _STATE:
        setattr(new, name, getattr(old, name))
    return new.train(old.training)


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group of `group_size` consecutive ranks, or None for 0. All ranks must call."""
    if group_size == 0:
        return None
    require_process_group("create_syncbn_process_group")
    return consecutive_ranks(group_size)
