"""Adam with its state split over the ranks (ZeRO stage 2).

NeMo subclasses it, so the private names of this module and of the class are part of its interface.
"""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
import weakref
from typing import Any, Callable, ContextManager, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat import training
from apex._optimizers import rules
from apex._optimizers.controls import CLIP_EPS, Controls
from apex._optimizers.distributed import buckets, checkpoints, format1, options, weights
from apex._optimizers.distributed.base import ShardedOptimizer
from apex._optimizers.distributed.gradients import Gradients
from apex._optimizers.distributed.grid import Grid
from apex._optimizers.distributed.hooks import GradientHook
from apex._optimizers.distributed.overlap import Overlap
from apex._optimizers.distributed.stand_ins import StandIn, StandIns
from apex._optimizers.statements import Moments

__all__ = ["DistributedFusedAdam"]


class DistributedFusedAdam(ShardedOptimizer):
    """`FusedAdam` in place of a data-parallel wrapper: each rank holds and updates one shard.

    Backward moves each gradient into a bucket, and reduces the buckets. Until the step, `.grad`
    then holds a stand-in, which can be dropped or zeroed but raises if it is read, so clip with
    `clip_grad_norm`. `step` updates this rank's shard and gathers the new weights. A trainable
    parameter without a gradient counts as having zeros.

    State is split over `distributed_process_group` and repeated over `redundant_process_group`,
    which together make up `process_group`. `dtype` is that of masters and moments, gradients are
    summed in `grad_sync_dtype`, and new weights pass through `param_sync_dtype`.
    `store_param_remainders` holds a bf16 weight's master as 16 further bits, and
    `with_scaled_states` scales 16-bit state to its range. `overlap_param_sync` and `nccl_ub` have
    no effect. Every rank must make the same calls, and run as many backward passes.
    """

    ParameterFragment = buckets.ParameterFragment
    StateBucket = buckets.StateBucket

    class ParameterBucket:
        """NeMo names it in an annotation of the methods that it has for FP8 parameters."""

    _step_supports_amp_scaling = True
    # The scalers of NeMo and Apex then leave unscaling to `unscale_grads`.
    _custom_amp_unscale_grads = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | None = "cuda",
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        self.adam_w_mode, self.amsgrad, self.capturable = adam_w_mode, amsgrad, capturable
        self.dtype = dtype
        self.grad_sync_dtype = grad_sync_dtype or dtype
        self.param_sync_dtype = param_sync_dtype or dtype
        self.average_grad_sync, self.nccl_ub = average_grad_sync, nccl_ub
        self.overlap_grad_sync, self.overlap_param_sync = overlap_grad_sync, overlap_param_sync
        self.bucket_cap_mb, self.pipeline_size = bucket_cap_mb, pipeline_size
        self.contiguous_param_buffer = contiguous_param_buffer
        self.contiguous_grad_buffer = contiguous_grad_buffer
        self.store_params, self.store_param_remainders = store_params, store_param_remainders
        self.with_scaled_states, self.greedy_grad_copy = with_scaled_states, True
        options.check(self)
        grid = Grid(process_group, distributed_process_group, redundant_process_group)
        self.process_group, self.process_group_size = grid.whole, grid.size
        self.distributed_process_group, self.distributed_size = grid.split, grid.shards
        self.redundant_process_group, self.redundant_size = grid.repeated, grid.copies
        self.distributed_rank = grid.rank
        self._hooks: list[GradientHook] | None = None
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**defaults, "weight_decay": weight_decay}, grid)
        options.check_device(device, self.device)

        self._gradients = Gradients(
            grid, self.device, average_grad_sync, contiguous_grad_buffer, max(pipeline_size, 1)
        )
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=self.device)
        step = torch.zeros_like(self._dummy_overflow_buf) if capturable else 0
        self.state.update(step=step, buckets=self._buckets)  # type: ignore[call-overload]
        self._lock = threading.Lock()
        # Clipping and unscaling only multiply this factor, which the update then applies.
        self._factor = torch.ones((), dtype=torch.float32, device=self.device)
        self._grad_norm: Tensor | None = None
        self._stepped = self._in_backward = False
        # What has happened to the present gradients.
        self._moved = self._clipped = self._unscaled = self._norm_is_partial = False
        self._hidden = False
        # A subclass that takes gradients with a hook of its own, as NeMo's does, manages `.grad`
        # and the moment of each reduction itself.
        own = DistributedFusedAdam._make_post_backward_hook
        self._takes_gradients = type(self)._make_post_backward_hook is own
        self._stand_ins = StandIns(self._unscale_for_pytorch)
        self._overlap = Overlap(grid, self.device)
        self._broadcast_params()
        self._hooks = []
        for group in self.param_groups:
            self._adopt(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._hooks is not None:
            self._grid.broadcast(map(buckets.flat_view, self.param_groups[-1]["params"]))
            self._adopt(self.param_groups[-1])

    def parameter(self, *args: Any) -> Tensor:
        """The parameter of `(group_id, param_id)`, or of a fragment."""
        if len(args) == 1 and isinstance(args[0], buckets.ParameterFragment):
            args = (args[0].param_group_id, args[0].param_id)
        if len(args) != 2 or not all(isinstance(number, int) for number in args):
            raise TypeError(f"parameter takes a fragment, or a group and an index, got {args}")
        return self.param_groups[args[0]]["params"][args[1]]

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Make state for these parameters now, in new buckets that are reduced in this order."""
        listed = self._unplaced() if params is None else _listed(params)
        self._init(listed, self.bucket_cap_mb, dtype, grad_sync_dtype, param_sync_dtype)

    def init_params_bucket(
        self,
        params: Tensor | Iterable[Tensor],
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Like `init_params`, with one bucket for each dtype, however large."""
        self._init(_listed(params), math.inf, dtype, grad_sync_dtype, param_sync_dtype)

    def init_param_buffer(self) -> None:
        """Make the parameters views of flat buffers, into which new weights are gathered."""
        self._init_all()
        self._param_buffers.update(weights.move_into_buffers(self._buckets))
        self.contiguous_param_buffer = True

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """The place of `param` in the gradient buffer. What is added there is reduced."""
        if not self.contiguous_grad_buffer:
            raise AssertionError("grad_buffer_view needs contiguous_grad_buffer=True")
        self._init_all()
        return self._gradients.view(self._slots[self._own(param)])

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear the gradients, and any clipping or unscaling that is pending."""
        self._start_afresh()
        for param in self.parameters():
            view = self.grad_buffer_view(param) if self.contiguous_grad_buffer else None
            if set_to_none:
                param.grad = None
            elif view is not None and view.dtype is param.dtype and param.requires_grad:
                param.grad = view
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

    @contextlib.contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Within, backward sends nothing.

        It leaves gradients in `.grad`, unless asked, or earlier ones are in the buckets already.
        """
        before = self.greedy_grad_copy, self.overlap_grad_sync
        self.greedy_grad_copy, self.overlap_grad_sync = greedy_grad_copy, False
        try:
            yield
        finally:
            self.greedy_grad_copy, self.overlap_grad_sync = before

    def grad_sync(self) -> None:
        """Take in what is left in `.grad`, and finish all reductions."""
        self._sync()
        self._show_stand_ins()

    def param_sync(self) -> None:
        """Does nothing: weights are current when `step` returns."""

    def grad_norm(
        self,
        parameters: Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        force: bool = False,
    ) -> Tensor:
        """The L2 norm of the reduced gradients, as clipped and unscaled so far.

        It is kept until the gradients change or `force` is set. As in Apex, a call without
        `parameters` returns the one that is kept, even if that covered only some.
        """
        _require_l2(norm_type)
        self.grad_sync()
        if force or self._grad_norm is None or parameters is not None:
            squares = self._local_grad_norm(parameters=parameters, norm_type=norm_type)
            self._grad_norm = self._grid.sum_over_shards(squares).sqrt()
        return self._grad_norm * self._factor

    def clip_grad_norm(
        self, max_norm: float, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Scale all gradients down if `grad_norm(parameters)`, which is returned, is too large."""
        if not max_norm > 0:
            raise AssertionError(f"max_norm must be positive, got {max_norm}")
        norm = self.grad_norm(parameters=parameters, norm_type=norm_type)
        self._factor.mul_((max_norm / (norm + CLIP_EPS)).clamp(max=1.0).reshape(()))
        self._clipped = True
        return norm

    def unscale_grads(
        self, *args: Any, inv_scale: Tensor | None = None, grad_scaler: Any = None
    ) -> dict[torch.device, Tensor]:
        """Undo loss scaling, by a factor or a scaler's. The result is 1 after an overflow."""
        inv_scale = args[0] if args and inv_scale is None else inv_scale
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads takes one of inv_scale and grad_scaler")
        if inv_scale is None:
            if not grad_scaler.is_enabled():
                return self._overflow()
            if training.scaler_stage(grad_scaler, self) != "READY":
                raise RuntimeError("gradients can be unscaled once between a scaler's updates")
            inv_scale = training.loss_scale(grad_scaler).reciprocal()
        found = self._overflow()
        self._factor.mul_(inv_scale.to(self.device).reshape(()))
        self._unscaled = True
        if grad_scaler is not None:
            training.record_overflow(grad_scaler, self, found)
        return found

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scaler: Any = None) -> Any:
        """Update the weights on all ranks, unless a scaler is given and the gradients overflow."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        return loss if compat.outside_compiler(self._step)(grad_scaler) else None

    def state_dict(  # type: ignore[override]
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> dict[str, Any]:
        """Whole tensors on the CPU, which fit any number of ranks. All ranks call, and get it."""
        if _format(state_dict_format) == 1:
            warnings.warn("format 1 can only be loaded, so this is format 2", stacklevel=2)
        self._init_all()
        return checkpoints.save(self, self.state["step"])  # type: ignore[index]

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore state, options and the model's weights, on every rank, from either format."""
        _format(state_dict.get("format"))
        self._init_all()
        old = format1.is_format1(state_dict)
        step = checkpoints.load(self, format1.convert(self, state_dict) if old else state_dict)
        state: Any = self.state
        state["step"] = state["step"].fill_(step) if self.capturable else step

    def _steps_taken(self) -> Any:
        state: Any = getattr(self, "state", {})
        return state.get("step", 0)

    def _sync(self) -> None:
        self._take_leftovers()
        if self._stepped and self._gradients.written_directly():
            self._expect_gradient()
        if self._gradients.reduce():
            self._grad_norm = None

    @torch.no_grad()
    def _step(self, scaler: Any) -> bool:
        options.check_step(self, scaler)
        moments = [
            Moments.of(group, self.adam_w_mode)._replace(averaging=True)
            for group in self.param_groups
        ]
        skip = self._unscale(scaler) if scaler is not None and scaler.is_enabled() else None
        self._sync()
        if self._takes_gradients and self.overlap_grad_sync:
            self._overlap.agree()
        if self.contiguous_param_buffer and not self._param_buffers:
            self.init_param_buffer()
        self._pauses.follow(self._steps_taken())
        work = weights.work(self._buckets, self._gradients.piece, self._pauses.missed)
        self._stand_ins.withdraw_all()
        self._stepped = True
        if skip is not None and not self.capturable:
            if skip.item():
                return False
            skip = None
        state: Any = self.state
        state["step"] += 1 if skip is None else 1 - skip
        for part in work:
            lr = self.param_groups[part.group_id]["lr"]
            controls = Controls(lr, state["step"], self._factor, skip=skip)
            rules.ADAM(part.batch, part.counted(controls), *moments[part.group_id])
            part.finish(skip)
        self._share_weights()
        return True

    def _unscale(self, scaler: Any) -> Tensor:
        """Unscale unless that has been done, and tell the scaler and the caller of an overflow."""
        # Where no stand-in was shown, PyTorch's `unscale_` has seen only what was in `.grad`.
        checks = training.recorded_overflows(scaler, self)
        by_pytorch = not self._unscaled and training.scaler_stage(scaler, self) != "READY"
        if by_pytorch and (self._moved if checks else self._clipped):
            missed = (
                "only some gradients" if checks else "no gradients, so they were clipped scaled"
            )
            raise RuntimeError(
                f"the scaler's unscale_ has reached {missed}; "
                "call optimizer.unscale_grads(grad_scaler=scaler) in its place"
            )
        found = self._overflow()
        if not checks:
            self._factor.div_(training.loss_scale(scaler).to(self.device).reshape(()))
        training.record_overflow(scaler, self, found)
        return found[self.device].int()

    def _unscale_for_pytorch(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        """A scaler's `unscale_` has met stand-ins, as it does once for each dtype."""
        found = self._overflow() if self._unscaled else self.unscale_grads(inv_scale)
        found_inf.copy_(found[self.device])

    def _overflow(self) -> dict[torch.device, Tensor]:
        norm = self.grad_norm()
        if self._norm_is_partial:  # It stays for clipping, but would miss the other parameters.
            kept, norm = self._grad_norm, self.grad_norm(force=True)
            self._grad_norm, self._norm_is_partial = kept, True
        return {self.device: norm.isfinite().logical_not().float()}

    def _adopt(self, group: dict[str, Any]) -> None:
        if self.capturable:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=self.device)
        assert self._hooks is not None
        self._hooks += [GradientHook(self, *self._members[param]) for param in group["params"]]

    def _own(self, param: Tensor) -> Tensor:
        if param not in self._members:
            raise RuntimeError(
                f"this optimizer was not given the parameter of shape {tuple(param.shape)}"
            )
        return param

    def _init(self, params: Sequence[Tensor], cap_mb: float, *dtypes: torch.dtype | None) -> None:
        new = [p for p in dict.fromkeys(params) if p in self._members and p not in self._slots]
        if new:
            self._place(new, [options.kind(self, param, *dtypes) for param in new], cap_mb)
            state: Any = self.state
            state["buckets"] = self._buckets  # Lightning replaces the list with a copy.

    def _init_all(self) -> None:
        unplaced = self._unplaced()
        if unplaced:
            self.init_params(unplaced)

    def _init_param_state(
        self,
        param: Tensor,
        param_group_id: int,
        param_id: int,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        self._init([param], math.inf, dtype, grad_sync_dtype, param_sync_dtype)

    def _start_afresh(self, keep_buffers: bool = False) -> None:
        self._gradients.clear(keep_buffers)
        self._factor.fill_(1.0)
        self._grad_norm = None
        self._stand_ins.withdraw_all()
        self._overlap.forget_pass()
        self._stepped = self._moved = self._hidden = self._clipped = self._unscaled = False

    def _show_stand_ins(self) -> None:
        """For every parameter, reached or not, so that all ranks notice the same discards."""
        if self._hidden and not self._stepped and len(self._stand_ins.shown) < len(self._members):
            self._stand_ins.show(self._members)

    def _make_room(self, param: Tensor) -> None:
        """Backward is about to add to `param.grad`."""
        if self._stand_ins.is_discarded(param):
            self._follow_discards()
        self._stand_ins.withdraw(param)

    def _follow_discards(self) -> None:
        """Forget the gradients whose stand-ins were dropped, zeroed or replaced."""
        stand_ins = self._stand_ins
        discarded = list(filter(stand_ins.is_discarded, stand_ins.shown.values()))
        if discarded and len(discarded) == len(stand_ins.shown):
            self._start_afresh()
        elif discarded:
            self._gradients.discard([self._slots[param] for param in discarded])
            self._grad_norm = None
            for param in discarded:
                stand_ins.withdraw(param)

    def _expect_gradient(self) -> None:
        """Runs before any hook, NeMo's too. Layout thus never depends on the order of backward."""
        self._init_all()
        if self._stepped:  # No `zero_grad` came. What a client has written to a buffer must stay.
            self._start_afresh(keep_buffers=self._gradients.written_directly())
        self._grad_norm = None

    def _make_post_backward_hook(
        self, param: Tensor, param_group_id: int, param_id: int
    ) -> Callable[..., None]:
        optimizer = weakref.proxy(self)  # A discarded one must stop taking gradients at once.
        return lambda *_: optimizer._on_gradient(param)

    def _on_gradient(self, param: Tensor) -> None:
        self._takes_gradients = True  # A subclass's hook may call ours.
        if self.greedy_grad_copy or self._hidden:
            self._grad_copy(param)
            self._stand_ins.show([param])
            if self.overlap_grad_sync:
                self._overlap.look(param, self._gradients.has_started())
                if self._overlap.allowed:
                    self._try_start_bucket_grad_sync([param])
                self._overlap.note_own_collectives()
            self._in_backward = self._moved = True
            training.after_outermost_backward(self._end_backward)
        elif param.grad is not None and self._gradients.holds(self._slots[param], param.grad):
            self._stand_ins.watch(param)

    def _end_backward(self) -> None:
        if self._in_backward:
            self._in_backward = False
            self._take_leftovers()
            self._show_stand_ins()
            if self.overlap_grad_sync:
                self._overlap.look(None, self._gradients.has_started())
                self._overlap.forget_pass()
                self._gradients.end_pass()
                if not self._overlap.allowed:  # Finishing a reduction may be a collective too.
                    self._gradients.wait()

    def _take_leftovers(self) -> None:
        self._init_all()
        self._follow_discards()
        for param, slot in self._slots.items():
            grad = param.grad
            if grad is None or isinstance(grad, StandIn):
                continue
            if self._gradients.holds(slot, grad):
                # Only some ranks may have it, so it must not cause a round.
                self._stand_ins.withdraw(param)
                param.grad, self._hidden = None, self._takes_gradients
            else:
                self._grad_copy(param)

    def _grad_copy(self, param: Tensor) -> None:
        self._expect_gradient()
        self._gradients.add(self._slots[param], param.grad)
        param.grad, self._hidden = None, self._takes_gradients

    def _try_start_bucket_grad_sync(
        self, params: Iterable[Tensor] | None = None, ignore_last_bucket: bool = False
    ) -> None:
        self._init_all()
        self._gradients.advance(() if params is None else params)

    def _finish_bucket_grad_sync(self) -> None:
        self._gradients.wait()

    def _try_start_bucket_param_sync(self, params: Iterable[Tensor] | None = None) -> None:
        """Does nothing: weights are current when `step` returns."""

    def _local_grad_norm(
        self, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """This rank's sum of squares, before clipping and unscaling."""
        _require_l2(norm_type)
        params = self._members if parameters is None else map(self._own, _listed(parameters))
        chosen = dict.fromkeys(params)
        self._norm_is_partial = parameters is not None
        self.grad_sync()
        return self._sum_of_squares(self._own_gradients(chosen))


def _listed(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)


def _require_l2(norm_type: float) -> None:
    if norm_type != 2:
        raise AssertionError(f"norm_type must be 2, got {norm_type}")


def _format(number: int | None) -> int | None:
    if number not in (None, 1, 2):
        raise ValueError(f"a checkpoint's format must be 1 or 2, got {number!r}")
    return number


@torch.no_grad()
def _multi_tensor_copy(
    buffers_in: Sequence[Tensor], buffers_out: Sequence[Tensor], dummy_overflow_buf: Any = None
) -> None:
    """Copy pair by pair, casting as needed."""
    for source, target in zip(buffers_in, buffers_out):
        target.copy_(source)


def _disable_pre_forward_hook(param: Tensor) -> ContextManager[None]:
    """No hook runs before forward here, so there is none to suspend."""
    return contextlib.nullcontext()
