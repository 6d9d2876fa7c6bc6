"""Automatic sparsity: prunes a model, and keeps it pruned while it trains."""

from __future__ import annotations

import functools
import os
import types
import warnings
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from apex._sparsity import sharing
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.sparse_masklib import create_mask, pattern_named

_WEIGHTS: dict[type, Sequence[str]] = {
    nn.Linear: ["weight"],
    nn.Conv1d: ["weight"],
    nn.Conv2d: ["weight"],
    nn.Conv3d: ["weight"],
    nn.MultiheadAttention: ["q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_weight"],
}


class _Target(NamedTuple):
    """A parameter to prune. Its tensors are looked up each time, since `to` replaces buffers."""

    path: str
    module: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return self.module.get_parameter(self.name)

    @property
    def mask(self) -> Tensor:
        return self.module.get_buffer(f"__{self.name}_mma_mask")

    @property
    def store(self) -> Tensor | None:
        return getattr(self.module, f"__{self.name}_mma_pruned_p", None)


def _can_be_pruned(target: _Target) -> bool:
    weight = dict(target.module.named_parameters(recurse=False)).get(target.name)
    if weight is None or not weight.requires_grad or len(weight.shape) < 2:
        return False
    return weight.shape[0] % 8 == 0 and weight.shape[1] % 16 == 0


def _masters(optimizer: Any) -> dict[Tensor, Tensor]:
    """For each 16-bit weight, the copy that amp or `FP16_Optimizer` trains in its place."""
    holder = getattr(optimizer, "_amp_stash", optimizer)
    groups = [getattr(holder, name, ()) for name in ("fp16_groups", "fp32_from_fp16_groups")]
    return {half: master for pair in zip(*groups) for half, master in zip(*pair)}


def _require(condition: object, message: str) -> None:
    """Apex asserts these conditions, and programs may catch that."""
    if not condition:
        raise AssertionError(message)


