"""Pruning a model, training it, and resuming."""

import copy
import json
import random

import numpy
import pytest
import torch
from torch import nn

from apex.contrib.sparsity import ASP, create_mask, to_semi_structured
from apex.contrib.sparsity.permutation_lib import Permutation


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 32))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 16).to(model[0].weight)).square().sum().backward()
    return optimizer.step(lambda: 7)


def masks(model):
    return [key for key in model.state_dict() if key.endswith("_mma_mask")]


@pytest.mark.filterwarnings("error")
def test_a_pruned_model_trains_and_nothing_global_changes(real_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = mlp().to(real_device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer)

    def world():
        states = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
        cudnn = torch.backends.cudnn
        return states, random.getstate(), cudnn.benchmark, cudnn.deterministic

    before = world()
    ASP().prune_trained_model(model, optimizer, allow_permutation=True)
    assert world() == before and not list(tmp_path.iterdir())
    assert Permutation.get_permutation_stats() == (
        ["2.weight"],
        ["0.weight", "0.bias"],
        ["0.weight"],
    )
    assert train(model, optimizer) == 7 and ASP.is_sparsity_enabled()
    scheduler.step()
    for layer in model[::2]:
        mask = getattr(layer, "__weight_mma_mask")
        assert (mask.view(-1, 4).sum(1) == 2).all()
        assert not layer.weight[~mask].any() and not layer.weight.grad[~mask].any()


def test_masks_follow_the_model_and_its_checkpoint(real_device):
    model = mlp()
    assert ASP.already_init_asp_model() is False
    ASP.init_model_for_pruning(model, verbosity=0, allow_recompute_mask=True)
    assert ASP.already_init_asp_model() is True and not ASP.is_sparsity_enabled()
    model.to(real_device, torch.float64)
    x = torch.randn(3, 16).to(model[0].weight)
    dense = model(x)
    ASP.compute_sparse_masks()
    ASP.compute_sparse_masks()
    saved = copy.deepcopy(model.state_dict())
    assert saved["2.__weight_mma_mask"].sum() == saved["2.__weight_mma_pruned_p"].count_nonzero()
    ASP.restore_pruned_weights()
    torch.testing.assert_close(model(x), dense)
    assert not ASP.is_sparsity_enabled()

    ASP.reset()
    model = mlp().to(real_device)
    optimizer = torch.optim.Adam(model.parameters())
    ASP.init_model_for_pruning(model, allow_recompute_mask=True)
    ASP.init_optimizer_for_pruning(optimizer)
    model.load_state_dict(saved)
    train(model, optimizer)
    assert torch.equal(model[2].weight != 0, saved["2.__weight_mma_mask"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_which_weights_are_pruned(dtype):
    class Subclass(nn.Linear):
        pass

    layers = {
        "sub": Subclass(16, 8),
        "narrow": nn.Linear(12, 8),
        "frozen": nn.Linear(16, 8).requires_grad_(False),
        "barred": nn.Linear(16, 8),
        "volume": nn.Conv3d(16, 8, 2),
        "attention": nn.MultiheadAttention(16, 2),
        "custom": nn.Embedding(8, 16),
    }
    model, whitelist = (
        nn.ModuleDict(layers).to(dtype),
        [nn.Linear, nn.Conv3d, nn.MultiheadAttention],
    )
    ASP.init_model_for_pruning(
        model, "m4n2_2d_greedy", 0, whitelist, None, ["barred"], False, {nn.Embedding: ["weight"]}
    )
    ASP.set_permutation_saving_params(allow_permutation=False)
    ASP.compute_sparse_masks()
    owners = [key.partition(".__")[0] for key in masks(model)]
    assert owners == ["sub", "volume", "attention", "attention.out_proj", "custom"]
    assert len(whitelist) == 3 and ASP.is_sparsity_enabled()


@pytest.mark.parametrize("asked", [False, True])
def test_channels_keep_their_order_unless_asked(asked):
    model = mlp()
    before = copy.deepcopy(model)
    if asked:
        ASP.set_permutation_saving_params(allow_permutation=True)
    ASP.prune_trained_model(model, torch.optim.SGD(model.parameters(), 0.1))
    same = torch.equal(model[0].weight, before[0].weight * getattr(model[0], "__weight_mma_mask"))
    assert same == torch.equal(model[0].bias, before[0].bias) == (not asked)


def language_model(tie):
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32))
    model[2].weight = tie(model[0].weight)
    return model


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)])
def test_a_tied_embedding_stays_dense(tie):
    model = language_model(tie)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ASP.prune_trained_model(model, optimizer)
    model(torch.arange(32)).square().mean().backward()
    optimizer.step()
    assert model[0].weight.all() and model[1].weight.count_nonzero() == 128
    assert ASP.is_sparsity_enabled()


