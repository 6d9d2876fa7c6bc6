"""A GPU and the kernels loaded on it. Launches go to PyTorch's current stream on that GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from typing import ContextManager, Iterator, Sequence

import torch

from apex._core import compat, driver
from apex._core.errors import DriverError, KernelUnavailable
from apex._core.images import Image, images
from apex._core.nvrtc import OLDEST_ARCH, find_nvrtc
from apex._core.variant import Variant

MAX_BLOCKS = 2**31 - 1
MAX_PARAMETER_BYTES = 4096  # Older drivers and GPUs refuse more.
_SIZE_OFFSET = 40


class _Scratch(threading.local):
    """What a launch writes to. One for each thread, since ctypes drops the GIL during a call."""

    def __init__(self) -> None:
        # cuLaunchKernel's `extra` list (five words), the size of the parameters, the parameters.
        buffer = (ctypes.c_uint64 * (6 + MAX_PARAMETER_BYTES // 8))()
        size = ctypes.addressof(buffer) + _SIZE_OFFSET
        buffer[:5] = [1, size + 8, 2, size, 0]
        context, stream = c_void_p(), c_void_p()
        self.parts = (buffer, context, byref(context), stream)


_scratch = _Scratch()


class Kernel:
    """A variant, loaded on one GPU."""

    def __init__(self, gpu: Gpu, variant: Variant, image: Image) -> None:
        self.variant = variant
        self.origin = image.origin
        self.launches = 0
        self._gpu = gpu
        self._image = image.data
        with gpu.primary():
            self._function = self._load()
        self._in_other_contexts: dict[tuple[int | None, int], c_void_p] = {}
        self._size = struct.calcsize(variant.packing)
        assert self._size <= MAX_PARAMETER_BYTES, f"{variant} has {self._size} parameter bytes"
        self._pack = struct.Struct("Q" + variant.packing).pack_into
        self._get_context = driver.library().cuCtxGetCurrent
        self._launch = driver.library().cuLaunchKernel

    def launch(self, blocks: int, *args: float | bytes, blocks_y: int = 1) -> None:
        """Queue the kernel. Pointers are ints (`data_ptr()`, or 0); an `Array` is spread out."""
        if not 0 < blocks <= MAX_BLOCKS:
            assert blocks == 0, f"{self.variant} cannot run {blocks} blocks"
            return
        gpu, variant, function = self._gpu, self.variant, self._function
        buffer, context, context_out, stream = _scratch.parts
        status = self._get_context(context_out)
        if status:
            raise driver.failure("cuCtxGetCurrent", status)
        if context.value != gpu.context.value:
            if gpu.is_current():
                # PyTorch works in this context, such as a green one, and its streams are there.
                function = self._function_in(context)
            elif context.value is None and torch.cuda.current_device() == gpu.index:
                # An autograd thread starts without a context. Bind one for good, as the CUDA
                # runtime would. Else cuBLAS may come next, and warn.
                driver.call("cuCtxSetCurrent", gpu.context)
            else:
                with gpu.primary():
                    return self.launch(blocks, *args, blocks_y=blocks_y)
        self._pack(buffer, _SIZE_OFFSET, self._size, *args)
        stream.value = compat.current_stream(gpu.index)
        status = self._launch(
            function, blocks, blocks_y, 1, variant.threads, 1, 1,
            variant.shared_bytes, stream, None, buffer,
        )  # fmt: skip
        if status:
            raise driver.failure(f"the launch of {variant}", status)
        self.launches += 1

    def _load(self) -> c_void_p:
        """Load the kernel into the current context."""
        module, function, variant = c_void_p(), c_void_p(), self.variant
        driver.call("cuModuleLoadData", byref(module), self._image)
        driver.call("cuModuleGetFunction", byref(function), module, variant.name.encode())
        if variant.shared_bytes:
            limit = driver.MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", function, limit, variant.shared_bytes)
        return function

    def _function_in(self, context: c_void_p) -> c_void_p:
        """The kernel in the current context, which is on this GPU but not its primary one."""
        # A new context can get the address of a destroyed one. CUDA 12 has numbers that differ.
        number = ctypes.c_uint64()
        if hasattr(driver.library(), "cuCtxGetId"):
            driver.call("cuCtxGetId", context, byref(number))
        key = (context.value, number.value)
        if key not in self._in_other_contexts:
            self._in_other_contexts[key] = self._load()
        return self._in_other_contexts[key]

    @functools.cached_property
    def resident_blocks(self) -> int:
        """How many blocks the whole GPU runs at once: the grid of a persistent kernel."""
        with self._gpu.primary():
            per_sm = driver.query(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor",
                self._function,
                self.variant.threads,
                c_size_t(self.variant.shared_bytes),
            )
        return per_sm * self._gpu.sm_count

    def resident_clusters(self, size: int) -> int:
        """The same for a kernel with `__cluster_dims__(size)`. Ask once, and keep the answer."""
        shape = (size, 1, 1, self.variant.threads, 1, 1, self.variant.shared_bytes)
        config = struct.pack("7IPPI0P", *shape, 0, 0, 0)  # CUlaunchConfig
        with self._gpu.primary():
            return driver.query("cuOccupancyMaxActiveClusters", self._function, config)


class Gpu:
    """One device, with the primary context that PyTorch uses too."""

    def __init__(self, index: int) -> None:
        self.index = index
        driver.call("cuInit", 0)
        device = self._device = driver.query("cuDeviceGet", index)

        def attribute(which: int) -> int:
            return driver.query("cuDeviceGetAttribute", which, device)

        major = attribute(driver.COMPUTE_CAPABILITY_MAJOR)
        self.arch = 10 * major + attribute(driver.COMPUTE_CAPABILITY_MINOR)
        self.sm_count = attribute(driver.MULTIPROCESSOR_COUNT)
        self.max_shared_bytes = attribute(driver.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.context = c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", byref(self.context), device)
        self.kernels: dict[Variant, Kernel] = {}
        self._failures: dict[Variant, str] = {}

    @functools.cached_property
    def has_clusters(self) -> bool:
        """Whether both the GPU and the compiler know thread block clusters."""
        try:
            return self.arch >= 90 and find_nvrtc().target_for(self.arch).arch >= 90
        except KernelUnavailable:  # Only prebuilt kernels will run, and those fit the GPU.
            return True

    def tensor_map(self, address: int, *form: int) -> bytes:
        """A kernel's `TensorMap`. See `driver.tensor_map`."""
        try:
            return driver.tensor_map(address, *form)
        except DriverError:  # An autograd thread starts without a context.
            with self.current():
                return driver.tensor_map(address, *form)

    def heads_map(self, address: int, form: tuple[int, int], strides: tuple[int, ...]) -> bytes:
        """The same for `driver.heads_map`."""
        try:
            return driver.heads_map(address, form, strides)
        except DriverError:
            with self.current():
                return driver.heads_map(address, form, strides)

    def stream(self) -> int:
        """The handle of PyTorch's current stream on this GPU."""
        return compat.current_stream(self.index)

    def capturing(self) -> bool:
        """Whether that stream is recording a CUDA graph, which freezes every launch argument."""
        status = ctypes.c_int()
        with self.current():
            driver.call("cuStreamIsCapturing", c_void_p(self.stream()), byref(status))
        return status.value != 0

    def is_current(self) -> bool:
        """Whether this thread's context, primary or not, is on this GPU."""
        context = c_void_p()
        driver.call("cuCtxGetCurrent", byref(context))
        return context.value is not None and driver.query("cuCtxGetDevice") == self._device

    def current(self) -> ContextManager[None]:
        """Be in the context in which PyTorch would work on this GPU."""
        return contextlib.nullcontext() if self.is_current() else self.primary()

    @contextlib.contextmanager
    def primary(self) -> Iterator[None]:
        """Make this GPU's primary context current, and restore the caller's afterwards."""
        driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def load(self, variant: Variant) -> Kernel:
        """Return the kernel, or raise `KernelUnavailable`. Either outcome is remembered."""
        kernel = self.kernels.get(variant)
        if kernel is not None:
            return kernel
        if variant in self._failures:
            raise KernelUnavailable(self._failures[variant].rstrip("."))
        try:
            # No lock: threads that race here each load a copy, and all use the first.
            return self.kernels.setdefault(variant, self._load(variant))
        except KernelUnavailable as error:
            self._failures[variant] = str(error)
            raise

    def load_all(self, variants: Sequence[Variant]) -> list[Kernel]:
        """The same for several, which compile side by side."""
        due = [variant for variant in variants if variant not in self.kernels]
        if len(due) > 1:
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.load, due))
        return list(map(self.load, variants))

    def _load(self, variant: Variant) -> Kernel:
        if self.arch < OLDEST_ARCH:
            raise KernelUnavailable(
                f"GPU {self.index} has compute capability {self.arch / 10}",
                "Kernels need 7.0 or newer.",
            )
        refusal = None
        for image in images(variant, self.arch):
            try:
                return Kernel(self, variant, image)
            except DriverError as error:
                if error.status not in driver.IMAGE_REFUSED:
                    raise
                refusal = error
        raise KernelUnavailable(
            f"the driver refuses {variant} from {find_nvrtc()} ({refusal})",
            "Update the driver, or name an older NVRTC in APEX_NVRTC.",
        )


opened: dict[int, Gpu] = {}


def get_gpu(index: int) -> Gpu:
    """The GPU of a tensor, given its `get_device()`."""
    return opened.get(index) or opened.setdefault(index, Gpu(index))
