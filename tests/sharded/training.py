"""A small model, and Adam and LAMB on its whole batch in fp64, from their formulas."""

import pytest
import torch
from torch import nn

from apex._core import compat
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# eps is large, so that results depend on the size of the gradients.
RULE = {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1}
LEAN = {"store_params": False, "store_param_remainders": True, "param_sync_dtype": BF16}
TINY_BUCKETS = {"bucket_cap_mb": 2e-3}


class Model(nn.Module):
    """The first expert serves some rows and the second others, so ranks may use only one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(9, 40)
        self.experts = nn.ModuleList([nn.Linear(40, 7), nn.Linear(40, 7)])

    def forward(self, x, expert=0):
        return (self.experts[expert](self.first(x).tanh()) - x[:, :7].sin()).square().mean()


def model_on(device, dtype=F32, seed=0):
    torch.manual_seed(seed)
    return Model().to(device, dtype)


def groups(model):
    params = list(model.parameters())
    return [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.0, "lr": 0.01}]


def adam(params, **options):
    return DistributedFusedAdam(params, **{**RULE, **options})


def lamb(params, **options):
    return DistributedFusedLAMB(params, **{**RULE, **options})


def batch(*seed):
    return torch.randn(6, 9, generator=torch.Generator().manual_seed(hash(seed) % 2**31))


def make_params(device, dtype=F32, shapes=((5,), (3, 200), (1,))):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(s, generator=generator).to(device, dtype)) for s in shapes]


def gradients(params, seed):
    """Values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    drawn = [torch.randint(-64, 64, p.shape, generator=generator) / 64 for p in params]
    return [grad.to(param.device, param.dtype) for grad, param in zip(drawn, params)]


def backward(params, grads, scale=1.0):
    torch.autograd.backward(params, [grad * scale for grad in grads])


def train(optimizer, params, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        backward(params, gradients(params, seed))
        optimizer.step()


def scaler_on(device, scale=64.0):
    if device.type == "cuda" and compat.TORCH_VERSION < (2, 3):
        return torch.cuda.amp.GradScaler(init_scale=scale)
    if compat.TORCH_VERSION < (2, 3):
        pytest.skip("this PyTorch has no GradScaler for the CPU")
    return torch.amp.GradScaler(device.type, init_scale=scale)


class Exact:
    """`options` has each parameter's rate and decay, where they differ from `RULE`'s."""

    def __init__(self, params, trust=False, options=None, coupled=False):
        self.weights = [param.detach().cpu().double().clone() for param in params]
        self.m, self.v = ([torch.zeros_like(w) for w in self.weights] for _ in range(2))
        self.options = [{**RULE, **own} for own in options or [{}] * len(self.weights)]
        self.trust, self.coupled, self.t = trust, coupled, 0

    def step(self, grads, max_norm=None):
        grads = [grad.cpu().double() for grad in grads]
        norm = norm_of(grads)
        factor = min(1, max_norm / (norm + 1e-6)) if max_norm else 1
        self.t += 1
        for g, p, m, v, h in zip(grads, self.weights, self.m, self.v, self.options):
            decay = h["weight_decay"] * p
            g = g * factor + (decay if self.coupled else 0)
            m.copy_(0.9 * m + 0.1 * g)
            v.copy_(0.999 * v + 0.001 * g * g)
            u = m / (1 - 0.9**self.t) / ((v / (1 - 0.999**self.t)).sqrt() + h["eps"])
            u = u + (0 if self.coupled else decay)
            adapt = self.trust and h["weight_decay"] and p.norm() and u.norm()
            p -= h["lr"] * (p.norm() / u.norm() if adapt else 1) * u
        return norm

    def check(self, tensors, atol=2e-6):
        """Allow one rounding to the tensors' dtype, too."""
        for tensor, exact in zip(tensors, self.weights):
            rtol = torch.finfo(tensor.dtype).eps / 2
            torch.testing.assert_close(tensor.detach().cpu().double(), exact, rtol=rtol, atol=atol)


class ExactModel(Exact):
    def __init__(self, trust=False):
        self.model = model_on("cpu", F64)
        super().__init__(self.model.parameters(), trust, [{}, groups(self.model)[1]] * 3)

    def gradients(self, batches):
        """Of the sum of the losses of `(x, expert)` pairs."""
        params = list(self.model.parameters())
        for param, weight in zip(params, self.weights):
            param.data, param.grad = weight, torch.zeros_like(weight)
        sum(self.model(x.double(), expert) for x, expert in batches).backward()
        return [param.grad for param in params]


def norm_of(tensors):
    return sum(float(tensor.double().square().sum()) for tensor in tensors) ** 0.5


def masters(saved):
    return [entry["param"] for key, entry in saved["state"].items() if key != "step"]


def copies(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
