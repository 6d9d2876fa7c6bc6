"""Runs the real launchers and kernel sources on CPU tensors. `emulator.h` has the model."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from apex._core import gpu

HEADER = Path(__file__).with_name("emulator.h")
LIBRARIES = Path(__file__).parents[2] / "build" / "emulator"
CPU_INDEX = -1  # What `get_device()` returns for a CPU tensor.
FLAGS = (
    "-x c++ -std=c++17 -O1 -shared -fPIC -pthread -w -mf16c -fno-strict-aliasing "
    "-fvisibility=hidden -fsanitize=alignment -fcf-protection=none -Wl,--as-needed"
).split()
ENTRY = """
extern "C" __attribute__((visibility("default")))
const char* launch(const char* parameters, int blocks, int blocks_y, int shared, int cluster) {
  emulator::parameters = parameters;
  emulator::body = [] { emulator::call(%s); };
  return emulator::run_grid(blocks, blocks_y, THREADS, shared, cluster);
}
"""


def available():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        return False
    version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
    return int(version.split(".")[0]) >= 12  # For _Float16.


def build(variant):
    headers = [HEADER, HEADER.with_name("hopper.h")][: 1 + bool(variant.only_arch)]
    headers += [HEADER.with_name("hopper_attention.h")] * ("load_rows(u32" in variant.text())
    headers += [HEADER.with_name("ampere.h")] * ("mma.sync" in variant.text())
    headers += [HEADER.with_name("refusal.h")] * ("emulator::refuse" in variant.text())
    text = "".join(header.read_text() for header in headers) + variant.text() + ENTRY % variant.name
    library = LIBRARIES / f"{variant.name}-{hashlib.sha256(text.encode()).hexdigest()[:20]}.so"
    if not library.exists():
        LIBRARIES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=LIBRARIES) as folder:
            output = os.path.join(folder, "kernel.so")
            command = ["g++", *FLAGS, "-", "-o", output]
            result = subprocess.run(command, input=text, capture_output=True, text=True)
            assert result.returncode == 0, f"g++ rejects {variant}:\n{result.stderr}"
            os.replace(output, library)
    return ctypes.CDLL(str(library))


class EmulatedKernel:
    origin = "emulated"
    resident_blocks = 6  # Few, so that small inputs make persistent kernels loop.

    def __init__(self, variant):
        assert struct.calcsize(variant.packing) <= gpu.MAX_PARAMETER_BYTES
        assert variant.threads <= 1024 and variant.shared_bytes <= EmulatedGpu.max_shared_bytes
        self.variant = variant
        self.launches = 0
        self._cluster = dict(variant.constants).get("CLUSTER", 1)
        self._launch = build(variant).launch
        self._launch.restype = ctypes.c_char_p

    def resident_clusters(self, size):
        return 2

    def launch(self, blocks, *args, blocks_y=1):
        if blocks == 0:
            return
        assert blocks % self._cluster == 0 and 0 < blocks_y <= 65535
        packed = struct.pack(self.variant.packing, *args)
        fault = self._launch(packed, blocks, blocks_y, self.variant.shared_bytes, self._cluster)
        if fault is not None and fault.startswith(b"refused: "):
            raise RuntimeError(fault.decode().partition(" ")[2])
        assert fault is None, f"{self.variant}: {fault.decode()}"
        self.launches += 1


class EmulatedGpu:
    """An H100 with three SMs. A kernel's cluster size must be its constant `CLUSTER`."""

    index = CPU_INDEX
    arch = 90
    sm_count = 3
    max_shared_bytes = 227 * 1024
    has_clusters = True

    def __init__(self):
        self.kernels = {}

    def load(self, variant):
        if variant not in self.kernels:
            self.kernels[variant] = EmulatedKernel(variant)
        return self.kernels[variant]

    def load_all(self, variants):
        return list(map(self.load, variants))

    def tensor_map(self, address, lines, length, stride, box_lines):
        assert address % 16 == stride % 8 == 0 and lines > 0 and 0 < length <= stride
        return struct.pack("16q", address, lines, length, stride, box_lines, *[0] * 11)

    def heads_map(self, address, form, strides):
        assert address % 16 == strides[0] % 8 == strides[1] % 8 == 0 and strides[2] == 1
        return struct.pack("16q", address, *form, *strides[:2], *[0] * 11)

    def stream(self):
        return 0

    def capturing(self):
        return False

    def current(self):
        return contextlib.nullcontext()


GPU = EmulatedGpu()
