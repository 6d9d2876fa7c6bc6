"""What we know of transformers. Nothing here imports it: a program that uses it has."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections import UserDict
from types import SimpleNamespace
from typing import Any, Iterator, NamedTuple

from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from apex._fuse.proof import source

_MASKS, _EXPERTS = "transformers.masking_utils", "transformers.integrations.moe"
_SDPA, _RECORDS = "transformers.integrations.sdpa_attention", "transformers.utils.output_capturing"
_KERNELS = "transformers.integrations.hub_kernels"
# These rename an argument, and choose among the kernels of a hub.
_DECORATORS = ("transformers.utils.deprecation", "kernels._internals.layer.", "kernels.layer.")
# What we look up, as "module:name". A test checks that each resolves.
NAMES = {
    "attentions": "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS",
    "mask makers": f"{_MASKS}:ALL_MASK_ATTENTION_FUNCTIONS",
    "experts": f"{_EXPERTS}:ALL_EXPERTS_FUNCTIONS",
    "experts' decorator": f"{_EXPERTS}:use_experts_implementation",
    "collector": f"{_RECORDS}:_active_collector",
    "Trainer": "transformers.trainer:Trainer",
    "TrainerCallback": "transformers.trainer_callback:TrainerCallback",
    "LabelSmoother": "transformers.trainer_pt_utils:LabelSmoother",
}
MASK_ARGUMENT = "attention_mask"
ENCODED_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask")
GATE_METHOD = "_apply_gate"  # What experts do between their two layers.
TABLES = ("shared_kv_states", "return_shared_kv_states")  # These let a caller see such a table.
MASK_BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_CALLS = ("torch.nn.modules.module", "transformers.modeling_layers")
RECURRENT_MASK_BUILDER = "create_recurrent_attention_mask"
CHECKPOINTING = "_gradient_checkpointing_func"  # The attribute of a layer that checkpoints it.
CLIPPING_METHODS = ("_clip_grad_norm", "_get_grad_norm")  # Of `Trainer`.
LOOP_METHOD, INPUTS_METHOD = "_inner_training_loop", "_prepare_inputs"
TRAINING_LOOP = "transformers.trainer"


def find(key: str) -> Any:
    """One of `NAMES`, or None if its module has not been imported."""
    module, _, name = NAMES[key].partition(":")
    return getattr(sys.modules.get(module), name, None)


def is_trainer(target: Any) -> bool:
    return isinstance(target, find("Trainer") or ())


def has_whole_weights(trainer: Any) -> bool:
    """Else weights, gradients or the optimizer belong to a library that shards them."""
    return trainer.accelerator.distributed_type in ("NO", "MULTI_GPU", "MULTI_CPU")


def first_batch(trainer: Any) -> Any:
    """The accelerator keeps a list of its loaders, and saves and follows each."""
    loaders = trainer.accelerator._dataloaders
    known, loader = len(loaders), trainer.get_train_dataloader()
    del loaders[known:]
    return next(iter(getattr(loader, "base_dataloader", loader)))


@contextlib.contextmanager
def as_in_training(trainer: Any) -> Iterator[None]:
    """With the checkpointing that `train` would switch on."""
    model, args = trainer.model, trainer.args
    word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    wanted = args.gradient_checkpointing or getattr(args, "activation_checkpointing", False)
    with contextlib.ExitStack() as stack:
        if wanted and not getattr(model, f"is_{word}_checkpointing", True):
            options = getattr(args, f"{word}_checkpointing_kwargs", None)
            getattr(model, f"{word}_checkpointing_enable")(
                options or args.gradient_checkpointing_kwargs
            )
            stack.callback(getattr(model, f"{word}_checkpointing_disable"))
        yield


def has_head(module: Any) -> bool:
    try:
        return module.get_output_embeddings() is not None
    except (AttributeError, NotImplementedError):  # People also take a model's head off.
        return False


def is_mask_builder(function: Any) -> bool:
    return source.is_from(function, _MASKS)


def mask_maker(config: Any) -> Any:
    """What turns a builder's pattern into a mask, unless it is a user's own function."""
    maker = find("mask makers").get(config._attn_implementation)
    return maker if source.is_from(maker, _MASKS) else None


class Declared(NamedTuple):
    """A model's function that gives way to another package's kernel, where that is installed."""

    name: str  # The kernel's.
    plain: Any  # The model's own code.
    heeded: frozenset[str]  # The keywords that have an effect. All others are dropped.
    is_fla: bool  # Whether that package runs. It keeps the sequences of `cu_seqlens` apart.


def declaration_of(function: Any) -> Declared | None:
    if not inspect.isfunction(function) or source.home(function) != _KERNELS:
        return None
    held = inspect.getclosurevars(function).nonlocals
    if not held.keys() >= {"func_name", "torch_function", "implementation", "applicable_params"}:
        return None
    plain, chosen = held["torch_function"], held["implementation"]
    package = (getattr(chosen, "__module__", None) or "").partition(".")[0]
    if chosen is not plain and package not in ("fla", "causal_conv1d"):
        return None
    heeded = set(held["applicable_params"])
    if chosen is plain:  # Some releases refuse packed sequences that only a kernel could part.
        heeded.update({"cu_seqlens", "seq_idx"}.intersection(function.__code__.co_consts))
    return Declared(held["func_name"], plain, frozenset(heeded), package == "fla")


def is_sdpa(interface: Any) -> bool:
    """Anyone else's attention may use the mask in a way of its own."""
    is_pytorchs = inspect.isbuiltin(functional.scaled_dot_product_attention)
    return is_pytorchs and source.is_from(interface, _SDPA)


