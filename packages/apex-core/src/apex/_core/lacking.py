"""The parts of NVIDIA Apex that we lack, and what to use instead.

Import errors, `python -m apex check` and the notices for build flags all read this table. A row
covers the names inside it too. A test fails if a name that we have is listed.
"""

from __future__ import annotations

_MEGATRON = "Use Megatron Core (megatron.core), which took over Apex's model parallelism."


def _behind(public: str) -> str:
    return f"Use {public}, which does not need it here."


LACKING = {
    "apex.RNN": "Use torch.nn.LSTM, GRU or RNN.",
    "apex.contrib.gpu_direct_storage": "Use torch.cuda.gds, or torch.save and torch.load.",
    "apex.contrib.torchsched": "Use torch.compile with its own backend.",
    "apex.pyprof": "Use torch.profiler, or torch.autograd.profiler.emit_nvtx.",
    "apex.reparameterization": "Use torch.nn.utils.parametrizations.weight_norm.",
    "apex.transformer.amp": "Use torch.amp.GradScaler.",
    "apex.transformer.pipeline_parallel.build_model": _MEGATRON,
    "apex.transformer.pipeline_parallel.get_forward_backward_func": _MEGATRON,
    "apex.transformer.pipeline_parallel.p2p_communication": _MEGATRON,
    "apex.transformer.pipeline_parallel.schedules": _MEGATRON,
    "apex.transformer.tensor_parallel.ColumnParallelLinear": _MEGATRON,
    "apex.transformer.tensor_parallel.RowParallelLinear": _MEGATRON,
    "apex.transformer.tensor_parallel.VocabParallelEmbedding": _MEGATRON,
    "apex.transformer.tensor_parallel.checkpoint": _MEGATRON,
    "apex.transformer.tensor_parallel.cross_entropy": _MEGATRON,
    "apex.transformer.tensor_parallel.data": _MEGATRON,
    "apex.transformer.tensor_parallel.get_cuda_rng_tracker": _MEGATRON,
    "apex.transformer.tensor_parallel.layers.ColumnParallelLinear": _MEGATRON,
    "apex.transformer.tensor_parallel.layers.RowParallelLinear": _MEGATRON,
    "apex.transformer.tensor_parallel.layers.VocabParallelEmbedding": _MEGATRON,
    "apex.transformer.tensor_parallel.random": _MEGATRON,
    "apex.transformer.tensor_parallel.vocab_parallel_cross_entropy": _MEGATRON,
    "apex.transformer.testing": _MEGATRON,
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
