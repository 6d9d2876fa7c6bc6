from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest
import torch

from apex._core import cache, driver, images
from apex._core.errors import DriverError
from apex._core.gpu import get_gpu
from apex._core.nvrtc import Target
from tests.core.toys import scale, scale_variant


def current_context():
    context = c_void_p()
    driver.call("cuCtxGetCurrent", byref(context))
    return context.value


def test_launches_follow_the_current_stream(cuda):
    x, y = torch.zeros(1024, device=cuda), torch.zeros(1024, device=cuda)
    scale(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        scale(x.fill_(1), y, 3.0)
    torch.cuda.synchronize()
    assert y.eq(3).all()


def test_a_thread_without_a_context_can_load_and_launch(cuda, variant):
    x, y = torch.ones(128, device=cuda), torch.zeros(128, device=cuda)

    def launch():
        assert current_context() is None
        get_gpu(0).load(variant).launch(1, x.data_ptr(), y.data_ptr(), 2.0, 0.0, 128)
        assert current_context() == get_gpu(0).context.value

    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch).result()
    assert y.eq(2).all()


def test_threads_do_not_mix_their_arguments(cuda):
    def count_by(step):
        x = torch.zeros(64, device=cuda)
        for _ in range(1000):
            scale(x, x, 1.0, step)
        return x[0].item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count_by, range(8))) == [1000 * step for step in range(8)]


def test_a_kernel_first_used_during_graph_capture_replays(cuda, variant):
    x, graph, gpu = torch.ones(128, device=cuda), torch.cuda.CUDAGraph(), get_gpu(0)
    assert not gpu.capturing()
    with torch.cuda.graph(graph):
        assert gpu.capturing()
        gpu.load(variant).launch(1, x.data_ptr(), x.data_ptr(), 2.0, 0.0, 128)
    for _ in range(3):
        graph.replay()
    assert x.eq(8).all()


def test_launches_stay_in_a_green_context(cuda):
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    x, y = torch.zeros(1024, device=cuda), torch.zeros(1024, device=cuda)
    for value in (1, 2):  # The second context may get the address of the first.
        green = contexts.GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        try:
            inside = current_context()
            for _ in range(2):  # Loading waits for the GPU, so only a second launch could overtake.
                x.zero_()
                torch.cuda._sleep(50_000_000)
                scale(x.fill_(value), y, 3.0)
                assert y.eq(3 * value).all()
            with get_gpu(0).current():
                assert current_context() == inside != get_gpu(0).context.value
        finally:
            green.pop_context()
        del green
    assert scale(x, y, 5.0).eq(10).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_and_the_current_one_kept(cuda):
    x = torch.ones(8, device="cuda:1")
    assert scale(x, torch.empty_like(x), 2.0).eq(2).all()
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("kind", ["cubin", "ptx", "refused"])
def test_prebuilt_images(cuda, nvrtc, variant, monkeypatch, kind):
    gpu = get_gpu(0)
    target = Target(75, ptx=True) if kind == "ptx" else nvrtc.target_for(gpu.arch)
    other = Target(75 if gpu.arch >= 80 else 80)
    image = nvrtc.compile(variant, other if kind == "refused" else target).image
    cache.write_entry(images.prebuilt_path(variant, target), image)
    monkeypatch.setenv("APEX_NO_JIT", str(int(kind != "refused")))

    kernel, x = gpu.load(variant), torch.ones(128, device=cuda)
    kernel.launch(1, x.data_ptr(), x.data_ptr(), 2.0, 0.0, 128)
    assert x.eq(2).all()
    assert kernel.origin == ("compiled" if kind == "refused" else "prebuilt")


@pytest.mark.no_launch
def test_a_refused_launch_raises(cuda):
    with pytest.raises(DriverError, match=r"launch of scale.*CUDA error 1"):
        get_gpu(0).load(scale_variant()).launch(1, 0, 0, 1.0, 0.0, 0, blocks_y=70_000)


@pytest.mark.large
def test_offsets_beyond_32_bits(cuda):
    x = torch.ones(2**31 + 1024, dtype=torch.bfloat16, device=cuda)
    scale(x, x, 2.0)
    assert (x.min().item(), x.max().item()) == (2, 2)
