"""What `Gpu` and `Kernel` ask of the driver, seen by a stand-in for it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from apex._core import driver
from apex._core.errors import DriverError, KernelUnavailable
from apex._core.gpu import MAX_BLOCKS, get_gpu
from tests.core.toys import scale_variant, statistics_variant
from tests.support.driver import INVALID_IMAGE, Card

ARGUMENTS = (2**47 + 16, 0, 1.5, -2.0, -(2**40))


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_devices_are_described(stand_in):
    stand_in.cards[1] = Card(b"Small", arch=86, sm_count=28, shared_bytes=99 * 1024)
    assert driver.devices() == [("Stand-in H100", 90), ("Small", 86)]
    assert "cuDevicePrimaryCtxRetain" not in stand_in.calls
    gpu = get_gpu(1)
    assert (gpu.arch, gpu.sm_count, gpu.max_shared_bytes) == (86, 28, 99 * 1024)
    with pytest.raises(DriverError, match="cuDeviceGet failed with CUDA error 101"):
        get_gpu(2)


@pytest.mark.emulated
def test_a_launch_computes(stand_in):
    stand_in.emulate = True
    x, y = torch.randn(300), torch.zeros(300)
    get_gpu(0).load(scale_variant()).launch(3, x.data_ptr(), y.data_ptr(), 2.0, 1.0, 299)
    assert torch.equal(y[:299], 2 * x[:299] + 1) and y[299] == 0


@pytest.mark.parametrize(
    "parameters, arguments",
    [
        ("PP 2f q", ARGUMENTS),
        ("i P f d I Q i", (-1, 2**63, 0.5, 0.1, 2**32 - 1, 2**64 - 1, 7)),
        ("512q", tuple(range(512))),
    ],
    ids=["toy", "padded", "largest"],
)
def test_parameters_arrive(stand_in, parameters, arguments):
    get_gpu(0).load(scale_variant(parameters=parameters)).launch(1, *arguments)
    assert stand_in.launches[0].arguments == arguments


def test_the_grid_and_the_shared_memory_arrive(stand_in):
    kernel = get_gpu(0).load(statistics_variant(256, 256, cluster=2))
    kernel.launch(0, 0, 0)
    kernel.launch(MAX_BLOCKS, 0, 0, blocks_y=65535)
    (launch,) = stand_in.launches
    assert (launch.grid, launch.block) == ((MAX_BLOCKS, 65535, 1), (256, 1, 1))
    assert launch.shared_bytes == 100 * 1024 and kernel.launches == 1
    assert (kernel.resident_blocks, kernel.resident_clusters(2)) == (2 * 132, 16)
    with pytest.raises(AssertionError, match="cannot run"):
        kernel.launch(2**32 + 1, 0, 0)


def test_launches_follow_the_current_stream(stand_in):
    gpu, streams = get_gpu(0), [stand_in.new_handle(), 0, stand_in.new_handle()]
    stand_in.thread.streams[1] = stand_in.new_handle()
    stand_in.capturing.add(streams[2])
    for stream in streams:
        stand_in.thread.streams[0] = stream
        gpu.load(scale_variant()).launch(1, *ARGUMENTS)
        assert gpu.capturing() == (stream == streams[2])
    assert [launch.stream for launch in stand_in.launches] == streams


@pytest.mark.parametrize("index", [0, 1])
def test_a_thread_without_a_context_keeps_only_that_of_its_current_device(stand_in, index):
    def launch():
        get_gpu(index).load(scale_variant()).launch(1, *ARGUMENTS)
        return stand_in.thread.contexts

    assert in_a_new_thread(launch) == ([] if index else [stand_in.primary(0)])
    assert stand_in.launches[0].context == stand_in.primary(index)


def test_another_gpu_stays_current_also_after_a_failure(stand_in):
    stand_in.thread.contexts.append(stand_in.primary(0))
    stand_in.thread.streams[1] = stream = stand_in.new_handle()
    kernel = get_gpu(1).load(scale_variant())
    kernel.launch(2, *ARGUMENTS, blocks_y=3)
    (launch,) = stand_in.launches
    assert (launch.context, launch.stream, launch.grid) == (stand_in.primary(1), stream, (2, 3, 1))
    with pytest.raises(DriverError, match=r"launch of scale.*CUDA error 1: staged failure"):
        kernel.launch(1, *ARGUMENTS, blocks_y=70_000)
    assert stand_in.thread.contexts == [stand_in.primary(0)] and kernel.launches == 1


def test_work_stays_in_a_context_that_is_not_the_primary_one(stand_in):
    green = stand_in.new_context(0)
    stand_in.thread.contexts.append(green)
    gpu = get_gpu(0)
    for number, loads in [(1, 2), (1, 2), (2, 3)]:
        stand_in.context_ids[green] = number
        gpu.load(scale_variant()).launch(1, *ARGUMENTS)
        assert stand_in.calls.count("cuModuleLoadData") == loads
    with gpu.current():
        assert stand_in.context == green
    get_gpu(1).load(scale_variant()).launch(1, *ARGUMENTS)
    assert [launch.context for launch in stand_in.launches] == [*[green] * 3, stand_in.primary(1)]
    assert stand_in.thread.contexts == [green]


def test_threads_do_not_mix_their_arguments_or_streams(stand_in, monkeypatch):
    kernel, all_inside = get_gpu(0).load(scale_variant()), threading.Barrier(4, timeout=60)
    launch_now = stand_in.cuLaunchKernel

    def launch_together(*args):
        all_inside.wait()
        return launch_now(*args)

    def launch(number):
        stand_in.thread.streams[0] = number
        kernel.launch(1, 0, 0, 0.0, 0.0, number)

    monkeypatch.setattr(stand_in, "cuLaunchKernel", launch_together)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(launch, range(4)))
    found = sorted((each.stream, each.arguments[-1]) for each in stand_in.launches)
    assert found == [(number, number) for number in range(4)]


def test_a_warm_launch_makes_two_calls(stand_in):
    get_gpu(0).load(scale_variant()).launch(1, *ARGUMENTS)
    stand_in.calls.clear()
    get_gpu(0).load(scale_variant()).launch(1, *ARGUMENTS)
    assert stand_in.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]


@pytest.mark.parametrize("name", ["cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernel"])
def test_every_status_of_a_launch_is_checked(stand_in, name):
    kernel = get_gpu(0).load(scale_variant())
    stand_in.failures[name] = [700]
    with pytest.raises(DriverError, match="CUDA error 700") as caught:
        kernel.launch(1, *ARGUMENTS)
    assert caught.value.status == 700 and not stand_in.launches


def test_a_refused_image_gives_way_to_the_next(stand_in):
    stand_in.failures["cuModuleLoadData"] = [INVALID_IMAGE]
    assert get_gpu(0).load(scale_variant()).origin == "compiled"


def test_a_kernel_without_an_image_is_tried_once(stand_in):
    stand_in.failures["cuModuleLoadData"] = [INVALID_IMAGE] * 2
    for _ in range(2):
        with pytest.raises(KernelUnavailable):
            get_gpu(0).load(scale_variant())
    assert stand_in.calls.count("cuModuleLoadData") == 2


def test_running_out_of_memory_raises_and_is_not_remembered(stand_in):
    stand_in.failures["cuModuleLoadData"] = [2]
    with pytest.raises(DriverError, match="cuModuleLoadData failed with CUDA error 2"):
        get_gpu(0).load(scale_variant())
    assert get_gpu(0).load(scale_variant()).origin == "prebuilt"
    assert stand_in.thread.contexts == []


def test_an_old_gpu_gets_no_kernels(stand_in):
    stand_in.cards[0] = Card(arch=61)
    with pytest.raises(KernelUnavailable, match=r"compute capability 6\.1"):
        get_gpu(0).load(scale_variant())
