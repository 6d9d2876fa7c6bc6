"""Packing and memory plans on two ranks whose batches and free memory differ."""

import copy
import importlib.util
import os

import pytest
import torch
from torch import distributed as dist

import apex
from apex._core import gpu, modes
from tests.models import replaying
from tests.models.architectures import build
from tests.models.packed import needs_packing, real_batch
from tests.support import emulator
from tests.support.processes import spawn

pytest.importorskip("transformers")
pytestmark = [needs_packing, pytest.mark.emulated]


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, [model.model.norm, model.lm_head], model):
        fully_shard(module, mesh=mesh)
    return model


def zero(stage):
    def wrap(model):
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        config.update(zero_allow_untested_optimizer=True, gradient_clipping=0)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    return wrap


WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp2": shard,
    "zero2": zero(2),
    "zero3": zero(3),
}


def batch_of(rank, step):
    """In the third step one rank has no padding, and in the fourth it has labels there."""
    lengths = (7, 7) if (rank, step) == (1, 2) else (9 + step, 3 + rank, 5)
    batch = real_batch("right", "cpu", lengths)
    return {**batch, "labels": batch["input_ids"]} if (rank, step) == (1, 3) else batch


def join(rank, path):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    gpu.opened[emulator.CPU_INDEX], modes.on_nvidia_gpu = emulator.GPU, lambda tensor: True
    replaying.Card(pytest.MonkeyPatch(), room=2**40 * rank)


def run_rank(rank, path, name):
    join(rank, path)
    inner = build("llama", "cpu")
    plain = copy.deepcopy(inner)
    inner.gradient_checkpointing_enable({"use_reentrant": name == "zero3"})
    report = apex.fuse(inner, loss=True)
    model, is_zero = WRAPPERS[name](inner), name.startswith("zero")
    for step in range(5):
        plain.zero_grad()
        (sum(plain(**batch_of(each, step)).loss for each in range(2)) / 2).backward()
        loss = model(**batch_of(rank, step)).loss
        model.backward(loss) if is_zero else loss.backward()
        for ours, theirs in zip(inner.parameters(), plain.parameters()):
            if is_zero:
                grad = importlib.import_module("deepspeed.utils").safe_get_full_grad(ours)
            else:
                grad = getattr(ours.grad, "full_tensor", ours.grad.clone)()
            torch.testing.assert_close(grad, theirs.grad, rtol=1e-3, atol=1e-4)
        model.step() if is_zero else model.zero_grad()
    if name != "zero3":  # Its hooks inside the layers leave them to the user's checkpointing.
        assert report.calls("unpad").fused >= 4, str(report)
        assert bool(report.calls("memory").fused) == bool(rank), str(report)
    dist.barrier()


@pytest.mark.parametrize("name", WRAPPERS)
def test_two_ranks(tmp_path, name):
    if name.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    spawn(run_rank, (str(tmp_path / "store"), name), nprocs=2)


def later_layer_on_rank(rank, path, name):
    """The last batch would suit the first layer, and not the second."""
    join(rank, path)
    if name == "gpt_oss":
        plain, last = build(name, "cpu"), real_batch("right", "cpu", (16, 12))
        last["attention_mask"][0, 6:12], last["labels"][0, 6:13] = 0, -100
    else:
        widths = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        plain = build(name, "cpu", layer_types=["full_attention", "linear_attention"], **widths)
        last = real_batch("left", "cpu")
    twins = plain, copy.deepcopy(plain)
    report = apex.fuse(twins[1], loss=True)
    for model in map(shard, twins):
        for batch in (batch_of(rank, 0), batch_of(rank, 1), last, last):
            model(**batch).loss.backward()
    found = [[weight.grad.full_tensor() for weight in model.parameters()] for model in twins]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert report.calls("unpad").fused == (2 if name == "gpt_oss" else 4), str(report)
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_text"])
def test_no_later_layer_declines_under_fsdp2(tmp_path, name):
    spawn(later_layer_on_rank, (str(tmp_path / "store"), name), nprocs=2)


def score_on_rank(rank, path):
    """From the third step on the loss needs the entropy's gradient, and TRL then takes over."""
    from trl.trainer.utils import add_fused_lm_head

    join(rank, path)
    plain, fused = twins = [build("llama", "cpu") for _ in range(2)]
    for model in twins:
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    report = apex.fuse(fused, loss=True)
    shard(plain), shard(fused)
    for step in range(5):
        found = []
        for model in twins:
            model.zero_grad()
            batch = real_batch("right", "cpu", (9 + step, 3 + rank, 5))
            output = model(**batch, fused_lm_head=True)
            (output.log_probs.sum() + (output.entropy.sum() if step > 1 else 0)).backward()
            found.append([weight.grad.full_tensor() for weight in model.parameters()])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert report.calls("loss without logits").fused == 3, str(report)
    assert report.calls("unpad").fused >= 4, str(report)
    dist.barrier()


@pytest.mark.slow
def test_trls_scores_under_fsdp2(tmp_path):
    pytest.importorskip("trl")
    spawn(score_on_rank, (str(tmp_path / "store"),), nprocs=2)
