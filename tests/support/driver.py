"""A stand-in for the CUDA driver, on which the real `Gpu` and `Kernel` run without a GPU.

Every call crosses ctypes as it would into the real library, so a handle that is cut to 32 bits or
a parameter at a wrong offset shows. Kernels run on the emulator if `emulate` is set.
"""

import ctypes
import itertools
import struct
import threading
from collections import namedtuple
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass

import torch

from apex._core import compat, driver, gpu
from apex._core.images import Image
from tests.support import emulator

INVALID_VALUE, NOT_INITIALIZED, INVALID_DEVICE = 1, 3, 101
INVALID_IMAGE, INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND = 200, 201, 400, 500
DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel gets more only by asking.

Launch = namedtuple("Launch", "variant grid block shared_bytes stream context arguments")


@dataclass
class Card:
    name: bytes = b"Stand-in H100"
    arch: int = 90
    sm_count: int = 132
    shared_bytes: int = 227 * 1024
    clusters: int = 16  # How many run at once, whatever their size.


@dataclass
class Function:
    variant: object
    context: int
    shared_limit: int = DEFAULT_SHARED_BYTES


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []  # The driver's stack, with the current one last.
        self.device = 0  # What `torch.cuda.current_device()` says.
        self.streams = {}  # PyTorch's current stream, by device index.


def entry(*parameters):
    """Marks a method as a driver function with these C parameters. It returns a status or None."""

    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *parameters)
        return method

    return mark


def put(address, value, kind=c_int):
    kind.from_address(address).value = value


class Library:
    """What `ctypes.CDLL` would return: function pointers that know nothing of their arguments."""

    def __init__(self, stand_in):
        self._callbacks = []
        for name in dir(stand_in):
            prototype = getattr(getattr(stand_in, name), "prototype", None)
            if prototype is not None:
                self._callbacks.append(prototype(stand_in.guarded(name)))
                address = ctypes.cast(self._callbacks[-1], c_void_p).value
                setattr(self, name, ctypes.CFUNCTYPE(c_int)(address))


