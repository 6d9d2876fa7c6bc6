"""One test, three devices: PyTorch on the CPU, our kernels on the emulator, and on a GPU."""

import importlib.util
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from apex._core import gpu, modes
from apex._core import launches as launch_cache
from apex._core.compat import TORCH_VERSION
from apex._core.errors import KernelUnavailable
from apex._core.nvrtc import find_nvrtc
from tests.support import emulator
from tests.support.driver import StandIn

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if TORCH_VERSION < (2, 8) and importlib.util.find_spec("transformers"):
    import transformers

    if not transformers.is_torch_available():  # It refuses this PyTorch, so its tests skip.
        sys.modules.update(transformers=None, peft=None)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
EMULATED = pytest.param("emulated", marks=pytest.mark.emulated)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    has_gpu = torch.cuda.is_available()
    if config.getoption("--require-gpu") and not has_gpu:
        raise pytest.UsageError("--require-gpu: PyTorch sees no CUDA device")
    has_emulator = emulator.available()
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: run with --slow, or through nox"))
        if not has_gpu and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if not has_emulator and item.get_closest_marker("emulated"):
            item.add_marker(pytest.mark.skip(reason="needs g++ 12 on x86-64 Linux"))


def launches():
    return sum(k.launches for device in gpu.opened.values() for k in device.kernels.values())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test on a kernel device fails unless one of our kernels really launched."""
    before = launches()
    result = yield
    if getattr(item, "runs_kernels", False) and not item.get_closest_marker("no_launch"):
        assert launches() > before, "no kernel launched; mark the test no_launch if that is right"
    return result


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    launch_cache.forget()  # A launch of the emulator must not serve the next test's CPU tensors.


@pytest.fixture
def nvrtc():
    try:
        return find_nvrtc()
    except KernelUnavailable as error:
        pytest.skip(str(error))


def _enter(request, monkeypatch):
    if request.param == "cpu":
        return torch.device("cpu")
    request.node.runs_kernels = True
    monkeypatch.setenv("APEX_STRICT", "1")
    if request.param == "cuda":
        return torch.device("cuda", 0)
    monkeypatch.setitem(gpu.opened, emulator.CPU_INDEX, emulator.GPU)
    monkeypatch.setattr(modes, "on_nvidia_gpu", lambda tensor: True)
    return torch.device("cpu")


@pytest.fixture(params=["cpu", EMULATED, CUDA])
def device(request, monkeypatch):
    """Every path of an operation."""
    return _enter(request, monkeypatch)


@pytest.fixture(params=[EMULATED, CUDA])
def kernel_device(request, monkeypatch):
    """The paths that run our kernels."""
    return _enter(request, monkeypatch)


@pytest.fixture(params=["cpu", CUDA])
def real_device(request, monkeypatch):
    """For what the emulator is too slow for, or cannot do, such as torch.compile."""
    return _enter(request, monkeypatch)


@pytest.fixture(params=["cpu", EMULATED])
def host_device(request, monkeypatch):
    """For a refused index, after which a GPU serves its process no more. See `support.refusals`."""
    request.node.add_marker("no_launch")
    return _enter(request, monkeypatch)


@pytest.fixture(params=[CUDA])
def cuda(request, monkeypatch):
    return _enter(request, monkeypatch)


@pytest.fixture
def stand_in(monkeypatch):
    """A stand-in for the CUDA driver, with two GPUs: `get_gpu(0)` opens the first."""
    stand_in = StandIn()
    stand_in.install(monkeypatch)
    yield stand_in
    assert not stand_in.faults