class ASP:
    """Has only class methods, and serves one model and one optimizer until `reset`."""

    _model: Any = None
    _optimizer: Any = None
    _targets: Sequence[_Target] = ()
    # The targets and the tied weights, whose masks stay full unless a checkpoint brings others.
    _masked: Sequence[_Target] = ()
    _calculator: Any = None
    _verbosity = 0
    _permute = False
    _graph_folder: str | None = None

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Sequence[type] = tuple(_WEIGHTS),
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Sequence[str]] = types.MappingProxyType({}),
        allow_permutation: bool | None = None,
    ) -> None:
        """Give each weight to prune a full mask, as the buffer `__<name>_mma_mask` of its module.

        A weight is skipped if it is frozen or computed from other parameters, or unless 8 divides
        its outputs and 16 its inputs. One that is tied to a layer that is not chosen, as a head is
        to an embedding, stays dense unless `allowed_layer_names` has its layer.

        Args:
            mask_calculator: A pattern of `create_mask`, or a function from a weight to its mask.
            allow_recompute_mask: Store the pruned values, in `__<name>_mma_pruned_p`.
            custom_layer_dict: More types of module, with the names of their parameters to prune.
            allow_permutation: Reorder channels before masking. It is off, unless this or
                `set_permutation_saving_params` turns it on.
        """
        _require(cls._model is None, "ASP already has a model; call ASP.reset() before another")
        if isinstance(mask_calculator, str):
            pattern_named(mask_calculator)
            mask_calculator = functools.partial(create_mask, pattern=mask_calculator)
        if not callable(mask_calculator):
            raise ValueError(f"mask_calculator must be a name or a function, got {mask_calculator}")
        table, kinds = {**_WEIGHTS, **custom_layer_dict}, (*whitelist, *custom_layer_dict)
        for kind in kinds:
            if not (isinstance(kind, type) and issubclass(kind, tuple(table))):
                raise ValueError(f"whitelist has {kind!r}; name its weights in custom_layer_dict")
        candidates = [
            _Target(path, module, name)
            for path, module in model.named_modules()
            if issubclass(type(module), kinds) and path not in disallowed_layer_names
            if allowed_layer_names is None or path in allowed_layer_names
            for name in next(table[base] for base in type(module).__mro__ if base in table)
            if is_parametrized(module, name) or getattr(module, name, None) is not None
        ]
        masked = list(filter(_can_be_pruned, candidates))
        tied = sharing.tied(model, {(target.module, target.name) for target in masked})
        targets = [t for t in masked if allowed_layer_names is not None or t.weight not in tied]
        if not targets:
            warnings.warn("ASP found no weight to prune among the chosen layers", stacklevel=2)
        for target in candidates:
            path, module, name = target
            chosen = target in targets
            if target in masked:
                weight = target.weight
                mask = torch.ones_like(weight, dtype=torch.bool)
                module.register_buffer(f"__{name}_mma_mask", mask)
                if allow_recompute_mask:
                    store = torch.zeros_like(weight, device="cpu")
                    module.register_buffer(f"__{name}_mma_pruned_p", store)
            if verbosity >= (3 if chosen else 1):
                print(f"[ASP] {'Will prune' if chosen else 'Skipping'} {path}.{name}.")
        cls._model, cls._targets, cls._calculator = model, targets, mask_calculator
        cls._masked, cls._verbosity = masked, verbosity
        if allow_permutation is not None:
            cls._permute = allow_permutation

    @classmethod
    def already_init_asp_model(cls) -> bool:
        return cls._model is not None

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """Make `optimizer.step` mask the gradients before it runs, and the weights after."""
        _require(cls._optimizer is None, "ASP already has an optimizer")
        _require(cls._model is not None, "call ASP.init_model_for_pruning first")
        original, targets = optimizer.step, cls._masked
        sharded = getattr(optimizer, "_reduces_gradients", False)

        # Schedulers and GradScaler look at the attributes and the signature of `step`.
        @functools.wraps(getattr(original, "__func__", original))
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = [(target.weight, target.mask) for target in targets]
            masters = _masters(self)
            with torch.no_grad():
                for weight, mask in pairs:
                    grad = masters.get(weight, weight).grad
                    # A sharded optimizer may have taken the gradient, and left a stand-in.
                    if grad is not None and (type(grad) is Tensor or not sharded):
                        grad.mul_(mask)
            result = original(*args, **kwargs)
            with torch.no_grad():
                for weight, mask in pairs:
                    weight.mul_(mask)
            return result

        optimizer.step = types.MethodType(step, optimizer)
        cls._optimizer = optimizer

    @classmethod
    def compute_sparse_masks(cls) -> None:
        """Permute channels if that is allowed, compute the masks, and zero the pruned weights.

        With permutation, all ranks of a distributed run must call it.
        """
        _require(cls._model is not None, "call ASP.init_model_for_pruning first")
        cls.restore_pruned_weights()
        if cls._permute:
            cls._permute_channels()
        with torch.no_grad():
            masks = [cls._calculator(target.weight) for target in cls._targets]
            for target, mask in zip(cls._targets, masks):
                if not isinstance(mask, Tensor) or mask.shape != target.mask.shape:
                    raise ValueError(
                        f"mask_calculator must return a tensor of {target.mask.shape} for "
                        f"{target.path}.{target.name}, got {getattr(mask, 'shape', mask)}"
                    )
            for target, mask in zip(cls._targets, masks):
                target.mask.copy_(mask)
                if target.store is not None:
                    target.store.copy_(target.weight * ~target.mask)
                target.weight.mul_(target.mask)
                if cls._verbosity >= 2:
                    share = 1 - target.mask.float().mean().item()
                    print(f"[ASP] Pruned {share:.0%} of {target.path}.{target.name}.")

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Add the stored values back, and make the masks full."""
        pruned = [target for target in cls._masked if not target.mask.all()]
        _require(
            all(target.store is not None for target in pruned),
            "the pruned values were not stored; initialise with allow_recompute_mask=True",
        )
        with torch.no_grad():
            for target in pruned:
                assert target.store is not None
                target.weight.add_(target.store.to(target.weight))
                target.mask.fill_(True)
                target.store.zero_()

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        pruned = {not target.mask.all() for target in cls._targets}
        _require(len(pruned) < 2, "some masks are full, and others are not")
        return any(pruned)

    @classmethod
    def prune_trained_model(
        cls, model: nn.Module, optimizer: Any, allow_permutation: bool | None = None
    ) -> None:
        """Initialise the model and the optimizer, and compute the masks."""
        whitelist = [nn.Linear, nn.Conv2d, nn.MultiheadAttention]
        cls.init_model_for_pruning(
            model, verbosity=2, whitelist=whitelist, allow_permutation=allow_permutation
        )
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()

    @classmethod
    def set_permutation_saving_params(
        cls,
        allow_permutation: bool = True,
        save_permutation_graph: bool = False,
        permutation_output_dir: str = ".",
    ) -> None:
        """Turn permutation on or off, before `init_model_for_pruning` or after it."""
        cls._permute = allow_permutation
        cls._graph_folder = permutation_output_dir if save_permutation_graph else None

    @classmethod
    def reset(cls) -> None:
        """Make way for another model. The last keeps its masks, and its optimizer applies them."""
        cls._model = cls._optimizer = cls._graph_folder = None
        cls._targets = cls._masked = ()
        cls._permute = False
        Permutation.set_permutation_params_from_asp(None, (), (), 0)

    @classmethod
    def _permute_channels(cls) -> None:
        sparse = [(*target, target.weight, target.mask, target.store) for target in cls._targets]
        named = [
            (path, module, *item)
            for path, module in cls._model.named_modules()
            for item in (*module.named_parameters(recurse=False), *module.named_buffers("", False))
        ]
        Permutation.set_permutation_params_from_asp(cls._model, sparse, named, cls._verbosity)
        file = os.path.join(cls._graph_folder or ".", "model_offline_permutation_graph.json")
        Permutation.permute_model(cls._model, cls._graph_folder is not None, file, cls._optimizer)
