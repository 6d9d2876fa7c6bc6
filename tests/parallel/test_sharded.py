"""Our optimizers, clipping and norms on sharded parameters, against one process in fp64."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex
from apex._core import compat
from tests.parallel.ranks import mine

if compat.TORCH_VERSION < (2, 6):
    pytest.skip("FSDP2 is public from PyTorch 2.6 on", allow_module_level=True)

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from apex import amp, optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.normalization import FusedLayerNorm, FusedRMSNorm

CPU = torch.device("cpu")
MAX_NORM = 0.5
both_optimizers = pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB"])


def network(device, fused=True, seed=0):
    """Two ranks split 7 rows unevenly, and the second gets nothing of the last layer's one."""
    torch.manual_seed(seed)
    layer_norm = FusedLayerNorm(7) if fused else nn.LayerNorm(7)
    rms_norm = FusedRMSNorm(16, eps=1e-5) if fused else nn.RMSNorm(16, eps=1e-5)
    layers = nn.Linear(5, 7), layer_norm, nn.Tanh(), nn.Linear(7, 16), rms_norm, nn.Linear(16, 1)
    return nn.Sequential(*layers).to(device)


def sharded(device, seed=0, **options):
    model = network(device, seed=seed)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[0], model[4], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def make(name, params):
    return getattr(optimizers, name)(params, lr=0.02, weight_decay=0.1)


def loss_of(model, step, share=mine):
    param = next(model.parameters())
    x = share(torch.randn(8, 5, generator=torch.Generator().manual_seed(step)))
    x = x.to(param.device, param.dtype)
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def train(model, optimizer, steps, share=mine, clip=clip_grad_norm_):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, share).backward()
        norms.append(float(whole(clip(model.parameters(), MAX_NORM))))
        optimizer.step()
    return norms


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def assert_matches_one_process(model, name, steps, norms=None, tolerance=2e-5):
    """The reference has PyTorch's layers and clipping, and plain tensors."""
    exact = network(CPU, fused=False).double()
    optimizer = make(name, exact.parameters())
    expected = train(exact, optimizer, range(steps), lambda x: x, nn.utils.clip_grad_norm_)
    assert min(expected) > MAX_NORM
    assert norms is None or norms == pytest.approx(expected, rel=tolerance)
    for ours, theirs in zip(model.parameters(), exact.parameters()):
        torch.testing.assert_close(whole(ours), theirs.float(), rtol=tolerance, atol=tolerance)


def assert_took_the_path_of(device):
    """No operation on a GPU fell back, since the ranks are strict. This shows that some ran."""
    path = "kernel" if device.type == "cuda" else "pytorch"
    assert any(path in counts for name, counts in apex.paths().items() if "norm" in name)


def on_fsdp(device, name):
    model = sharded(device)
    norms = train(model, make(name, model.parameters()), range(4))
    assert_took_the_path_of(device)
    assert_matches_one_process(model, name, 4, norms)
    return model[5].weight.to_local().numel()


@both_optimizers
def test_fsdp_on_two_ranks_one_with_an_empty_shard(two_ranks, name):
    assert two_ranks(on_fsdp, CPU, name) == [16, 0]


@both_optimizers
def test_fsdp_on_one_nccl_rank(nccl_rank, cuda, name):
    assert nccl_rank(on_fsdp, cuda, name) == [16]


def on_mixed_precision(device):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(device, mp_policy=policy)
    norms = train(model, make("FusedLAMB", model.parameters()), range(3))
    assert_matches_one_process(model, "FusedLAMB", 3, norms, tolerance=0.04)


def test_fsdp_computing_in_bf16(two_ranks):
    two_ranks(on_mixed_precision, CPU)


def test_fsdp_computing_in_bf16_on_a_gpu(nccl_rank, cuda):
    nccl_rank(on_mixed_precision, cuda)


OFFLOADED = {
    "clipping": lambda params: optimizers.FusedAdam(params, max_grad_norm=MAX_NORM),
    "8 bits": lambda params: optimizers.FusedAdam(params, state_bits=8, remainder_bits=16),
    "lamb": optimizers.FusedLAMB,
    "novograd": optimizers.FusedNovoGrad,
    "muon": lambda params: optimizers.FusedMuon(params, max_grad_norm=MAX_NORM),
}


