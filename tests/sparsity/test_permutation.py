"""Permuting channels never changes what a model computes."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from apex._sparsity import search
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.sparsity import ASP
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb
from tests.parallel.ranks import assert_same_on_all_ranks

C = 16


@pytest.fixture(autouse=True)
def any_order(monkeypatch):
    """A random order is quick, and as hard on the model as a good one."""
    monkeypatch.setattr(search, "best_order", lambda matrix, seed: torch.randperm(matrix.shape[1]))


def conv(inputs=C, outputs=C, **options):
    return nn.Conv2d(inputs, outputs, 1, **options)


def linear(inputs=C):
    return nn.Linear(inputs, C)


class Net(nn.Module):
    """Computes last(middle(net, first(x))). All sizes are equal, so no mix-up of axes raises."""

    def __init__(self, first, middle, last, *extra):
        super().__init__()
        self.first, self.middle, self.last, self.extra = first, middle, last, nn.ModuleList(extra)

    def forward(self, x):
        y = self.first(x)
        return self.last(
            self.middle(y) if isinstance(self.middle, nn.Module) else self.middle(self, y)
        )


class Plain(nn.Linear):
    pass


class Rolled(nn.Linear):
    def forward(self, x):
        return super().forward(x).roll(1, -1)


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, args, y: y.roll(1, 1))
    return layer


def tied():
    net = Net(conv(), nn.ReLU(), conv())
    net.last.weight = net.first.weight
    return net


def between(middle, *extra):
    return lambda: Net(conv(), copy.deepcopy(middle), conv(), *copy.deepcopy(extra))


def pool(y):
    return F.adaptive_avg_pool2d(y, 1)


def along_a_line(to_line, back=lambda z, y: z.view(y.shape)):
    return between(lambda n, y: back(n.extra[0](to_line(y)), y) + y, nn.Conv1d(C, C, 1))


CROSSED = {
    "Conv1d": along_a_line(lambda y: y.view(y.shape[0], y.shape[1], y.shape[2] * y.shape[3])),
    "Conv1d by numbers": along_a_line(
        lambda y: y.reshape((y.size(0), C, -1)), lambda z, y: z.view(y.size(0), C, C, C)
    ),
    "Conv1d after a flatten": along_a_line(lambda y: y.flatten(2)),
    "batch norm": between(nn.Sequential(nn.BatchNorm2d(C), nn.ReLU(), nn.MaxPool2d(2))),
    "synchronised norm": between(nn.SyncBatchNorm(C)),
    "instance norm": between(nn.InstanceNorm2d(C, affine=True)),
    "prelu": between(nn.PReLU(C)),
    "depthwise": between(conv(groups=C)),
    "grouped": between(conv(groups=2)),
    "transposed": between(nn.ConvTranspose2d(C, C, 2)),
    "residual": between(lambda n, y: y + n.extra[0](y.relu()) * 2, conv()),
    "gate": between(lambda n, y: y * n.extra[0](y.mean((2, 3), keepdim=True)).sigmoid(), conv()),
    "twice": between(lambda n, y: n.extra[0](n.extra[0](y)), conv()),
    "branch for training": between(lambda n, y: n.extra[0](y) if n.training else y, conv()),
    "concatenation": lambda: Net(
        conv(), lambda n, y: torch.cat([y, n.extra[0](y), y], 1), conv(4 * C), conv(C, 2 * C)
    ),
    "flatten": lambda: Net(conv(), lambda n, y: torch.flatten(pool(y), 1), linear()),
    "view": lambda: Net(conv(), lambda n, y: (y := pool(y)).view(y.size(0), -1), linear()),
    "layer norm": lambda: Net(Plain(C, C), nn.LayerNorm(C), linear()),
    "attention": lambda: Net(
        linear(),
        lambda n, y: n.extra[1](n.extra[0](y, y, y)[0] + y),
        linear(),
        nn.MultiheadAttention(C, 2),
        nn.GELU(),
    ),
}
FROZEN = {
    "Conv1d on another batch": along_a_line(lambda y: y.view(y.size(0) * 2, C, -1)),
    "Conv1d on any batch": along_a_line(lambda y: y.view(-1, C, C)),
    "view with other channels": lambda: Net(
        conv(), lambda n, y: y.view(y.size(0), 2 * C, -1, C), conv(2 * C)
    ),
    "view with another tensor's batch": lambda: Net(
        nn.Identity(),
        lambda n, x: n.extra[0](x).view(x.repeat(2, 1, 1, 1).size(0), C, -1, C),
        conv(),
        conv(),
    ),
    "roll": between(lambda n, y: y.roll(1, 1)),
    "transpose": between(lambda n, y: y.transpose(1, 2)),
    "reshape": between(lambda n, y: y.view(-1, C, 8, 32)[:, :, :4].reshape(-1, C, 8, 16)),
    "response norm": between(nn.LocalResponseNorm(3)),
    "group norm": between(nn.GroupNorm(4, C)),
    "layer norm of another axis": between(nn.LayerNorm(C)),
    "linear of another axis": between(linear()),
    "sum of different axes": between(lambda n, y: y + n.extra[0](y), linear()),
    "parameter": between(lambda n, y: y * n.first.bias),
    "buffer": between(lambda n, y: n.extra[0](y) + n.extra[0].running_mean * 2, nn.BatchNorm2d(C)),
    "roll in training": between(lambda n, y: y.roll(1, 1) if n.training else y),
    "mean that keeps its axes": lambda: Net(
        conv(), lambda n, y: y.mean((2, 3), keepdims=True) + y.mean((2, 3)), linear()
    ),
    "hook": lambda: Net(conv(), hooked(), conv()),
    "tied to the boundary": tied,
    "wider flatten": lambda: Net(conv(), nn.Flatten(), linear(C**3)),
    "pool of channels": lambda: Net(linear(), nn.MaxPool1d(3, 1, 1), linear()),
    "batch norm of positions": lambda: Net(linear(), nn.BatchNorm1d(C), linear()),
    "subclass": lambda: Net(Rolled(C, C), nn.ReLU(), linear()),
    "parametrized": lambda: Net(
        nn.utils.parametrizations.orthogonal(linear()), nn.ReLU(), linear()
    ),
}


def permute(model, optimizer=None):
    """Full masks leave only the permutation. Returns the names that were permuted by column."""
    ASP.init_model_for_pruning(
        model, lambda weight: torch.ones_like(weight), verbosity=0, allow_permutation=True
    )
    if optimizer is not None:
        ASP.init_optimizer_for_pruning(optimizer)
    ASP.compute_sparse_masks()
    return Permutation.get_permutation_stats()[0]


def check(model, *shape):
    for name, tensor in model.double().state_dict().items():
        if tensor.dim() == 1 and "parametrizations" not in name:
            tensor.uniform_(0.5, 1.5)
    x = torch.randn(shape, dtype=torch.float64)
    original, attributes = copy.deepcopy(model), set(vars(model))
    permuted = permute(model)
    assert model.training and set(vars(model)) == attributes
    for training in (False, True):
        torch.testing.assert_close(model.train(training)(x), original.train(training)(x))
    return permuted


@pytest.mark.parametrize("name", [*CROSSED, *FROZEN])
def test_the_function_is_unchanged(name):
    if name in ("synchronised norm", "parametrized") and torch.__version__ < "2.1":
        pytest.skip("this PyTorch cannot copy the layer, or run it on the CPU")
    model = {**CROSSED, **FROZEN}[name]()
    rank = 3 if isinstance(model.first, nn.Linear) else 4
    permuted = check(model, 2, *[C] * (rank - 1))
    assert ("last.weight" in permuted) == (name in CROSSED)
    assert "first.weight" not in permuted


def test_statistics_have_each_name_once():
    """Programs list the parameters of every module, which repeats those of the inner ones."""
    model = nn.Sequential(nn.Sequential(linear(), nn.ReLU(), linear()))
    rows = [(at, m, *item) for at, m in model.named_modules() for item in m.named_parameters()]
    sparse = [(*row, torch.ones(C, C), None) for row in rows if row[3].dim() == 2]
    Permutation.set_permutation_params_from_asp(model, sparse, rows, 0)
    assert Permutation.permute_model(model)
    expected = ["0.2.weight"], ["0.0.weight", "0.0.bias"], ["0.0.weight"]
    assert Permutation.get_permutation_stats() == expected


def test_an_argument_that_is_left_out():
    class Optional(Net):
        def forward(self, x, other=None):
            y = self.first(x)
            return self.last(y.roll(1, 1) if other is None else y)

    assert not check(Optional(conv(), None, conv()), 2, C, 2, 2)


def test_every_choice_of_optional_arguments():
    class Either(Net):
        def forward(self, x, a=None, b=None):
            y = self.first(x)
            return self.last(y.roll(1, 1) if a is None and b is not None else y)

    assert not permute(Either(conv(), None, conv()))


class Sideways(nn.Sequential):
    """Adds a term that reads the first layer in a way that a trace does not record."""

    def __init__(self, term):
        super().__init__(linear(), nn.ReLU(), linear())
        self.term = term

    def forward(self, x):
        return super().forward(x) + self.term(next(self.parameters()))


def test_a_view_of_a_weight():
    assert not check(Sideways(lambda weight: weight.detach()[:, 1]), 2, C)


def test_parameters_that_overlap():
    model = nn.Sequential(linear(), nn.ReLU(), linear(), nn.ReLU(), linear()).double()
    model[4].bias = nn.Parameter(model[0].weight.detach()[1])
    x = torch.randn(2, C, dtype=torch.float64)
    expected = model(x)
    assert permute(model) == ["4.weight"]
    torch.testing.assert_close(model(x), expected)


def with_another_forward():
    model = Net(linear(), nn.ReLU(), linear())
    model.forward = lambda x: model.last(model.first(x).roll(1, -1))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Sideways(lambda weight: weight.sum(1)), "computes with a parameter"),
        (with_another_forward, "replaced"),
        (lambda: Net(linear(), lambda n, y: y, linear(), linear()), "never uses extra.0.weight"),
    ],
)
def test_a_trace_that_may_miss_a_reader_is_not_trusted(make, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not permute(make())


def test_a_wrapped_forward_is_traced():
    model = Net(linear(), nn.ReLU(), linear())
    model.forward = torch.no_grad()(model.forward)
    assert permute(model) == ["last.weight"]


def test_a_hook_on_a_block_sees_the_same_tensors():
    model, seen = Net(nn.Sequential(linear(), nn.ReLU()), nn.Tanh(), linear()), []
    model.first.register_forward_hook(lambda module, args, y: seen.append(y))
    model(torch.ones(C)), permute(model), model(torch.ones(C))
    assert len(seen) == 2 and torch.equal(*seen)


class Remembering(nn.Sequential):
    def forward(self, x):
        self.calls += 1
        self.history["hidden"].append(self[0](x))
        return self[2](self[1](self.history["hidden"][-1]))


def test_what_forward_stores_keeps_its_order_and_tracing_stores_nothing():
    model = Remembering(linear(), linear(), linear())
    model.register_buffer("calls", torch.zeros(()))
    model.history = {"hidden": []}
    if torch.__version__ < "2.13":  # Older versions may refuse to assign a buffer in a trace.
        del model.calls
        model.calls = 0
    assert permute(model) == ["2.weight"]
    twin = pickle.loads(pickle.dumps(model))
    assert twin.calls == 0 and twin.history == {"hidden": []}


def test_sparse_gradients_and_buffers():
    model = nn.Sequential(nn.Embedding(8, C, sparse=True), linear(), nn.ReLU(), linear())
    model.register_buffer("edges", torch.eye(3).to_sparse())
    expected = model(torch.arange(8))
    expected.sum().backward()
    assert permute(model) == ["3.weight"]
    torch.testing.assert_close(model(torch.arange(8)), expected)


def test_a_layer_that_was_pruned_earlier_keeps_its_order():
    model = Net(linear(), nn.ReLU(), linear())
    ASP.init_model_for_pruning(model, verbosity=0, allowed_layer_names=["first"])
    ASP.compute_sparse_masks()
    ASP.reset()
    ASP.init_model_for_pruning(
        model, verbosity=0, allowed_layer_names=["last"], allow_permutation=True
    )
    ASP.compute_sparse_masks()
    assert torch.equal(model.first.weight != 0, getattr(model.first, "__weight_mma_mask"))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "squeezenet1_1"])
def test_torchvision(name):
    model = getattr(pytest.importorskip("torchvision.models"), name)()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    assert len(check(model, 2, 3, 64, 64)) > 15


def test_an_untraceable_model_is_pruned_with_a_warning():
    model = Net(linear(), lambda n, y: y if y.sum() > 0 else -y, linear())
    with pytest.warns(UserWarning, match="cannot trace"):
        ASP.prune_trained_model(model, torch.optim.SGD(model.parameters(), 0.1), True)
    assert model.last.weight.count_nonzero() == C * C // 2


def train_across_a_permutation(make, at=1):
    """Returns the names that were permuted by column."""
    torch.manual_seed(0)
    x, results = torch.randn(4, C), []
    for permuted in (False, True):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(C, 256), nn.Tanh(), nn.Linear(256, C))
        optimizer = make(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            if permuted and step == at:
                ASP.reset()
                names = permute(model, optimizer)
            optimizer.step()
        results.append(model(x))
    torch.testing.assert_close(*results)
    return names


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        lambda params: FusedAdam(params, capturable=True, master_weights=True),
        FusedMixedPrecisionLamb,
    ],
)
def test_training_goes_on_as_it_would_have(make):
    assert train_across_a_permutation(make) == ["2.weight"]


def test_state_in_blocks_stays():
    with pytest.warns(UserWarning, match="FusedAdam keeps state"):
        assert not train_across_a_permutation(lambda params: FusedAdam(params, state_bits=8))


def test_weights_with_masters_elsewhere_stay():
    model = Net(linear(), nn.ReLU(), linear())
    with pytest.warns(UserWarning, match="SGD keeps state"):
        assert not permute(model, torch.optim.SGD(copy.deepcopy(model).parameters(), 0.1))


def shard_on_a_rank():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    makers = DistributedFusedAdam, lambda params: ZeroRedundancyOptimizer(params, torch.optim.Adam)
    return [train_across_a_permutation(make) for make in makers]


def test_sharded_state_stays(two_ranks):
    assert two_ranks(shard_on_a_rank) == [[[], []]] * 2


def prune_on_a_rank():
    ASP.reset()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(linear(), nn.ReLU(), linear()))
    Permutation.set_identical_seed(dist.get_rank())
    ASP.prune_trained_model(model, torch.optim.SGD(model.parameters(), 0.1), True)
    assert_same_on_all_ranks(model.parameters())
    return Permutation.get_permutation_stats()[0]


def test_ranks_agree(two_ranks):
    assert two_ranks(prune_on_a_rank) == [["module.2.weight"]] * 2
