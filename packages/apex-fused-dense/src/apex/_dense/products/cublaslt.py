"""Matrix products through cuBLASLt, which offers epilogues and fp32 results, and little host time.

Each problem runs the first algorithm of the library's heuristic. Nothing is timed, so the same
problem gets the same algorithm in every process.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from apex._core import compat, driver
from apex._core.dispatch import report_fallback
from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._dense.products import cublaslt_loader

# cublasLtEpilogue_t. BIAS and AUX combine with the activations.
PLAIN, RELU, BIAS, GELU, AUX, DGELU = 1, 2, 4, 32, 128, 192
WORKSPACE_BYTES = 32 * 2**20  # What NVIDIA advises for Hopper.

_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_E4M3, _E5M2 = 28, 29
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77
# cublasLtMatmulDescAttributes_t
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _AUX_POINTER, _AUX_STRIDE = 3, 4, 7, 8, 11, 12
_A_SCALES, _B_SCALES, _FAST_SUMS, _A_SCALE_MODE, _B_SCALE_MODE = 17, 18, 25, 31, 32
_SCALE_FOR_EACH_LINE = 3  # cublasLtMatmulMatrixScale_t
# cublasLtMatmulPreferenceAttributes_t
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENT_A = 1, 3, 5
_REDUCE_IN_FP32, _REDUCE_ANYHOW = 2, 7
# cublasStatus_t: invalid value, architecture mismatch, not supported. Nothing was launched.
_REFUSALS = (7, 8, 15)
_ZERO, _ONE = byref(c_float(0.0)), byref(c_float(1.0))


class NoAlgorithm(KernelUnavailable):
    """The library will not run this problem, and has written nothing."""

    def __init__(self) -> None:
        super().__init__("cuBLASLt has no algorithm for this problem", expected=True)


class _Choice(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = [
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    ]


class Fp8(NamedTuple):
    """How a problem's factors of bytes are read. They are e4m3, but for one that is `coarse`."""

    coarse: tuple[bool, bool]  # Whether `left` is e5m2, and whether `right` is.
    by_line: bool  # Each row of `left` and each column of `right` has a scale, and not each factor.
    fast: bool  # The sums stay in the tensor cores, which keep fewer bits than fp32 has.


class Problem(NamedTuple):
    """out [m, n] = left [m, k] @ right [k, n]. All that decides the algorithm."""

    device: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    tf32: bool
    epilogue: int
    m: int
    n: int
    k: int
    left_strides: tuple[int, ...]
    right_strides: tuple[int, ...]
    out_strides: tuple[int, ...]
    alignment: int  # Of every pointer, in bytes, up to 16.
    fp8: Fp8 | None = None


def storage_order(rows: int, cols: int, strides: tuple[int, ...]) -> tuple[bool, int] | None:
    """Whether a matrix lies transposed, and its leading dimension. None for other layouts."""
    down, across = strides
    if (across == 1 or cols == 1) and (down >= cols or rows == 1):
        return False, cols if rows == 1 else down
    if (down == 1 or rows == 1) and (across >= rows or cols == 1):
        return True, rows if cols == 1 else across
    return None


def _check(name: str, status: int) -> None:
    if status in _REFUSALS:
        raise NoAlgorithm
    if status:
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


def _call(functions: Any, name: str, *args: Any) -> None:
    _check(name, getattr(functions, f"cublasLt{name}")(*args))


@functools.lru_cache(maxsize=None)
def _handle(functions: Any, device: int) -> c_void_p:
    handle = c_void_p()
    _call(functions, "Create", byref(handle))
    return handle


