"""NVIDIA Apex's build flags. None is needed here; one for a part that we lack gets a notice."""

from __future__ import annotations

import os
from typing import Any, Iterable, Mapping

from apex._core.family import module_table

# The module that each flag builds in Apex. `APEX_XENTROPY=1` and the like mean the same.
_MODULES = {
    "bnp": "apex.contrib.groupbn",
    "cudnn_gbn": "apex.contrib.cudnn_gbn",
    "deprecated_fused_adam": "fused_adam_cuda",
    "deprecated_fused_lamb": "fused_lamb_cuda",
    "distributed_adam": "distributed_adam_cuda",
    "distributed_lamb": "distributed_lamb_cuda",
    "fast_bottleneck": "apex.contrib.bottleneck",
    "fast_layer_norm": "apex.contrib.layer_norm",
    "fast_multihead_attn": "apex.contrib.multihead_attn",
    "fmha": "apex.contrib.fmha",
    "focal_loss": "apex.contrib.focal_loss",
    "fused_conv_bias_relu": "apex.contrib.conv_bias_relu",
    "gpu_direct_storage": "apex.contrib.gpu_direct_storage",
    "group_norm": "apex.contrib.group_norm",
    "index_mul_2d": "apex.contrib.index_mul_2d",
    "nccl_allocator": "apex.contrib.nccl_allocator",
    "nccl_p2p": "nccl_p2p_cuda",
    "peer_memory": "apex.contrib.peer_memory",
    "permutation_search": "apex.contrib.sparsity",
    "pyprof": "apex.pyprof",
    "transducer": "apex.contrib.transducer",
    "xentropy": "apex.contrib.xentropy",
}
_ALWAYS_MET = ("cpp_ext", "cuda_ext", "parallel")
FLAGS = frozenset(f"--{name}" for name in (*_MODULES, *_ALWAYS_MET))


def in_config_settings(settings: Mapping[str, Any]) -> list[str]:
    """pip hands over one string, or a list of them if the option was repeated."""
    words = []
    for key, value in settings.items():
        values = [value] if isinstance(value, str) else list(value)
        words += " ".join(values).split() if key.endswith("-option") else [key]
    return words


def review(words: Iterable[str]) -> list[str]:
    """One notice for each flag, in `words` or the environment, that this install will not meet."""
    asked = {word.lstrip("-").partition("=")[0]: word for word in words if word.startswith("--")}
    for name in _MODULES:
        for variable in (f"APEX_{name.upper()}", "APEX_ALL_CONTRIB_EXT"):
            if os.environ.get(variable) == "1":
                asked.setdefault(name, f"{variable}=1")
    notices = []
    for name, spelling in asked.items():
        module = _MODULES.get(name)
        if module is None and name not in _ALWAYS_MET:
            notices.append(f"{spelling} is not a build flag, and was ignored.")
        elif module is not None and module not in module_table():
            notices.append(f"{spelling} asks for {module}, which apex-kernels does not have.")
    return notices