def test_a_tied_head_that_was_pruned_on_request_resumes():
    model = language_model(lambda weight: weight)
    ASP.init_model_for_pruning(model, allowed_layer_names=["1", "2"])
    ASP.compute_sparse_masks()
    saved = model.state_dict()
    ASP.reset()
    model = language_model(lambda weight: weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ASP.init_model_for_pruning(model)
    ASP.init_optimizer_for_pruning(optimizer)
    model.load_state_dict(saved)
    model(torch.arange(32)).square().mean().backward()
    optimizer.step()
    assert model[2].weight.count_nonzero() == 256


def test_misuse_changes_nothing():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(AssertionError, match="first"):
        ASP.init_optimizer_for_pruning(optimizer)
    for name, bad in (
        ("whitelist", [nn.ReLU]),
        ("whitelist", ["Linear"]),
        ("mask_calculator", "m9"),
        ("mask_calculator", "mn_1d_best"),
        ("mask_calculator", 3),
    ):
        with pytest.raises(ValueError, match=f"{name} has|must be"):
            ASP.init_model_for_pruning(model, **{name: bad})
    with pytest.raises((RuntimeError, ValueError), match="uninitialized"):
        ASP.init_model_for_pruning(nn.Sequential(model, nn.LazyLinear(8)))
    assert not masks(model)
    ASP.prune_trained_model(model, optimizer)
    for call in (
        lambda: ASP.init_model_for_pruning(model),
        lambda: ASP.init_optimizer_for_pruning(optimizer),
        ASP.compute_sparse_masks,
        ASP.restore_pruned_weights,
    ):
        with pytest.raises(AssertionError):
            call()
    getattr(model[0], "__weight_mma_mask").fill_(True)
    with pytest.raises(AssertionError, match="some masks"):
        ASP.is_sparsity_enabled()


@pytest.mark.parametrize("result", [None, torch.ones(16), torch.zeros(32, 16)])
def test_a_mask_of_the_wrong_shape_prunes_nothing(result):
    model = mlp()
    ASP.init_model_for_pruning(model, lambda weight: result, allow_permutation=False)
    with pytest.raises(ValueError, match="mask_calculator must return"):
        ASP.compute_sparse_masks()
    assert model[0].weight.all() and not ASP.is_sparsity_enabled()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_is_not_pruned_is_reported(capsys):
    model = mlp()
    nn.utils.weight_norm(model[0])
    ASP.init_model_for_pruning(model, verbosity=1)
    assert "Skipping 0.weight" in capsys.readouterr().out
    ASP.reset()
    with pytest.warns(UserWarning, match="no weight"):
        ASP.init_model_for_pruning(mlp(), verbosity=0, allowed_layer_names=["module.0"])


def test_a_calculator_and_the_saved_graph(tmp_path):
    model = mlp()
    ASP.init_model_for_pruning(model, lambda weight: weight > 0, allowed_layer_names=["0"])
    ASP.set_permutation_saving_params(True, True, tmp_path)
    ASP.compute_sparse_masks()
    assert model[0].weight.min() == 0 > model[2].weight.min()
    assert json.loads(next(tmp_path.iterdir()).read_text())


@pytest.mark.skipif(not hasattr(torch.sparse, "to_sparse_semi_structured"), reason="too old")
def test_semi_structured_weights(real_device):
    model = nn.Sequential(*mlp(128), nn.Linear(32, 8)).to(real_device)
    assert to_semi_structured(model) == []
    for layer in model[0], model[2], model[3]:
        layer.weight.data *= create_mask(layer.weight)
    with pytest.raises(ValueError, match="'0' must be float16"):
        to_semi_structured(model)
    if real_device.type == "cuda":
        x = torch.randn(64, 128, device=real_device)
        expected = model(x)
        assert to_semi_structured(model.half()) == ["0", "2"]
        assert isinstance(model[0].weight, torch.sparse.SparseSemiStructuredTensor)
        with torch.no_grad():
            torch.testing.assert_close(model(x.half()).float(), expected, atol=3e-3, rtol=0)
        assert to_semi_structured(model) == []


def test_the_gradients_of_master_weights_are_masked():
    fp16_utils = pytest.importorskip("apex.fp16_utils")
    model = mlp().bfloat16()
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = fp16_utils.FP16_Optimizer(inner, verbose=False)
    ASP.prune_trained_model(model, optimizer)
    pruned = model[0].weight == 0
    optimizer.backward(model(torch.ones(2, 16).bfloat16()).square().sum())
    optimizer.step()
    momentum = inner.state[optimizer.fp32_from_fp16_groups[0][0]]["momentum_buffer"]
    assert momentum.any() and not momentum[pruned].any()