def calls_attention(call: ast.Call) -> bool:
    """By the name under which a module holds the function that its configuration chooses."""
    return source.match("attention_interface", call.func) is not None


def takes_sdpa(module: Any) -> bool:
    chosen = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return chosen == "sdpa" and sdpa_is_unpatched()


def sdpa_is_unpatched() -> bool:
    return find("attentions") is None or is_sdpa(find("attentions").get("sdpa"))


def has_window(module: Any) -> bool:
    """This decides only whether it is worth looking at the module's masks."""
    own, config = vars(module), vars(getattr(module, "config", module))
    width = own.get("sliding_window", config.get("sliding_window"))
    return type(width) is int and width > 0 and own.get("is_causal") is True


def has_sinks(module: Any) -> bool:
    """This too decides only where to look."""
    return isinstance(getattr(module, "sinks", None), nn.Parameter)


def can_checkpoint(layer: nn.Module) -> bool:
    """Whether the library vouches that the layer may run twice."""
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(layer).__mro__)


def checkpointing_of(layer: Any) -> Any:
    """The function with which the user has a layer checkpointed, or None."""
    return vars(layer).get(CHECKPOINTING) if layer.gradient_checkpointing else None


def is_plain_call(function: Any) -> bool:
    """Whether a layer's `__call__` does no more than run its hooks and its checkpointing."""
    return source.home(function) in _CALLS


def manner_of(layer: Any) -> tuple[Any, ...]:
    """All that such a call reads of the layer."""
    return layer.training, can_checkpoint(layer) and checkpointing_of(layer)


def is_plain_checkpointing(function: Any) -> bool:
    """Whether it only recomputes, so that keeping the results instead changes nothing."""
    if isinstance(function, functools.partial):
        usual = function.keywords.keys() <= {"use_reentrant", "determinism_check"}
        return usual and function.func is checkpoint
    return function is checkpoint


def passes_result_on(forward: Any) -> bool:
    """Whether its decorators, if it has any, leave its arguments and its result as they are."""
    inner = getattr(forward, "__wrapped__", None)
    if inner is None:
        return True
    return source.home(forward).startswith(_DECORATORS) and passes_result_on(inner)


def is_cache(value: Any) -> bool:
    return "Cache" in type(value).__name__


def is_table(value: Any) -> bool:
    """Whether it is of a kind in which layers share their keys and values."""
    is_own = isinstance(value, UserDict) and type(value).__module__.startswith("transformers.")
    return is_own or type(value) is UserDict


def is_recorder(hook: Any) -> bool:
    """Such a hook stays for ever, but is idle unless `records` has something."""
    return source.home(hook) == _RECORDS


def records() -> dict[str, Any]:
    """The lists into which hooks collect outputs during the present call, by their names."""
    collector = find("collector")
    return (collector and collector.get()) or {}


def records_weights(module: Any, options: dict[str, Any]) -> bool:
    """Of attention. A recomputed layer has no collector, and must answer alike."""
    default = getattr(getattr(module, "config", None), "output_attentions", False)
    recorded = records().keys() - {"router_logits", "hidden_states"}
    return bool(options.get("output_attentions") or default or recorded)


def is_experts(forward: Any) -> bool:
    """Whether this is the `forward` that the decorator for experts makes."""
    decorator = find("experts' decorator")
    if decorator is None:
        return False
    inner = [getattr(constant, "co_consts", ()) for constant in decorator.__code__.co_consts]
    return any(getattr(forward, "__code__", decorator) is code for codes in inner for code in codes)


def experts_implementation(module: Any) -> Any:
    return module.config._experts_implementation


def config_for_experts(implementation: str) -> Any:
    return SimpleNamespace(_experts_implementation=implementation)


def gate_method(kind: Any) -> Any:
    return getattr(kind, GATE_METHOD)


def functions_of_experts(kind: Any, implementation: Any) -> tuple[Any, ...]:
    """What such a module's `forward` hands its work to."""
    return gate_method(kind), find("experts").get(implementation)
