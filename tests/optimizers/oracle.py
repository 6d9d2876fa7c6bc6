"""Every optimizer's rule in fp64, from its formulas, and what the tests build their cases from."""

import torch

from apex import optimizers

SHAPES = [(5,), (3, 700), (1,), (2, 3, 4)]

# The name of each class, with options that exercise its whole rule.
OPTIONS = {
    "FusedAdam": {"weight_decay": 0.1},
    "FusedLAMB": {"weight_decay": 0.1},
    "FusedMixedPrecisionLamb": {"weight_decay": 0.1},
    "FusedSGD": {"weight_decay": 0.1, "momentum": 0.9, "dampening": 0.2},
    "FusedNovoGrad": {"weight_decay": 0.1},
    "FusedAdagrad": {"weight_decay": 0.1},
    "FusedLion": {"weight_decay": 0.1},
}
NAMES = list(OPTIONS)


def build(name, params, **options):
    return getattr(optimizers, name)(params, **{"lr": 0.01, **OPTIONS[name], **options})


def with_masters(name, dtype):
    mixed = name == "FusedMixedPrecisionLamb"
    return {"reduced_precision_dtype": dtype} if mixed else {"master_weights": True}


def make_params(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def give_grads(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param.detach())


def train(optimizer, steps):
    """Take a step for each seed in `steps`."""
    for seed in steps:
        give_grads([p for group in optimizer.param_groups for p in group["params"]], seed)
        optimizer.step()


def assert_same(actual, expected):
    """Bit for bit, through lists and dicts."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected):
            assert_same(ours, theirs)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


class Oracle:
    """Follows an optimizer's hyperparameters and gradients, with fp64 weights and state."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.rule = getattr(self, type(optimizer).__name__)
        self.weights, self.state, self.counts = {}, {}, {}

    def step(self, from_params=False, grad_scale=1.0):
        """Call before the optimizer's step. `from_params` starts at its rounded weights."""
        groups = self.optimizer.param_groups
        grads = {
            p: p.grad.detach().cpu().double() * grad_scale
            for group in groups
            for p in group["params"]
            if p.grad is not None
        }
        self.norm = sum(float(g.square().sum()) for g in grads.values()) ** 0.5
        for group in groups:
            for param in group["params"]:
                if from_params or param not in self.weights:
                    self.weights[param] = param.detach().cpu().double().clone()
                if param in grads:
                    self.t = self.counts[param] = self.counts.get(param, 0) + 1
                    p, state = self.weights[param], self.state.setdefault(param, {})
                    p -= float(group["lr"]) * self.rule(group, p, grads[param], state)

    def _betas(self, group):
        """The betas as fp32 holds them, the weight of g in m, and the two bias corrections."""
        dtype = torch.promote_types(group["params"][0].dtype, torch.float32)
        b1, b2 = torch.tensor(group["betas"], dtype=dtype).tolist()
        corrections = [1 - b**self.t if group.get("bias_correction") else 1 for b in (b1, b2)]
        return b1, b2, 1 - b1 if group.get("grad_averaging", True) else 1, *corrections

    def _adam_direction(self, group, p, g, state):
        b1, b2, b3, c1, c2 = self._betas(group)
        decay, decoupled = group["weight_decay"] * p, self.optimizer.adam_w_mode
        g = g if decoupled else g + decay
        m = state["exp_avg"] = b1 * state.get("exp_avg", 0) + b3 * g
        v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * g * g
        return (m / c1) / ((v / c2).sqrt() + group["eps"]) + (decay if decoupled else 0)

    def FusedAdam(self, group, p, g, state):
        limit = group.get("max_grad_norm", self.optimizer.max_grad_norm)
        if limit:
            g = g * min(1, limit / (self.norm + 1e-6))
        return self._adam_direction(group, p, g, state)

    def FusedLAMB(self, group, p, g, state):
        if group["max_grad_norm"] and self.norm > group["max_grad_norm"]:
            g = g * group["max_grad_norm"] / self.norm
        u = self._adam_direction(group, p, g, state)
        adapts = group["weight_decay"] != 0 or self.optimizer.use_nvlamb
        return u * p.norm() / u.norm() if adapts and p.norm() > 0 and u.norm() > 0 else u

    FusedMixedPrecisionLamb = FusedLAMB

    def FusedSGD(self, group, p, g, state):
        decay, after = group["weight_decay"] * p, self.optimizer.wd_after_momentum
        g = g / self.optimizer.most_recent_scale + (0 if after else decay)
        if group["momentum"]:
            b = state.get("momentum_buffer")
            b = g if b is None else group["momentum"] * b + (1 - group["dampening"]) * g
            state["momentum_buffer"] = b
            g = g + group["momentum"] * b if group["nesterov"] else b
        return g + (decay if after else 0)

    def FusedNovoGrad(self, group, p, g, state):
        b1, b2, b3, c1, c2 = self._betas(group)
        l2 = group["norm_type"] == 2
        now = float(g.norm() if l2 or not g.numel() else g.abs().max())
        n = state.get("n", 0 if group["init_zero"] else now)
        n = state["n"] = (b2 * n**2 + (1 - b2) * now**2) ** 0.5 if l2 else b2 * n + (1 - b2) * now
        divisor, decay = n / c2**0.5 + group["eps"], group["weight_decay"] * p
        inside = self.optimizer.moment_mode == 0
        m = b1 * state.get("exp_avg", 0) + b3 * (g / divisor + decay if inside else g)
        state["exp_avg"] = m
        return m / c1 if inside else m / c1 / divisor + decay

    def FusedAdagrad(self, group, p, g, state):
        decay, decoupled = group["weight_decay"] * p, self.optimizer.adagrad_w_mode
        g = g if decoupled else g + decay
        state["sum"] = state.get("sum", 0) + g * g
        return g / (state["sum"].sqrt() + group["eps"]) + (decay if decoupled else 0)

    def FusedLion(self, group, p, g, state):
        b1, b2 = self._betas(group)[:2]
        m = state.get("exp_avg", 0)
        state["exp_avg"] = b2 * m + (1 - b2) * g
        return (b1 * m + (1 - b1) * g).sign() + group["weight_decay"] * p
