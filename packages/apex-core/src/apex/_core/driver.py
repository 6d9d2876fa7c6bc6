"""The CUDA driver API through ctypes. Every status is checked."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, Sequence

from apex._core.errors import DriverError, KernelUnavailable

# CUdevice_attribute
MULTIPROCESSOR_COUNT = 16
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
# CUfunction_attribute
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
# CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion
_UINT16, _SWIZZLE_128B, _L2_PROMOTION_256B = 1, 3, 3
_UNIT_STEPS = struct.pack("5I", 1, 1, 1, 1, 1)
# Statuses by which the driver refuses an image, where another image may do: invalid image, no
# binary for this GPU, invalid PTX, no PTX compiler, PTX too new, PTX compiler off, invalid source.
IMAGE_REFUSED = frozenset({200, 209, 218, 221, 222, 223, 300})


@functools.lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise KernelUnavailable(
            f"the CUDA driver did not load ({error})", "Install NVIDIA's driver."
        ) from None


def call(name: str, *args: Any) -> None:
    """Call a driver function. Handles must be `c_void_p`: ctypes cuts a bare int to 32 bits."""
    status = getattr(library(), name)(*args)
    if status:
        raise failure(name, status)


def query(name: str, *args: Any) -> int:
    """Call a driver function whose first parameter receives an int."""
    result = c_int()
    call(name, byref(result), *args)
    return result.value


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, lines: int, length: int, stride: int, box_lines: int) -> bytes:
    """Describes `lines` of `length` 16-bit values, `stride` apart, to Hopper's copy engine.

    It copies boxes of 64 values by `box_lines`, swizzled, with zeros for what lies outside.
    """
    return _encode(address, (length, lines), (2 * stride,), (64, box_lines))


@functools.lru_cache(maxsize=4096)
def heads_map(address: int, form: tuple[int, int], strides: tuple[int, ...]) -> bytes:
    """The same for [rows, heads, width], in boxes of 64 rows. Each copy says where the rows end.

    The axes are the channel, `2**30 + row - end`, the head, `end`, and one that is always at 2**30.
    So a row from `end` on lies outside the second. The last takes that axis's 2**30 rows off the
    address again, which wraps around at 2**64.
    """
    (heads, width), row, head = form, 2 * strides[0], 2 * strides[1]
    sizes = (width, 2**30, heads, 2**30, 2**30 + 1)
    return _encode(address, sizes, (row, head, row, 2**35 - row), (64, 64, 1, 1, 1))


def _encode(
    address: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    room, axes = ctypes.create_string_buffer(128 + 64), len(sizes)
    result = ctypes.addressof(room) + 63 & ~63
    call(
        "cuTensorMapEncodeTiled", c_void_p(result), _UINT16, axes, c_void_p(address),
        struct.pack(f"{axes}Q", *sizes), struct.pack(f"{axes - 1}Q", *strides),
        struct.pack(f"{axes}I", *box), _UNIT_STEPS, 0, _SWIZZLE_128B, _L2_PROMOTION_256B, 0,
    )  # fmt: skip
    return ctypes.string_at(result, 128)


def devices() -> list[tuple[str, int]]:
    """The name and architecture of each GPU. Creates no context."""
    call("cuInit", 0)
    found = []
    for index in range(query("cuDeviceGetCount")):
        device, name = query("cuDeviceGet", index), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major = query("cuDeviceGetAttribute", COMPUTE_CAPABILITY_MAJOR, device)
        minor = query("cuDeviceGetAttribute", COMPUTE_CAPABILITY_MINOR, device)
        found.append((name.value.decode(), 10 * major + minor))
    return found


def failure(what: str, status: int) -> DriverError:
    text = c_char_p()
    known = library().cuGetErrorString(status, byref(text)) == 0 and text.value
    reason = text.value.decode() if known and text.value else "unknown error"
    return DriverError(f"{what} failed with CUDA error {status}: {reason}", status)
