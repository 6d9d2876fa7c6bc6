"""The choice of path, and what happens when cuBLASLt is old, absent, unwilling or broken."""

import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from apex import FallbackWarning
from apex._core import dispatch
from apex._core.errors import KernelUnavailable
from apex._dense.activations import GELU_TANH, RELU
from apex._dense.family import FAMILY
from apex._dense.products import choose, cublaslt, cublaslt_loader
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32
from tests.dense.oracle import build, check, draw, main_blocks, results

pytestmark = pytest.mark.no_launch


@pytest.fixture
def fresh(monkeypatch):
    """Forgets the library, its plans, and what has been reported."""
    caches = (cublaslt_loader.find, cublaslt.plan)
    monkeypatch.setattr(dispatch, "_reported", set())
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_each_direction_can_be_forced(cuda, force, epilogues):
    module = build("gelu", cuda, torch.float16)
    for paths, expected in [
        (("plain", "plain"), []),
        (("epilogue", "plain"), ["activation"]),
        (("plain", "epilogue"), ["gradient"]),
        (("epilogue", "epilogue"), ["activation", "gradient"]),
    ]:
        force(*paths)
        epilogues.clear()
        check(module, draw(module, 64))
        assert epilogues == expected


def test_the_librarys_epilogues_serve_any_number_of_rows(cuda, epilogues, monkeypatch):
    monkeypatch.setattr(choose, "_as_measured", lambda device: True)
    module = build("gelu", cuda, torch.bfloat16, (768, 3072, 768))
    for rows in (1024, 1, 77):
        check(module, draw(module, rows))
    assert epilogues == ["activation", "gradient"] * 3


@pytest.mark.parametrize(
    "toolkit, card, measured",
    [("13.0", (9, 0), True), ("13.0", (8, 9), False), ("12.8", (9, 0), False)],
)
def test_only_a_card_that_was_measured_gets_epilogues(monkeypatch, toolkit, card, measured):
    monkeypatch.setattr(torch.version, "cuda", toolkit)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    for activation in (RELU, GELU_TANH):
        assert choose.activation_epilogue(0, torch.bfloat16, activation) == measured
    assert choose.gelu_gradient_epilogue(0, torch.bfloat16, 768) == measured


def test_a_setting_may_change_between_the_passes(device, force):
    module = build("gelu", device)

    def call(x):
        force("plain")
        y = module(x)
        force("epilogue")
        return y

    check(module, draw(module, 8), call)


@pytest.mark.parametrize("paths", [("fast", "auto"), ("auto", "1")])
def test_a_bad_setting_is_an_error(kernel_device, force, paths):
    force(*paths)
    module = build("gelu", kernel_device)
    with pytest.raises(ValueError, match=r"APEX_DENSE_\w+ must be auto, epilogue, hopper or plain"):
        check(module, draw(module, 2))
    with pytest.raises(ValueError, match="APEX_DENSE_"):
        [read() for read in FAMILY.settings]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    "toolkit, own, fault",
    [
        (10020, 10202, "CUDA 11.4 or newer, and found 10.2"),
        (11030, 11501, "CUDA 11.4 or newer, and found 11.3"),  # Its own number looks new enough.
        (11040, 11502, "library 11.6 or newer, and found 11.5.2"),
        (11040, 11601, None),
        (11070, 111003, None),
        (13000, 130100, None),
    ],
)
def test_the_guard_reads_both_versions(fresh, monkeypatch, tmp_path, toolkit, own, fault):
    names = {
        "GetCudartVersion": toolkit,
        "GetVersion": own,
        **dict.fromkeys(cublaslt_loader._SIGNATURES, 0),
    }
    source = "".join(
        f"long cublasLt{name}() {{ return {value}; }}" for name, value in names.items()
    )
    path = str(tmp_path / "libcublasLt.so")
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", path], input=source.encode(), check=True)
    monkeypatch.setattr(cublaslt_loader, "candidates", lambda: [path])
    assert cublaslt_loader.find().functions is None, (
        "a library that PyTorch has not loaded was opened"
    )
    torch.ops.load_library(path)
    cublaslt_loader.find.cache_clear()
    found = cublaslt_loader.find()
    assert (found.functions is None) == (toolkit < 11000)
    assert found.fault is None if fault is None else fault in str(found.fault)


