"""apex-kernels: fused optimizers, norms and transformer kernels under NVIDIA Apex's names.

Importing this package loads neither PyTorch nor CUDA. Families load on first use.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Sequence

from apex._core import imports as _imports

if TYPE_CHECKING:
    from apex._fuse.report import FuseReport

__version__ = "0.2.0"
__path__ = _imports.extended_path(__path__, __name__)
__getattr__ = _imports.lazy_submodules(__name__)
_imports.explain_absent_families()


class DeprecatedFeatureWarning(FutureWarning):
    """A feature that a later release may drop."""


class FallbackWarning(RuntimeWarning):
    """An operation on an NVIDIA GPU ran plain PyTorch where a kernel was due."""


def fuse(
    model: Any,
    *,
    loss: bool | None = None,
    graphs: bool | None = None,
    unpad: bool | None = None,
    memory: float | str | bool | None = None,
    optimizer: bool | None = None,
    fp8: bool | str | None = None,
    exclude: Sequence[str] | None = None,
) -> FuseReport:
    """Move onto our kernels, in place, the modules of `model` that provably compute the same.

    `model` may also be a transformers `Trainer`, which gets `FusedAdam` too. That and the first
    six options need the family `apex-models`. An option that is None keeps the choice of an
    earlier call for the same model.

    Args:
        loss: A training call with labels computes its loss without building the logits. On by
            default for a trainer.
        graphs: The layers' forward and backward are replayed as CUDA graphs. On by default for a
            trainer, for layers whose code all belongs to libraries that we know.
        unpad: Batches run without their padding. On by default with `loss` or `graphs`, where
            nothing reads a padded position. True also promises that nothing uses one.
        memory: By default, checkpointed layers keep what fits and recompute the rest. A number caps
            the reserved memory, in GiB. "least" also offloads. False leaves checkpointing alone.
        optimizer: By default, a trainer's `torch.optim.AdamW` becomes `FusedAdam`. True also
            replaces bitsandbytes' 8-bit AdamW, whose checkpoints differ. False replaces none.
        fp8: The layers' large products run in FP8, which rounds more coarsely. Off by default.
            "always" also takes the products that gain nothing, and emulates FP8 on an older GPU.
        exclude: Names of modules, with their children, or of rules, which are to be left out.
    """
    from apex._fuse import fuse, options

    return fuse.fuse(model, options.checked(loss, graphs, unpad, memory, exclude, optimizer, fp8))


def unfuse(model: Any) -> None:
    """Undo `fuse`, in place, for a model or a trainer."""
    from apex._fuse.fuse import unfuse

    unfuse(model)


def compare(
    model: Any, batch: Any = None, *, steps: int = 5, quiet: bool = False, **options: Any
) -> Any:
    """Run forward and backward fused and plain, without dropout, and print how they compare.

    `model` must return its loss for `batch`: a dict of keywords, a tuple or one argument. It may
    also be a transformers `Trainer`, whose own first batch is the default. `options` are those of
    `fuse`. Weights, gradients, optimizer, random state and what is fused stay as they were. The
    result has the figures: `plain`, `fused`, `gradient_difference` and `report`.
    """
    from apex._fuse import fuse

    found = fuse.compare(model, batch, steps, options)
    if not quiet:
        print(found)
    return found


def paths() -> dict[str, dict[str, int]]:
    """Count the eager calls of each operation so far, by path: `"kernel"` or `"pytorch"`."""
    from apex._core.dispatch import call_counts

    return call_counts()


def deprecated_warning(msg: str) -> None:
    """Warn with `DeprecatedFeatureWarning`, on rank 0 only if the job is distributed."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Tell whether PyTorch's cuDNN is new enough for `global_option`, and warn if it is not."""
    from torch.backends import cudnn

    found = cudnn.version() if cudnn.is_available() else None
    if found is not None and found >= required_cudnn_version:
        return True
    warnings.warn(
        f"{global_option} needs cuDNN {required_cudnn_version} or newer; "
        f"PyTorch has {found or 'none'}",
        stacklevel=2,
    )
    return False
