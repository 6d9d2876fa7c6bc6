"""The bottleneck against its formula, and its halos and shared memory on two real ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from apex.contrib import bottleneck
from apex.contrib.bottleneck import Bottleneck, SpatialBottleneck
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.peer_memory import PeerHaloExchanger1d, PeerMemoryPool
from tests.vision.checking import assert_near, grid, outcome

pytestmark = pytest.mark.no_launch  # The kernels are cuDNN's and PyTorch's.

MODES = [{}, {"use_cudnn": True}, {"use_cudnn": True, "explicit_nhwc": True}]


def formula(state, x, stride):
    def layer(x, conv, norm, *geometry):
        weight, bias, mean, variance = [
            state[f"{norm}.{key}"].view(-1, 1, 1)
            for key in ("weight", "bias", "running_mean", "running_var")
        ]
        c = functional.conv2d(x, state[f"{conv}.weight"], None, *geometry)
        return (c - mean) * weight / variance.sqrt() + bias

    y = layer(layer(x, "conv1", "bn1", stride).relu(), "conv2", "bn2", 1, 1).relu()
    shortcut = layer(x, "downsample.0", "downsample.1", stride) if stride > 1 else x
    return (layer(y, "conv3", "bn3") + shortcut).relu()


def check(block, device, dtype, band=lambda t, stride: t, total=lambda t: t):
    """Values on a grid keep rounding from tipping many a ReLU."""
    nhwc = block.explicit_nhwc
    stored = (lambda t: t.permute(0, 2, 3, 1)) if nhwc else (lambda t: t)
    state = {}
    for key, value in block.state_dict().items():
        shape = value.permute(0, 3, 1, 2).shape if nhwc and value.dim() == 4 else value.shape
        state[key] = (
            4 ** grid(*shape).abs().round() if "var" in key else grid(*shape)
        ).requires_grad_()
    block.load_state_dict({key: stored(t) if t.dim() == 4 else t for key, t in state.items()})
    block.to(device, dtype)
    x = grid(2, 16, 7, 5).requires_grad_()
    y = formula(state, x, block.stride)
    dy = grid(*y.shape)
    exact = outcome(y, [x, *[state[name] for name, _ in block.named_parameters()]], dy)
    own = stored(band(x, 1)).detach().to(device, dtype).contiguous().requires_grad_()
    found = outcome(block(own), [own, *block.parameters()], stored(band(dy, block.stride)))
    assert_near(found[0], stored(band(y, block.stride)))
    assert_near(found[1], stored(band(exact[1], 1)))
    for ours, expected in zip(found[2:], exact[2:]):
        assert_near(total(ours), stored(expected))


def dtype_for(device):
    return torch.float16 if device.type == "cuda" else torch.float32


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("mode", MODES, ids=["plain", "fused", "nhwc"])
@pytest.mark.parametrize("kind", [Bottleneck, SpatialBottleneck])
def test_formula(real_device, kind, mode, stride):
    check(kind(16, 8, 16 * stride, stride, **mode), real_device, dtype_for(real_device))


def test_keys_weights_and_bad_arguments():
    block = Bottleneck(64, 32, 128, use_cudnn=True, explicit_nhwc=True)
    names = [name for name, _ in block.named_parameters()]
    assert names == ["downsample.0.weight", "conv1.weight", "conv2.weight", "conv3.weight"]
    assert block.conv2.weight.shape == (32, 3, 3, 32) and len(block.state_dict()) == 4 + 16
    assert 0.95 < block.conv2.weight.abs().max() / (3 / 288) ** 0.5 <= 1
    for keywords in ({"groups": 2}, {"dilation": 2}, {"norm_func": torch.nn.BatchNorm2d}):
        with pytest.raises(RuntimeError, match="only groups=1"):
            Bottleneck(8, 8, 8, **keywords)
    exchanger = bottleneck.HaloExchangerNoComm([0, 1], 0)
    block = SpatialBottleneck(8, 8, 8, 2, spatial_parallel_args=(2, 0, None, exchanger, 1, False))
    with pytest.raises(ValueError, match="the stride 2 must divide the rows"):
        block(torch.ones(1, 8, 3, 4))


def test_cached_scales_are_valid_at_once_and_refreshed_in_place():
    block, x = Bottleneck(8, 4, 8, use_cudnn=True), torch.randn(1, 8, 3, 3)
    before = block(x)
    refresh, cached = block.get_scale_bias_callable(), block.w_bias[2]
    block.bn3.bias += 100
    assert torch.equal(block(x), before)
    refresh()
    assert block(x).min() > 50 and block.w_bias[2] is cached and (cached == 100).all()


def test_an_earlier_callable_refreshes_the_scales_that_are_in_use():
    block = Bottleneck(8, 4, 8, use_cudnn=True)
    first, _ = block.get_scale_bias_callable(), block.get_scale_bias_callable()
    block.bn3.bias += 100
    first()
    assert block(torch.randn(1, 8, 3, 3)).min() > 50


def test_halos_refuse_a_second_derivative():
    y = torch.randn(1, 1, 3, 2, requires_grad=True)
    padded = HaloPadder(bottleneck.HaloExchangerSendRecv([0], 0))(y, 1, False, True)
    (dy,) = torch.autograd.grad(padded.square().sum(), y, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dy.sum().backward()


def exchangers():
    place = ([0, 1], dist.get_rank())
    return [
        bottleneck.HaloExchangerSendRecv(*place),
        bottleneck.HaloExchangerAllGather(*place, dist.group.WORLD),
        bottleneck.HaloExchangerPeer(*place, None, False),
    ]


def split_blocks(device):
    def band(tensor, stride):
        return tensor.tensor_split([4 // stride], 2)[dist.get_rank()]

    def total(tensor):
        summed = tensor.float().contiguous()
        dist.all_reduce(summed)
        return summed.to(tensor)

    for mode, stride, exchanger in itertools.product(MODES, (1, 2), exchangers()[:2]):
        block = SpatialBottleneck(16, 8, 16 * stride, stride, **mode)
        block.spatial_parallel_args = (2, dist.get_rank(), None, exchanger, 1 + stride, False)
        check(block, device, dtype_for(device), band, total)


def test_bands_on_two_ranks_give_the_whole_block(two_ranks, real_device):
    two_ranks(split_blocks, real_device)


def halos(device):
    rank, image = dist.get_rank(), torch.randn(2, 6, 6, 6).to(device)
    for nhwc, by_rows in itertools.product((False, True), repeat=2):
        dim = {(False, True): 2, (False, False): 3, (True, True): 1, (True, False): 2}[
            nhwc, by_rows
        ]
        zeros = torch.zeros_like(image.narrow(dim, 0, 2))
        padded = torch.cat((zeros, image, zeros), dim).narrow(dim, 3 * rank, 7)
        band, expected = padded.narrow(dim, 2, 3), [padded.narrow(dim, at, 2) for at in (0, 5)]
        for exchanger in exchangers():
            padder = HaloPadder(exchanger)
            found = padder(band, 2, nhwc, by_rows)
            padder.wait()
            assert torch.equal(found, padded)
            sent, rooms = [band.narrow(dim, at, 2) for at in (0, 1)], [zeros + 9, zeros + 9]
            assert exchanger.left_right_halo_exchange(*sent, *rooms) is None
            assert all(map(torch.equal, rooms, expected))
        y = functional.pad(band, [0, 0] * (3 - dim) + [2, 2], value=9.0)
        PeerHaloExchanger1d([0, 1], rank, None, 2)(y, by_rows, nhwc)
        assert torch.equal(y, padded)


def test_every_exchanger_on_two_ranks(two_ranks, real_device):
    two_ranks(halos, real_device)


def test_a_group_of_one_and_no_communication():
    left, right = torch.ones(2), torch.full((2,), 2.0)
    alone = bottleneck.HaloExchangerSendRecv([0], 0).left_right_halo_exchange(left, right)
    assert not torch.cat(alone).any()
    swapped = bottleneck.HaloExchangerNoComm([0, 1], 0).left_right_halo_exchange(left, right)
    assert torch.cat(swapped).tolist() == [2, 2, 1, 1]


def pool_of_two(device):
    rank, pool = dist.get_rank(), PeerMemoryPool(1000, 512, device=device)
    first = pool.allocate_peer_tensors([3], torch.int32, False, False)
    images = pool.allocate_peer_tensors([1, 4, 3, 2], torch.float16, True, False)
    scratch = pool.allocate_peer_tensors([128], torch.float32, False, True)
    assert images[0].is_contiguous(memory_format=torch.channels_last)
    for value, tensors in enumerate((first, images, scratch)):
        assert [tensor.data_ptr() % 256 for tensor in tensors] == [0, 0]
        tensors[1 - rank].fill_(10 * value + rank + 1).sum().item()
    dist.barrier()
    for value, tensors in enumerate((first, images, scratch)):
        assert (tensors[rank] == 10 * value + 2 - rank).all()
    with pytest.raises(AssertionError, match="512 of dynamic_size=512 are in use"):
        pool.allocate_peer_tensors([1], torch.float32, False, True)
    # Exchanges need no reset, since they take nothing from the pool.
    exchanger = bottleneck.HaloExchangerPeer([0, 1], rank, pool, False)
    assert (
        exchanger.left_right_halo_exchange(scratch[rank], scratch[rank])[1 - rank][0] == 21 + rank
    )
    pool.reset()
    again = pool.allocate_peer_tensors([1], torch.float32, False, True)
    assert again[0].data_ptr() == scratch[0].data_ptr()
    dist.barrier()


def test_peers_share_their_memory(two_ranks, real_device):
    two_ranks(pool_of_two, real_device)