def exercise(device):
    for kind in ("dense", "gelu", "relu"):
        module = build(kind, device)
        under_autocast = torch.autocast("cuda", torch.bfloat16)(module)
        check(module, draw(module, 8))
        check(module, draw(module, 16), under_autocast, dtype=torch.bfloat16)
    x, dweight = torch.ones(257, 8, device=device).bfloat16(), torch.ones(8, 8, device=device)
    wgrad_gemm_accum_fp32(x, x, dweight)
    assert dweight.eq(258).all()


@pytest.mark.parametrize("multiplies", [True, False])
def test_an_old_library_is_reported_once(cuda, fresh, force, epilogues, monkeypatch, multiplies):
    old = cublaslt_loader.Library(
        cublaslt_loader.find().functions if multiplies else None, KernelUnavailable("old")
    )
    monkeypatch.setattr(cublaslt_loader, "find", lambda: old)
    force("epilogue")
    with pytest.raises(RuntimeError, match="APEX_STRICT is set: old"):
        exercise(cuda)
    monkeypatch.delenv("APEX_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for path in ("auto", "epilogue"):
            force(path)
            exercise(cuda)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert not epilogues


@pytest.mark.parametrize(
    "function, status",
    [("MatmulAlgoGetHeuristic", 0), ("MatmulAlgoGetHeuristic", 15), ("Matmul", 15)],
)
def test_a_declined_problem_gives_the_same_result(
    cuda, fresh, force, epilogues, monkeypatch, function, status
):
    monkeypatch.setattr(
        cublaslt_loader.find().functions, f"cublasLt{function}", lambda *args: status
    )
    force("epilogue")
    exercise(cuda)
    assert not epilogues


def test_a_failure_of_the_library_is_raised(cuda, fresh, force, monkeypatch):
    monkeypatch.setattr(cublaslt_loader.find().functions, "cublasLtMatmul", lambda *args: 13)
    force("epilogue")
    with pytest.raises(RuntimeError, match="cublasLtMatmul failed with status 13"):
        exercise(cuda)


@pytest.mark.parametrize("path", ["plain", "epilogue"])
def test_tf32_follows_pytorch(cuda, force, monkeypatch, path):
    if torch.cuda.get_device_capability(cuda) < (8, 0):
        pytest.skip("this GPU has no TF32")
    force(path)
    module = build("relu", cuda, sizes=(256, 256, 256))
    x = torch.randn(256, 256, device=cuda)
    exact = module.double()(x.double())
    module.float()
    for allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        dweight = torch.zeros_like(x)
        wgrad_gemm_accum_fp32(x, x, dweight)
        for found, wanted in ((module(x), exact), (dweight, x.double().t() @ x.double())):
            assert ((found - wanted).norm() / wanted.norm() > 1e-5) == allowed


def test_threads_share_a_plan_on_their_own_streams(cuda):
    modules = [build("gelu", cuda, torch.bfloat16) for _ in range(4)]
    x = draw(modules[0], 64)
    expected = [module(x) for module in modules]
    torch.cuda.synchronize()

    def agrees(module, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(y, wanted) for y in [module(x) for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, modules, expected))


@main_blocks
@pytest.mark.parametrize("path", ["auto", "epilogue", "hopper"])
def test_cuda_graph(cuda, force, kind, path):
    force(path)
    module = build(kind, cuda, sizes=(64, 256, 64))
    x, dy = draw(module, 4096), torch.randn(4096, 64, device=cuda).bfloat16()

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            y = module(x)
        return [tensor.detach() for tensor in results(y, dy, [x, *module.parameters()])]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for tensor in (x, dy, *module.parameters()):
        tensor.data.normal_(std=0.1)
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@main_blocks
def test_work_goes_to_the_device_of_the_tensors(cuda, force, kind):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    force("epilogue")
    module = build(kind, "cuda:1", torch.float16)
    check(module, draw(module, 8))
    assert torch.cuda.current_device() == 0