class StandIn:
    """Set `cards`, `thread` and `failures` to stage a case, then read `launches` and `calls`."""

    def __init__(self):
        self.cards = [Card(), Card()]
        self.thread = _Thread()
        self.failures = {}  # Statuses that the next calls of a function return, by its name.
        self.emulate = False
        self.capturing = set()
        self.context_ids = {}  # Change one to stage a new context at an old address.
        self.calls, self.launches, self.faults = [], [], []
        self._handles = itertools.count(0x7F00_0000_0000, 0x100)  # They need all 64 bits.
        self._contexts, self._primary, self._functions, self._images = {}, {}, {}, {}
        self._text = ctypes.create_string_buffer(b"staged failure")

    def install(self, monkeypatch):
        library = Library(self)
        monkeypatch.setattr(driver, "library", lambda: library)
        monkeypatch.setattr(gpu, "opened", {})
        monkeypatch.setattr(gpu, "images", self.images)
        monkeypatch.setattr(compat, "current_stream", lambda at: self.thread.streams.get(at, 0))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.thread.device)

    def images(self, variant, arch):
        """In place of machine code, a token that names the variant. It needs no compiler."""
        self._images[variant.key().encode()] = variant
        for origin in ("prebuilt", "compiled"):
            yield Image(variant.key().encode(), origin)

    def guarded(self, name):
        def call(*args):
            self.calls.append(name)
            if self.failures.get(name):
                return self.failures[name].pop(0)
            try:
                return getattr(self, name)(*args) or 0
            except Exception as error:  # ctypes would print it and go on.
                self.faults.append(error)
                return 999

        return call

    def new_handle(self):
        return next(self._handles)

    def new_context(self, device):
        """A context other than the primary one, such as a green context."""
        handle = self.new_handle()
        self._contexts[handle] = device
        return handle

    def primary(self, device):
        return self._primary.setdefault(device, self.new_context(device))

    @property
    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else None

    @property
    def _card(self):
        return self.cards[self._contexts.get(self.context, 0)]

    @entry(c_uint)
    def cuInit(self, flags):
        return INVALID_VALUE if flags else None

    @entry(c_int, c_void_p)
    def cuGetErrorString(self, status, out):
        put(out, ctypes.addressof(self._text), c_void_p)

    @entry(c_void_p)
    def cuDeviceGetCount(self, out):
        put(out, len(self.cards))

    @entry(c_void_p, c_int)
    def cuDeviceGet(self, out, index):
        if "cuInit" not in self.calls:
            return NOT_INITIALIZED
        return put(out, index) if 0 <= index < len(self.cards) else INVALID_DEVICE

    @entry(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, out, room, device):
        (ctypes.c_char * room).from_address(out).value = self.cards[device].name

    @entry(c_void_p, c_int, c_int)
    def cuDeviceGetAttribute(self, out, which, device):
        card = self.cards[device]  # The numbers are cuda.h's, not the ones under test.
        known = {16: card.sm_count, 75: card.arch // 10, 76: card.arch % 10, 97: card.shared_bytes}
        put(out, known[which])

    @entry(c_void_p, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, self.primary(device), c_void_p)

    @entry(c_void_p)
    def cuCtxGetCurrent(self, out):
        put(out, self.context, c_void_p)

    @entry(c_void_p)
    def cuCtxGetDevice(self, out):
        return put(out, self._contexts[self.context]) if self.context else INVALID_CONTEXT

    @entry(c_void_p, c_void_p)
    def cuCtxGetId(self, context, out):
        put(out, self.context_ids.get(context, context), c_void_p)

    @entry(c_void_p)
    def cuCtxSetCurrent(self, context):
        if context is not None and context not in self._contexts:
            return INVALID_CONTEXT
        self.thread.contexts[-1:] = [context] if context else []

    @entry(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        if context not in self._contexts:
            return INVALID_CONTEXT
        self.thread.contexts.append(context)

    @entry(c_void_p)
    def cuCtxPopCurrent_v2(self, out):
        return put(out, self.thread.contexts.pop(), c_void_p) if self.context else INVALID_CONTEXT

    @entry(c_void_p, c_void_p)
    def cuStreamIsCapturing(self, stream, out):
        return put(out, stream in self.capturing) if self.context else INVALID_CONTEXT

    @entry(c_void_p, c_char_p)
    def cuModuleLoadData(self, out, image):
        if self.context is None:
            return INVALID_CONTEXT
        if image not in self._images:
            return INVALID_IMAGE
        handle = self.new_handle()  # A module has one kernel, so they share a handle.
        self._functions[handle] = Function(self._images[image], self.context)
        put(out, handle, c_void_p)

    @entry(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        if name.decode() != self._functions[module].variant.name:
            return NOT_FOUND
        put(out, module, c_void_p)

    @entry(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, which, value):
        if which != 8 or value > self._card.shared_bytes:
            return INVALID_VALUE
        self._functions[function].shared_limit = value

    @entry(c_void_p, c_void_p, c_int, c_size_t)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared_bytes):
        if self._functions[function].context != self.context:
            return INVALID_HANDLE
        put(out, min(2048 // threads, self._card.shared_bytes // max(shared_bytes, 1)))

    @entry(c_void_p, c_void_p, c_void_p)
    def cuOccupancyMaxActiveClusters(self, out, function, config):
        variant = self._functions[function].variant
        *shape, shared_bytes = struct.unpack("7I", ctypes.string_at(config, 28))
        if shape[3:] != [variant.threads, 1, 1] or shared_bytes != variant.shared_bytes:
            return INVALID_VALUE
        put(out, self._card.clusters)

    @entry(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernel(self, handle, *args):
        grid, block, (shared_bytes, stream, by_pointer, extra) = args[:3], args[3:6], args[6:]
        function = self._functions.get(handle)
        if self.context is None:
            return INVALID_CONTEXT
        if function is None or function.context != self.context:
            return INVALID_HANDLE
        fits = 0 < grid[0] < 2**31 and 0 < grid[1] <= 65535 and 0 < block[0] <= 1024
        if not fits or shared_bytes > function.shared_limit or by_pointer is not None:
            return INVALID_VALUE
        # In this list 1 announces the parameters, 2 their size, and 0 the end.
        words = (ctypes.c_uint64 * 5).from_address(extra)
        assert words[4] == 0
        given, variant = dict(zip(words[0:4:2], words[1:4:2])), function.variant
        packed = ctypes.string_at(given[1], c_size_t.from_address(given[2]).value)
        arguments = struct.unpack(variant.parameters, packed)
        self.launches.append(
            Launch(variant, grid, block, shared_bytes, stream or 0, self.context, arguments)
        )
        if self.emulate:
            emulator.GPU.load(variant).launch(grid[0], *arguments, blocks_y=grid[1])
