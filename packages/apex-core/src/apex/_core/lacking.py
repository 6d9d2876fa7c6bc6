"""The parts of NVIDIA Apex that we lack, and what to use instead.

Import errors, `python -m apex check` and the notices for build flags all read this table. A row
covers the names inside it too. A test fails if a name that we have is listed.
"""

from __future__ import annotations

from typing import Callable, NoReturn

_MEGATRON = "Use Megatron Core (megatron.core), which took over Apex's model parallelism."
_LAYERS = "ColumnParallelLinear RowParallelLinear VocabParallelEmbedding"
# By their module within `apex.transformer`.
_LEFT_TO_MEGATRON = {
    "": "testing",
    "parallel_state.": "get_embedding_group get_position_embedding_group",
    "pipeline_parallel.": "build_model get_forward_backward_func p2p_communication",
    "pipeline_parallel.schedules.": (
        "fwd_bwd_no_pipelining fwd_bwd_pipelining_with_interleaving "
        "fwd_bwd_pipelining_without_interleaving get_forward_backward_func"
    ),
    "pipeline_parallel.schedules.common.": "backward_step build_model forward_step",
    "pipeline_parallel.utils.": "average_losses_across_data_parallel_group get_kth_microbatch",
    "tensor_parallel.": (
        f"{_LAYERS} broadcast_data checkpoint cross_entropy data get_cuda_rng_tracker "
        "model_parallel_cuda_manual_seed random utils vocab_parallel_cross_entropy"
    ),
    "tensor_parallel.layers.": _LAYERS,
    "tensor_parallel.mappings.": (
        "gather_from_sequence_parallel_region reduce_scatter_to_sequence_parallel_region"
    ),
    "utils.": "gather_split_1d_tensor split_tensor_into_1d_equal_chunks",
}


def _behind(public: str) -> str:
    return f"Use {public}, which does not need it here."


LACKING = {
    "apex.RNN": "Use torch.nn.LSTM, GRU or RNN.",
    "apex.contrib.gpu_direct_storage": "Use torch.cuda.gds, or torch.save and torch.load.",
    "apex.contrib.torchsched": "Use torch.compile with its own backend.",
    "apex.pyprof": "Use torch.profiler, or torch.autograd.profiler.emit_nvtx.",
    "apex.reparameterization": "Use torch.nn.utils.parametrizations.weight_norm.",
    "apex.transformer.amp": "Use torch.amp.GradScaler.",
    **{
        f"apex.transformer.{module}{name}": _MEGATRON
        for module, names in _LEFT_TO_MEGATRON.items()
        for name in names.split()
    },
    "bnp": _behind("apex.contrib.groupbn"),
    "cudnn_gbn_lib": _behind("apex.contrib.cudnn_gbn"),
    "distributed_adam_cuda": _behind("apex.contrib.optimizers.distributed_fused_adam"),
    "distributed_lamb_cuda": _behind("apex.contrib.optimizers.distributed_fused_lamb"),
    "fast_bottleneck": _behind("apex.contrib.bottleneck"),
    "fast_multihead_attn": _behind("apex.contrib.multihead_attn"),
    "fused_index_mul_2d": _behind("apex.contrib.index_mul_2d"),
    "fused_lamb_cuda": _behind("apex.optimizers.FusedLAMB"),
    "group_norm_cuda": _behind("apex.contrib.group_norm"),
    "group_norm_v2_cuda": _behind("apex.contrib.group_norm"),
    "nccl_p2p_cuda": _behind("apex.contrib.bottleneck"),
    "peer_memory_cuda": _behind("apex.contrib.peer_memory"),
    "permutation_search_cuda": _behind("apex.contrib.sparsity"),
    "syncbn": _behind("apex.parallel.SyncBatchNorm"),
}


def advice(name: str) -> str | None:
    """What to use instead of `name`, if that or a module around it is listed."""
    while name and name not in LACKING:
        name = name.rpartition(".")[0]
    return LACKING.get(name)


def explained(module: str) -> Callable[[str], NoReturn]:
    """A module `__getattr__` with the advice, which an import would drop from an AttributeError."""

    def __getattr__(name: str) -> NoReturn:
        instead = LACKING.get(f"{module}.{name}")
        if instead is not None:
            raise ModuleNotFoundError(f"apex-kernels does not have {module}.{name}. {instead}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return __getattr__
