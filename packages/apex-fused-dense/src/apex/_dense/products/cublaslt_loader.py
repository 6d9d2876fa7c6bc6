"""Finds the cuBLASLt that PyTorch loaded, and judges it by the family's guards."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from ctypes import c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

from apex._core.errors import KernelUnavailable
from apex._core.facts import Facts, with_cublaslt
from apex._core.guards import first_unmet
from apex._dense.family import FAMILY

# cublasLtMatmul is left out: its arguments are made once as ctypes objects, which pass faster.
_SIGNATURES = {
    "Create": (c_void_p,),
    "MatmulDescCreate": (c_void_p, c_int, c_int),
    "MatmulDescSetAttribute": (c_void_p, c_int, c_void_p, c_size_t),
    "MatmulDescDestroy": (c_void_p,),
    "MatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
    "MatrixLayoutDestroy": (c_void_p,),
    "MatmulPreferenceCreate": (c_void_p,),
    "MatmulPreferenceSetAttribute": (c_void_p, c_int, c_void_p, c_size_t),
    "MatmulPreferenceDestroy": (c_void_p,),
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
}


class Library(NamedTuple):
    functions: ctypes.CDLL | None  # None if it cannot even multiply.
    fault: KernelUnavailable | None  # Why it has no epilogues.


def candidates() -> list[str]:
    """Names under which the library may be loaded already. No other copy is ever opened."""
    major = str(torch.version.cuda).split(".")[0]
    if sys.platform == "win32":  # PyTorch loads all its DLLs at import.
        return [f"cublasLt64_{major}.dll"]
    # A look-up in PyTorch's own library covers what it links, whatever that file is called.
    own = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
    return [str(own), f"libcublasLt.so.{major}"]


@functools.lru_cache(maxsize=None)
def find() -> Library:
    mode = getattr(os, "RTLD_NOLOAD", ctypes.DEFAULT_MODE)
    for name in candidates():
        facts = with_cublaslt(Facts(), name, mode)
        if facts.cublaslt_toolkit is None:
            continue
        unmet = first_unmet(FAMILY.guards, facts)
        fault = None if unmet is None else KernelUnavailable(unmet.reason, unmet.remedy)
        if int(facts.cublaslt_toolkit.split(".")[0]) < 11:  # Its functions took other arguments.
            return Library(None, fault)
        with contextlib.suppress(AttributeError):
            functions = ctypes.CDLL(name, mode)
            for function, arguments in _SIGNATURES.items():
                getattr(functions, f"cublasLt{function}").argtypes = arguments
            return Library(functions, fault)
    cause = "this PyTorch does not expose its cuBLASLt"
    return Library(None, KernelUnavailable(cause, "Install a newer PyTorch."))
