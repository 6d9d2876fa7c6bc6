"""A pytest plugin that writes down the variants which the emulated tests loaded."""

import os
import pickle
from pathlib import Path


def pytest_sessionfinish():
    from tests.support import emulator

    path = Path(os.environ["VARIANTS_FOLDER"], f"{os.getpid()}.pickle")
    path.write_bytes(pickle.dumps(list(emulator.GPU.kernels)))