def on_offloaded(device, name):
    """Shards lie on the CPU. The first rate is 0, as in a warm-up, and each step is reloaded."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 8, bias=False))
    model = model.to(torch.bfloat16 if name == "8 bits" else torch.float32)
    plain = [nn.Parameter(param.detach().clone()) for param in model.parameters()]
    mesh = init_device_mesh(device.type, (1,))
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    params = list(fully_shard(model.to(device), mesh=mesh, offload_policy=policy).parameters())
    both = OFFLOADED[name](params), OFFLOADED[name](plain)
    for rate in (0.0, 0.01, 0.01):
        model.zero_grad()
        model(torch.randn(4, 64).to(device, plain[0].dtype)).square().mean().backward()
        for ours, theirs in zip(params, plain):
            theirs.grad = ours.grad.to_local().clone()
        for optimizer, some in zip(both, (params, plain)):
            clip_grad_norm_(some, 1e6)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert {param.to_local().device for param in params} == {CPU}
    torch.testing.assert_close([param.to_local() for param in params], plain)


@pytest.mark.parametrize("name", OFFLOADED)
def test_fsdp_with_shards_offloaded_to_the_cpu(real_device, request, name):
    one_rank = request.getfixturevalue("nccl_rank" if real_device.type == "cuda" else "gloo_rank")
    one_rank(on_offloaded, real_device, name)


def on_ddp(device, name):
    model = apex.parallel.DistributedDataParallel(network(device, seed=dist.get_rank()))
    norms = train(model, make(name, model.parameters()), range(4))
    assert_matches_one_process(model, name, 4, norms)


@both_optimizers
def test_ddp_with_our_optimizers_and_norms(two_ranks, real_device, name):
    two_ranks(on_ddp, real_device, name)


def on_saving(name, folder):
    model = sharded(CPU)
    optimizer = make(name, model.parameters())
    train(model, optimizer, range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder)


def on_resuming(device, name, folder):
    model = sharded(device, seed=1)
    optimizer = make(name, model.parameters())
    state = dict(zip("mo", get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert optimizer.param_groups[0]["step"] == 3
    train(model, optimizer, range(3, 6))
    assert_matches_one_process(model, name, 6)


@both_optimizers
def test_saved_on_two_ranks_and_resumed_on_one(two_ranks, real_device, request, tmp_path, name):
    one_rank = request.getfixturevalue("nccl_rank" if real_device.type == "cuda" else "gloo_rank")
    two_ranks(on_saving, name, tmp_path)
    one_rank(on_resuming, real_device, name, tmp_path)


def on_hand_sharded(device, name):
    """Needs no collective but `all_reduce`, which gloo has for CUDA tensors too."""
    mesh, rank = init_device_mesh(device.type, (2,)), dist.get_rank()
    splits = [((7, 300), 0), ((1, 9), 0), ((6, 5), 1), ((11,), None), ((5000,), 0)]

    def local(tensor, dim):
        if dim is None:
            return tensor
        half = -(-tensor.shape[dim] // 2)
        return tensor.tensor_split([half], dim)[rank]

    def distribute(tensor, dim):
        shard = local(tensor, dim).to(device, torch.float32).contiguous()
        placement = Replicate() if dim is None else Shard(dim)
        return DTensor.from_local(
            shard, mesh, [placement], run_check=False, shape=tensor.shape, stride=tensor.stride()
        )

    exact = [nn.Parameter(torch.randn(shape).double()) for shape, _ in splits]
    params = [nn.Parameter(distribute(p.detach(), dim)) for p, (_, dim) in zip(exact, splits)]
    both = make(name, params), make(name, exact)
    for _ in range(3):
        for ours, theirs, (shape, dim) in zip(params, exact, splits):
            theirs.grad = torch.randn(shape).double()
            ours.grad = distribute(theirs.grad, dim)
        norm = float(whole(clip_grad_norm_(params, 20.0)))
        assert norm == pytest.approx(nn.utils.clip_grad_norm_(exact, 20.0).item(), rel=1e-5)
        for optimizer in both:
            optimizer.step()
    assert_took_the_path_of(device)
    for ours, theirs, (_, dim) in zip(params, exact, splits):
        torch.testing.assert_close(ours.to_local().cpu(), local(theirs, dim).float())


@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"])
def test_hand_sharded_dtensors(two_ranks, real_device, name):
    two_ranks(on_hand_sharded, real_device, name)


def on_amp():
    """Only rank 0's shard overflows, and both must skip."""
    model = network(CPU, fused=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = make("FusedAdam", model.parameters())
    with pytest.raises(RuntimeError, match="sharded"):
        amp.initialize(model, optimizer, opt_level="O2")
    amp.initialize(model, optimizer, max_loss_scale=64, verbosity=0)
    for step in range(3):
        optimizer.zero_grad()
        with amp.scale_loss(loss_of(model, step), optimizer) as scaled:
            scaled.backward()
            if step == 1:
                model[5].weight.grad.to_local().fill_(torch.inf)
        optimizer.step()
    return optimizer.param_groups[0]["step"], amp.state_dict()["loss_scaler0"]["loss_scale"]


def test_amp_at_o1_sees_an_overflow_in_any_shard(two_ranks):
    assert two_ranks(on_amp) == [(2, 32)] * 2
