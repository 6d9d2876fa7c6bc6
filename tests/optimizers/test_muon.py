"""Muon, beside an fp64 run and beside PyTorch's."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._optimizers import muon, newton_schulz
from apex.optimizers import FusedAdam, FusedMuon, FusedSGD
from tests.optimizers.oracle import assert_same, give_grads, make_params, train
from tests.optimizers.test_checkpoints import through_a_file
from tests.optimizers.test_lean import error, weight_of

BF16 = torch.bfloat16
COEFFICIENTS = (3.4445, -4.775, 2.0315)
# Wide, tall and square; with a twin, so that there is a batch; and a convolution.
MATRICES = [(24, 200), (72, 16), (32, 32), (24, 200)]
SHAPES = [*MATRICES, (8, 4, 3, 3)]
needs_torch_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="from PyTorch 2.9")


def exactly_orthogonalized(matrix, steps=5):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(steps):
        values = sum(factor * values**power for factor, power in zip(COEFFICIENTS, (1, 3, 5)))
    return left * values @ right


def exact_move(shapes, dtype, steps, nesterov=True, adjust_lr_fn=None, ns_steps=5, clip=None):
    starts = make_params("cpu", dtype, shapes)
    weights = [start.detach().double().clone() for start in starts]
    buffers = [torch.zeros_like(weight) for weight in weights]
    for seed in range(steps):
        give_grads(starts, seed)
        grads = [start.grad.double() for start in starts]
        factor = min(1, clip / math.sqrt(sum(g.square().sum() for g in grads))) if clip else 1
        for weight, buffer, grad in zip(weights, buffers, grads):
            buffer.mul_(0.95).add_(0.05 * factor * grad)
            direction = (0.95 * buffer + 0.05 * factor * grad if nesterov else buffer).flatten(1)
            rows, cols = direction.shape
            rate = {
                None: max(1, rows / cols) ** 0.5,
                "match_rms_adamw": 0.2 * max(rows, cols) ** 0.5,
                "spectral_unclamped": (rows / cols) ** 0.5,
            }[adjust_lr_fn]
            update = exactly_orthogonalized(direction, ns_steps).view_as(weight)
            weight -= 0.02 * (rate * update + 0.1 * weight)
    return [weight - start.detach() for weight, start in zip(weights, starts)]


def errors(kind, params, expected, steps, **options):
    starts = [param.detach().double().clone() for param in params]
    optimizer = kind([{"params": params, "stacked": False}], lr=0.02, **options)
    train(optimizer, range(steps))
    wide = [p.detach() if p.element_size() > 2 else weight_of(optimizer, p) for p in params]
    return [error(now - start, move) for now, start, move in zip(wide, starts, expected)]


def tolerance(device):
    return 0.01 if device.type == "cuda" else 1e-4  # A GPU's products are fp16.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "spectral_unclamped", "ns_steps": 7},
        {"ns_steps": 0},
    ],
    ids=str,
)
def test_steps_follow_fp64(options, device):
    expected = exact_move(SHAPES, torch.float32, 3, **options)
    params = make_params(device, shapes=SHAPES)
    assert max(errors(FusedMuon, params, expected, 3, **options)) < tolerance(device)


@pytest.mark.parametrize(
    ("dtype", "options", "limit"),
    [
        (BF16, {"master_weights": True, "max_grad_norm": 1.0, "capturable": True}, 0.01),
        (BF16, {"remainder_bits": 8, "state_bits": 16, "stochastic_rounding": True}, 0.02),
    ],
    ids=str,
)
def test_16_bit_weights_follow_fp64(dtype, options, limit, device):
    expected = exact_move(SHAPES, dtype, 3, clip=options.get("max_grad_norm"))
    assert (
        max(errors(FusedMuon, make_params(device, dtype, SHAPES), expected, 3, **options)) < limit
    )


@pytest.mark.parametrize("shape", [(3, 8, 24), (2, 2, 24, 8)], ids=str)
@pytest.mark.parametrize("at_once", [1, 2**20])
def test_each_matrix_of_a_stack_gets_its_own_update(shape, at_once, device, monkeypatch):
    monkeypatch.setattr(muon, "BATCH_ELEMENTS", at_once)
    params = [torch.zeros(shape, device=device) for _ in range(2)]
    give_grads(params, 0)
    for param in params:  # One expert had hardly any tokens, and one had none.
        param.grad.flatten(0, -3)[0] *= 1e-6
        param.grad.flatten(0, -3)[1] = 0
    FusedMuon([{"params": params, "stacked": True}], lr=1.0).step()
    rate = max(1, shape[-2] / shape[-1]) ** 0.5
    for param in params:
        for found, grad in zip(param.flatten(0, -3).cpu(), param.grad.flatten(0, -3).cpu()):
            expected = -rate * exactly_orthogonalized(grad)
            torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance(device))


def test_a_checkpoint_does_not_decide_what_is_a_stack():
    params = make_params("cpu", shapes=[(2, 4, 4)])
    source, target = (FusedMuon([{"params": params, "stacked": it}]) for it in (False, True))
    train(source, [0])
    target.load_state_dict(source.state_dict())
    assert target.param_groups[0]["stacked"]
    assert "stacked" not in source.state_dict()["param_groups"][0], "older folders lack the key"


def test_fp64_stays_fp64(real_device, request):
    request.node.runs_kernels = False
    params = make_params(real_device, torch.float64, SHAPES)
    assert max(errors(FusedMuon, params, exact_move(SHAPES, torch.float64, 2), 2)) < 1e-10


@given(data=st.data())
def test_any_shapes_layouts_and_batch_sizes(device, data):
    sides = st.lists(st.integers(1, 9), min_size=2, max_size=4).map(tuple)
    shapes = data.draw(st.lists(sides, min_size=1, max_size=2)) * 3
    params = make_params(device, shapes=shapes)
    for param in params:
        order = data.draw(st.permutations(range(param.dim())))
        back = [order.index(dim) for dim in range(param.dim())]
        param.data = param.data.permute(order).contiguous().permute(back)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "BATCH_ELEMENTS", data.draw(st.sampled_from([1, 100, 2**20])))
        off = errors(FusedMuon, params, exact_move(shapes, torch.float32, 2), 2)
    assert max(off) < 5 * tolerance(device)


@pytest.mark.parametrize("size", [0.0, 1e-5, 1e8])
def test_gradients_of_any_size_and_empty_weights(size, device):
    param, empty = torch.zeros(16, 64, device=device), torch.zeros(0, 4, device=device)
    give_grads([param, empty], 0, size)
    with torch.autocast(device.type, dtype=BF16):
        FusedMuon([param, empty], lr=1.0).step()
    expected = -exactly_orthogonalized(param.grad.cpu())
    torch.testing.assert_close(param.cpu().double(), expected, rtol=0, atol=tolerance(device))


def test_what_new_memory_holds_does_not_matter(monkeypatch):
    def spoiled(like, shape, **options):
        return like.new_full(shape, float("nan"), **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled)
    shapes = [(2, 3), (1, 1)]
    expected = exact_move(shapes, torch.float32, 1)
    off = errors(FusedMuon, make_params("cpu", shapes=shapes), expected, 1)
    assert all(each < 1e-4 for each in off)


SPECTRA = {
    "even": torch.ones(48),
    "power law": 1 / torch.arange(1, 49.0),
    "five decades": torch.logspace(0, -5, 48),
    "rank 4": (torch.arange(48) < 4) + 1e-3,
}


@needs_torch_muon
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(48, 192), (192, 48), (48, 48)], ids=str)
def test_fp16_products_are_closer_to_fp64_than_pytorch_is(
    shape, spectrum, real_device, monkeypatch
):
    monkeypatch.setattr(muon, "_dtype", lambda param: torch.float16)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    grad = left * SPECTRA[spectrum] @ right
    expected = -(max(1, shape[0] / shape[1]) ** 0.5) * exactly_orthogonalized(grad)
    off = []
    for kind in (FusedMuon, torch.optim.Muon):
        param = torch.zeros(shape, device=real_device)
        param.grad = grad.to(real_device)
        kind([param], lr=1.0).step()
        off.append(error(param, expected))
    assert off[0] < off[1] / 2


def test_every_number_of_steps_is_taken():
    assert [list(newton_schulz._runs(steps)) for steps in (0, 1, 5, 6)] == [
        [],
        [1],
        [2, 3],
        [2, 3, 1],
    ]


@needs_torch_muon
def test_pytorch_s_run_goes_on_here_and_back(device):
    params = make_params(device, shapes=MATRICES)
    starts = [param.detach().clone() for param in params]
    theirs, ours = torch.optim.Muon(params, lr=0.02), FusedMuon(params, momentum=0.5)
    train(theirs, range(2))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(ours, range(2, 4))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    train(theirs, range(4, 6))
    for param, start, move in zip(params, starts, exact_move(MATRICES, torch.float32, 6)):
        assert error(param.detach() - start, move) < 0.03


def mixed(device, dtype=torch.float32, **options):
    params = make_params(device, dtype, [(16, 48), (64, 64), (7,)])
    others = {"params": params[1:], "use_muon": False, "lr": 0.01}
    return params, FusedMuon([{"params": params[:1]}, others], **options)


def test_other_groups_take_adamw(device):
    (params, ours), (expected, _) = mixed(device), mixed(device)
    theirs = torch.optim.AdamW(expected[1:], lr=0.01, weight_decay=0.1)
    for seed in range(3):
        give_grads(params, seed), give_grads(expected, seed)
        ours.step(), theirs.step()
    torch.testing.assert_close(params[1:], expected[1:])


@pytest.mark.parametrize(
    "options", [{}, {"state_bits": 8, "remainder_bits": 8, "stochastic_rounding": True}], ids=str
)
def test_resume_is_bit_exact(options, device):
    (params, original), (again, resumed) = (mixed(device, BF16, **options) for _ in range(2))
    train(original, range(2))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    for param, weight in zip(again, params):
        param.data.copy_(weight.detach())
    unpickled = pickle.loads(pickle.dumps(original))
    for optimizer in (original, resumed, unpickled):
        train(optimizer, [2])
    assert_same([again, resumed.state_dict()], [params, original.state_dict()])
    assert_same(unpickled.state_dict(), original.state_dict())


def test_an_overflow_is_skipped_on_the_device(device):
    params, optimizer = mixed(device, capturable=True)
    train(optimizer, [0])
    before = copy.deepcopy([params, optimizer.state_dict()])
    give_grads(params, 1, float("inf"))
    optimizer.grad_scale = optimizer.found_inf = torch.ones((), device=device)
    optimizer.step()
    assert_same([params, optimizer.state_dict()], before)


@pytest.mark.parametrize("steps", [0, 1])
def test_other_rules_checkpoints_are_refused(steps):
    params = make_params("cpu", shapes=MATRICES)
    ours, others = FusedMuon(params), [FusedSGD(params, 0.1, 0.9), FusedAdam(params)]
    others.append(FusedMuon([{"params": params, "use_muon": False}]))
    for optimizer in (ours, *others):
        train(optimizer, range(steps))
    for other in others:
        for source, target in ((ours, other), (other, ours)):
            with pytest.raises(ValueError, match="another optimizer's"):
                target.load_state_dict(source.state_dict())


@needs_torch_muon
def test_an_adamw_group_loads_adamw_but_not_an_l2_penalty():
    params = make_params("cpu")
    ours = FusedMuon([{"params": params, "use_muon": False}])
    ours.load_state_dict(torch.optim.AdamW(params, weight_decay=0.5).state_dict())
    with pytest.raises(ValueError, match="decoupled_weight_decay=False"):
        ours.load_state_dict(torch.optim.Adam(params, weight_decay=0.25).state_dict())
    assert ours.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "use_muon=False"),
        ((2, 4, 4), {}, "stacked=True for experts"),
        ((4, 4), {"ns_steps": 100}, "ns_steps"),
        ((4, 4), {"ns_coefficients": (1, 2)}, "three numbers"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        ((4, 4), {"lr": -1}, "lr must not be negative"),
    ],
)
def test_bad_arguments_raise(shape, options, message):
    with pytest.raises(ValueError, match=message):
        FusedMuon([torch.ones(shape)], **options)


def test_the_workspace_is_bounded_and_a_graph_replays(cuda, monkeypatch):
    monkeypatch.setattr(muon, "BATCH_ELEMENTS", 2**19)
    expected, params = (make_params(cuda, shapes=[(512, 512)] * 16) for _ in range(2))
    train(FusedMuon(expected), [0] * 3)
    optimizer = FusedMuon(params)
    train(optimizer, [0])
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 15 * 2**19
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    assert_same(params, expected)
