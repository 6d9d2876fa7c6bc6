"""The parts of `apex.transformer` that trainers import, beside its kernels."""

import logging
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.transformer import log_util, parallel_state, tensor_parallel, utils
from apex.transformer.layers import FastLayerNorm, FusedLayerNorm, MixedFusedLayerNorm
from apex.transformer.pipeline_parallel import utils as pipeline
from apex.transformer.pipeline_parallel.schedules import common


def _members(group):
    ranks = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, dist.get_rank(), group)
    return ranks


def _groups(slices, stages):
    environment, state = dict(os.environ), parallel_state
    with pytest.raises(AssertionError, match="no groups yet"):
        state.get_data_parallel_rank()
    with pytest.raises(RuntimeError, match="must divide"):
        state.initialize_model_parallel(3)
    state.initialize_model_parallel(slices, stages, 2)
    with pytest.raises(AssertionError, match="once"):
        state.initialize_model_parallel()
    kinds = ["tensor_model_", "pipeline_model_", "data_", "model_"]
    found = [_members(getattr(state, f"get_{kind}parallel_group")()) for kind in kinds]
    assert state.get_tensor_model_parallel_src_rank() == found[0][0]
    assert state.get_data_parallel_rank() == found[2].index(dist.get_rank())
    first, last = (dist.get_rank() == found[1][at] for at in (0, -1))
    assert (state.is_pipeline_first_stage(), state.is_pipeline_last_stage()) == (first, False)
    state.set_virtual_pipeline_model_parallel_rank(1)
    assert (state.is_pipeline_first_stage(), state.is_pipeline_last_stage()) == (False, last)
    assert state.is_pipeline_first_stage(ignore_virtual=True) == first
    state.set_tensor_model_parallel_world_size(7)
    assert state.get_tensor_model_parallel_world_size() == 7
    state.destroy_model_parallel()
    assert not state.model_parallel_is_initialized() and dict(os.environ) == environment
    return found


@pytest.mark.parametrize(
    ("slices", "stages", "of_the_last_rank"),
    [
        (2, 1, [[2, 3], [3], [1, 3], [2, 3]]),
        (1, 2, [[3], [1, 3], [2, 3], [1, 3]]),
        (2, 2, [[2, 3], [1, 3], [3], [0, 1, 2, 3]]),
    ],
)
def test_groups(four_ranks, slices, stages, of_the_last_rank):
    assert four_ranks(_groups, slices, stages)[3] == of_the_last_rank


def _mappings():
    parallel_state.initialize_model_parallel(8)  # It is capped at the two ranks.
    rank, base = dist.get_rank(), torch.arange(8.0).view(2, 4)

    def joined(x, dim):
        return torch.cat([x, 2 * x], dim)

    # Rank r has (r + 1) * base as its input, and (r + 1) * ones as the gradient of its output.
    own, ones = (rank + 1) * base, torch.ones(2, 4)
    for name, output, grad in [
        ("copy_to_tensor_model", own, 3 * ones),
        ("reduce_from_tensor_model", 3 * base, (rank + 1) * ones),
        ("scatter_to_tensor_model", own.chunk(2, 1)[rank], joined(ones[:, :2], 1)),
        ("gather_from_tensor_model", joined(base, 1), (rank + 1) * ones),
        ("scatter_to_sequence", own.chunk(2)[rank], joined(ones[:1], 0)),
    ]:
        x = own.clone().requires_grad_()
        y = getattr(tensor_parallel, f"{name}_parallel_region")(x)
        y.backward(torch.full_like(y, rank + 1))
        torch.testing.assert_close((x.detach(), y.detach(), x.grad), (own, output, grad))
    parallel_state.destroy_model_parallel()


def test_mappings(two_ranks):
    two_ranks(_mappings)


@pytest.fixture
def calculator(monkeypatch):
    monkeypatch.setattr(pipeline, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)


def test_a_ramp(calculator):
    pipeline.setup_microbatch_calculator(0, ["8", "4", "100"], 16, 4, 2)
    sizes = []
    for consumed in (0, 49, 50, 99, 100, 5000):
        pipeline.update_num_microbatches(consumed, consistency_check=False)
        sizes.append(pipeline.get_current_global_batch_size())
    assert sizes == [8, 8, 12, 12, 16, 16]
    assert (pipeline.get_num_microbatches(), pipeline.get_micro_batch_size()) == (2, 4)
    with pytest.raises(AssertionError, match="multiple of 8"):
        pipeline.update_num_microbatches(50)
    with pytest.raises(AssertionError, match="already"):
        pipeline.setup_microbatch_calculator(0, None, 16, 4, 2)


@pytest.mark.parametrize("ramp", [None, (16, 4, 100), (8, 4, 0)])
def test_a_constant_size_is_set_silently(calculator, ramp):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pipeline._reconfigure_microbatch_calculator(0, ramp, 16, 2, 2)
    pipeline.update_num_microbatches(0)
    assert pipeline._GLOBAL_NUM_MICROBATCHES_CALCULATOR.get() == 4


@pytest.mark.parametrize("kind", [FastLayerNorm, FusedLayerNorm, MixedFusedLayerNorm])
def test_layer_norms_carry_the_mark(kind):
    layer, x = kind(8, sequence_parallel_enabled=True), torch.randn(3, 8)
    assert all(holder.sequence_parallel_enabled for holder in (layer, layer.weight, layer.bias))
    assert hasattr(kind(8).weight, "sequence_parallel_enabled") == (kind is not MixedFusedLayerNorm)
    torch.testing.assert_close(layer(x), nn.functional.layer_norm(x, (8,)))


def test_attributes_of_tensors():
    marked, other = torch.ones(1), torch.ones(1)
    tensor_parallel.set_tensor_model_parallel_attributes(marked, True, 0, 2)
    for tensor in (marked, other):
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(tensor)
    assert list(vars(other).values()) == [False, -1, 1]
    tensor_parallel.copy_tensor_model_parallel_attributes(other, marked)
    assert vars(other) == {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 2}
    with pytest.raises(AssertionError, match="must not be marked"):
        tensor_parallel.set_tensor_model_parallel_attributes(other, True, 0, 2)


def test_small_helpers(monkeypatch):
    assert utils.divide(12, 4) == 3
    with pytest.raises(AssertionError, match="multiple"):
        utils.divide(12, 5)
    assert common._calc_number_of_params(common.listify_model(nn.Linear(2, 3))) == 9
    monkeypatch.setattr(logging.getLogger("apex"), "level", logging.NOTSET)
    log_util.set_logging_level(logging.ERROR)
    logger = log_util.get_transformer_logger("apex.transformer.utils")
    assert (logger.name, logger.getEffectiveLevel()) == ("apex.transformer", logging.ERROR)


@pytest.mark.parametrize(
    "statement",
    [
        "from apex.transformer.tensor_parallel import ColumnParallelLinear",
        "from apex.transformer.tensor_parallel.layers import RowParallelLinear",
        "from apex.transformer.pipeline_parallel.schedules.common import build_model",
        "import apex.transformer.pipeline_parallel.p2p_communication",
        "from apex.transformer import testing",
    ],
)
def test_the_rest_is_left_to_megatron(statement):
    with pytest.raises(ImportError, match="Megatron Core"):
        exec(statement, {})
