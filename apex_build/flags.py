"""NVIDIA Apex's build flags. One for a part that we lack gets a notice."""

from __future__ import annotations

import os
from typing import Any, Iterable, Mapping

from apex._core.lacking import advice

# The module through which programs use what each flag builds in Apex. `APEX_XENTROPY=1` and the
# like mean the same. `apex/_core/lacking.py` says which of these we lack.
_MODULES = {
    "bnp": "apex.contrib.groupbn",
    "cudnn_gbn": "apex.contrib.cudnn_gbn",
    "deprecated_fused_adam": "fused_adam_cuda",
    "deprecated_fused_lamb": "apex.contrib.optimizers.fused_lamb",
    "distributed_adam": "apex.contrib.optimizers.distributed_fused_adam",
    "distributed_lamb": "apex.contrib.optimizers.distributed_fused_lamb",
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
    "nccl_p2p": "apex.contrib.bottleneck",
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


def asked(words: Iterable[str]) -> dict[str, str]:
    """Each flag in `words` or the environment, and how it was spelt."""
    found = {word.lstrip("-").partition("=")[0]: word for word in words if word.startswith("--")}
    for name in _MODULES:
        own = f"APEX_{name.upper()}"
        for variable in (own,) if name == "pyprof" else (own, "APEX_ALL_CONTRIB_EXT"):
            if os.environ.get(variable) == "1":
                found.setdefault(name, f"{variable}=1")
    return found


def modules(flags: Iterable[str]) -> list[str]:
    return [_MODULES[name] for name in flags if name in _MODULES]


def notices(flags: Mapping[str, str]) -> list[str]:
    """One for each flag that this install will not meet."""
    found = []
    for name, spelling in flags.items():
        module = _MODULES.get(name)
        if module is None and name not in _ALWAYS_MET:
            found.append(f"{spelling} is not a build flag, and was ignored.")
        elif module is not None and advice(module) is not None:
            lacks = f"{spelling} asks for {module}, which apex-kernels does not have."
            found.append(f"{lacks} {advice(module)}")
    return found