class Plan:
    """A problem's descriptors and algorithm.

    cuBLAS is column-major, so it computes the transpose: its A is `right`, and its B is `left`.
    """

    def __init__(self, functions: Any, problem: Problem) -> None:
        m, n, k = problem.m, problem.n, problem.k
        a = storage_order(k, n, problem.right_strides)
        b = storage_order(m, k, problem.left_strides)
        d = storage_order(m, n, problem.out_strides)
        if a is None or b is None or d is None or d[0]:
            raise NoAlgorithm
        self._functions = functions
        self._gpu = get_gpu(problem.device)
        self._handle = _handle(functions, problem.device)
        # The descriptor holds a call's pointers, and ctypes drops the GIL.
        self._lock = threading.RLock()
        self._pointer = c_void_p(256)
        self._pointer_at = ctypes.addressof(self._pointer)
        self._set_attribute = functions.cublasLtMatmulDescSetAttribute

        compute = _COMPUTE_TF32 if problem.tf32 else _COMPUTE_FP32
        self._descriptor = self._create("MatmulDesc", compute, _DATA_TYPES[torch.float32])
        attributes: dict[int, Any] = {
            _TRANSPOSE_A: c_int(a[0]),
            _TRANSPOSE_B: c_int(b[0]),
            _EPILOGUE: c_uint32(problem.epilogue),
        }
        # The heuristic reads the alignment of these two pointers, and nothing behind them.
        if problem.epilogue & BIAS:
            attributes[_BIAS_POINTER] = self._pointer
        if problem.epilogue & AUX:
            attributes.update({_AUX_POINTER: self._pointer, _AUX_STRIDE: c_int64(n)})
        if problem.fp8 is None:
            type_a = type_b = _DATA_TYPES[problem.dtype]
        else:
            type_b, type_a = (_E5M2 if coarse else _E4M3 for coarse in problem.fp8.coarse)
            attributes[_FAST_SUMS] = c_int8(problem.fp8.fast)
            if problem.fp8.by_line:
                mode = c_int(_SCALE_FOR_EACH_LINE)
                attributes.update({_A_SCALE_MODE: mode, _A_SCALES: self._pointer})
                attributes.update({_B_SCALE_MODE: mode, _B_SCALES: self._pointer})
        self._set("MatmulDesc", self._descriptor, attributes)

        layout_a = self._create("MatrixLayout", type_a, *((k, n) if a[0] else (n, k)), a[1])
        layout_b = self._create("MatrixLayout", type_b, *((m, k) if b[0] else (k, m)), b[1])
        layout_d = self._create("MatrixLayout", _DATA_TYPES[problem.out_dtype], n, m, d[1])
        self._layouts = (layout_a, layout_b, layout_d, layout_d)
        self.choice = self._choose(problem)

        # What changes from call to call: A, B, D, the workspace and the stream.
        self._slots = at_a, at_b, at_d, workspace, stream = [c_void_p() for _ in range(5)]
        self._scale = c_float()
        self.workspace_bytes: int = self.choice.workspace_bytes
        self._arguments = [
            (
                self._handle, self._descriptor, byref(self._scale), at_a, layout_a, at_b, layout_b,
                beta, at_d, layout_d, at_d, layout_d, byref(self.choice), workspace,
                c_size_t(self.workspace_bytes), stream,
            )
            for beta in (_ZERO, _ONE)
        ]  # fmt: skip
        self._context = c_void_p()
        self._get_context = functools.partial(
            driver.library().cuCtxGetCurrent, byref(self._context)
        )

    def _create(self, kind: str, *args: int) -> c_void_p:
        made = c_void_p()
        _call(self._functions, f"{kind}Create", byref(made), *args)
        destroy = getattr(self._functions, f"cublasLt{kind}Destroy")
        weakref.finalize(self, destroy, made).atexit = False
        return made

    def _set(self, kind: str, target: c_void_p, attributes: dict[int, Any]) -> None:
        for attribute, value in attributes.items():
            size = ctypes.sizeof(value)
            _call(self._functions, f"{kind}SetAttribute", target, attribute, byref(value), size)

    def _choose(self, problem: Problem) -> _Choice:
        """The heuristic's best algorithm among those that keep no partial sum in 16 bits."""
        preference = self._create("MatmulPreference")
        in_fp32 = problem.out_dtype is torch.float32
        attributes: dict[int, Any] = {
            _MOST_WORKSPACE: c_uint64(WORKSPACE_BYTES),
            _REDUCTIONS: c_uint32(_REDUCE_ANYHOW if in_fp32 else _REDUCE_IN_FP32),
            **{_ALIGNMENT_A + matrix: c_uint32(problem.alignment) for matrix in range(4)},
        }
        self._set("MatmulPreference", preference, attributes)
        choice, found = _Choice(), c_int()
        _call(
            self._functions, "MatmulAlgoGetHeuristic", self._handle, self._descriptor,
            *self._layouts, preference, 1, byref(choice), byref(found),
        )  # fmt: skip
        if not found.value:
            raise NoAlgorithm
        return choice

    def run(
        self,
        left: int,
        right: int,
        out: int,
        scratch: int,
        bias: int,
        aux: int,
        scale: float,
        add: bool,
    ) -> None:
        """Queue out = epilogue(scale * left @ right), or add that to `out`.

        The first six are addresses, and `scratch` has `workspace_bytes`.
        """
        gpu = self._gpu
        a, b, d, workspace, stream = self._slots
        with self._lock:
            a.value, b.value, d.value = right, left, out
            workspace.value, self._scale.value = scratch, scale
            stream.value = compat.current_stream(gpu.index)
            if bias:
                self._point(_BIAS_POINTER, bias)
            if aux:
                self._point(_AUX_POINTER, aux)
            if not self._get_context() and self._context.value == gpu.context.value:
                status = self._functions.cublasLtMatmul(*self._arguments[add])
            else:  # Another GPU is current, or none: an autograd thread starts without a context.
                with gpu.current():
                    status = self._functions.cublasLtMatmul(*self._arguments[add])
        if status:
            _check("Matmul", status)

    def run_scaled(self, left_scales: int, right_scales: int, *others: Any) -> None:
        """`run`, for FP8 factors whose scales lie at these addresses. Without any they are 1."""
        with self._lock:
            self._point(_A_SCALES, right_scales)
            self._point(_B_SCALES, left_scales)
            self.run(*others)

    def _point(self, attribute: int, address: int) -> None:
        self._pointer.value = address
        status = self._set_attribute(self._descriptor, attribute, self._pointer_at, 8)
        if status:
            _check("MatmulDescSetAttribute", status)


@functools.lru_cache(maxsize=4096)
def plan(*fields: Any) -> Plan | None:
    """The plan of a `Problem`, or None if the library declines it."""
    problem = Problem(*fields)
    # Sizes are 32-bit in parts of the library.
    if problem.device < 0 or not all(
        0 < size < 2**31 for size in (problem.m, problem.n, problem.k)
    ):
        return None
    functions, fault = cublaslt_loader.find()
    if fault is not None and (functions is None or problem.epilogue != PLAIN):
        report_fallback("A dense layer's matrix product", fault)
        return None
    try:
        with get_gpu(problem.device).current():
            return Plan(functions, problem)
    except NoAlgorithm:
        return None
