"""NeMo's own subclass of `DistributedFusedAdam`, from its wheel, driven as NeMo drives it."""

import ast
import contextlib
import importlib.util
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.clients.test_clients import needs
from tests.parallel.ranks import Ranks, assert_same_on_all_ranks
from tests.sharded import training

pytestmark = [pytest.mark.slow, pytest.mark.no_launch]


def nemo_folder():
    return Path(metadata.distribution("nemo-toolkit").locate_file("nemo"))


def test_every_name_that_nemo_imports_is_there():
    needs("nemo-toolkit")
    texts = (path.read_text("utf-8") for path in nemo_folder().rglob("*.py"))
    statements = [
        node
        for text in texts
        if "apex" in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, (ast.Import, ast.ImportFrom))
        and (getattr(node, "module", None) or node.names[0].name).split(".")[0] == "apex"
    ]
    assert len(statements) > 5
    exec(compile(ast.Module(statements, []), "nemo", "exec"), {})


def subclass():
    """By its file, since its package needs all of NeMo's dependencies. FP8 is left out."""
    import nemo.utils

    path = nemo_folder() / "core" / "optim" / "distributed_adam.py"
    spec = importlib.util.spec_from_file_location("distributed_adam", path)
    module = importlib.util.module_from_spec(spec)
    with contextlib.ExitStack() as patches:
        if "te_version" in path.read_text("utf-8"):
            utilities = importlib.import_module(f"{nemo.utils.__name__}.te_utils")
            patches.enter_context(mock.patch.object(utilities, "te_version", lambda: (0, 0)))
        spec.loader.exec_module(module)
    return module.MegatronDistributedFusedAdam


def _train(device, dtype, options):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = training.model_on(device, dtype)
    params = list(model.parameters())
    exact = training.Exact(params, options=[{}, training.groups(model)[1]] * 3)
    options = {**training.RULE, **options, "process_group": dist.group.WORLD}
    optimizer = subclass()(training.groups(model), contiguous_grad_buffer=True, **options)
    params[5]._with_fp32_optimizer = params[1]._disable_overlap_grad_sync = True
    for expert in reversed(model.experts):
        optimizer.init_params_bucket(expert.parameters())
    optimizer.init_params(reversed(params))
    optimizer.init_param_buffer()
    losses = []
    for step in range(30):
        optimizer.zero_grad()
        # What is summed in the buffer is checked against autograd's own gradients.
        local = [torch.zeros_like(param, dtype=torch.float32) for param in params]
        for micro in range(2):
            x = training.batch(step % 2, micro, rank).to(device, dtype)
            loss = model(x, 0) + model(x, 1)
            for total, grad in zip(local, torch.autograd.grad(loss, params, retain_graph=True)):
                total += grad
            with contextlib.nullcontext() if micro else optimizer.no_sync(greedy_grad_copy=True):
                loss.backward()
        losses.append(loss.item())
        optimizer._finish_bucket_grad_sync()
        for grad in (params[1].main_grad, local[1]):  # As NeMo edits those of its norms.
            grad.mul_(2)
        for total in local:
            dist.all_reduce(total)
        grads = [total / size for total in local]
        norm = training.norm_of(grads[:4])
        assert optimizer.grad_norm(parameters=params[:4], force=True).item() == pytest.approx(norm)
        optimizer.clip_grad_norm(0.5)
        optimizer.step()
        optimizer._try_start_bucket_param_sync(params)
        exact.step([grad * min(1, 0.5 / (norm + 1e-6)) for grad in grads])
        if step == 10:
            optimizer.load_state_dict(optimizer.state_dict())
    masters = dict(zip(optimizer.parameters(), training.masters(optimizer.state_dict())))
    exact.check([masters[param] for param in params], atol=2e-5)
    exact.check(params, atol=2e-5)
    assert_same_on_all_ranks([param.float() for param in params])
    assert losses[-1] < losses[1] / 3


def test_nemo_trains_with_its_subclass(real_device, tmp_path_factory):
    needs("nemo-toolkit")
    needs("megatron-core")
    lean = {**training.LEAN, "param_sync_dtype": "bf16", "overlap_param_sync": True}
    ranks = Ranks(2, "gloo", tmp_path_factory)
    try:
        ranks(_train, real_device, torch.float32, {})
        ranks(_train, real_device, torch.bfloat16, lean)
        ranks(_train, real_device, torch.bfloat16, {**lean, "disable_distributed_parameters": True})
    finally:
        ranks.stop()
