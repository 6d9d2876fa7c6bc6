"""`DistributedFusedAdam` in one process, which has no process group."""

import copy
import io
import os
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import amp, fp16_utils
from apex._core import compat
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.parallel.LARC import LARC
from tests.sharded import format1
from tests.sharded.training import (
    BF16,
    F16,
    F32,
    F64,
    LEAN,
    TINY_BUCKETS,
    Exact,
    adam,
    assert_same,
    backward,
    copies,
    gradients,
    lamb,
    make_params,
    masters,
    norm_of,
    scaler_on,
    train,
)
from tests.support.numerics import transposed

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
CPU = torch.device("cpu")
BUFFERS = {"contiguous_grad_buffer": True, "contiguous_param_buffer": True}
buffer_or_not = pytest.mark.parametrize("contiguous", [False, True])

# The parameters' dtype, options, and how far the weights may be from exact beyond one rounding.
FORMS = {
    "fp32": (F32, {}, 2e-6),
    "bf16": (BF16, {}, 2e-6),
    "fp16 in buffers": (F16, {"grad_sync_dtype": F16, "param_sync_dtype": F16, **BUFFERS}, 2e-6),
    "remainders": (BF16, {**LEAN, **BUFFERS}, 2e-6),
    "remainders, fp32": (F32, LEAN, 1e-2),
    "fp64": (F64, {}, 2e-6),
    "no masters": (BF16, {"store_params": False}, 5e-2),
    "bf16 state": (BF16, {"dtype": BF16}, 3e-2),
    "sent as fp16": (F32, {"param_sync_dtype": F16}, 2e-3),
    "sent as int32": (F32, {"param_sync_dtype": torch.int32, **BUFFERS}, 2e-6),
    "scaled fp16": (F32, {"dtype": F16, "with_scaled_states": True}, 6e-3),
    "scaled bf16": (F32, {"dtype": BF16, "with_scaled_states": True}, 5e-2),
    "capturable": (F32, {"capturable": True}, 2e-6),
}


@pytest.mark.parametrize("form", FORMS)
def test_follows_the_rule_and_resumes(real_device, form):
    dtype, options, atol = FORMS[form]
    params = make_params(real_device, dtype)
    optimizer, exact = adam(params, **options, **TINY_BUCKETS), Exact(params)
    for seed in range(3):
        train(optimizer, params, [seed])
        exact.step(gradients(params, seed))
    exact.check(params, atol)
    saved = optimizer.state_dict()
    exact.check(masters(saved), 2e-6 if "remainders" in form or "sent" in form else atol)

    others = copies(params) if form == "no masters" else map(torch.zeros_like, params)
    others = list(map(nn.Parameter, others))
    resumed = adam(others, **options, lr=5.0)
    resumed.load_state_dict(saved)
    assert saved["format"] == 2
    train(optimizer, params, [3])
    train(resumed, others, [3])
    torch.testing.assert_close(others, params, rtol=0, atol=atol if "scaled" in form else 0)


@pytest.mark.parametrize("form", ["fp32", "bf16", "remainders"])
def test_kernels_clip_and_update(kernel_device, form):
    dtype, options, _ = FORMS[form]
    params = make_params(kernel_device, dtype)
    optimizer, exact = adam(params, **options), Exact(params)
    for seed in range(2):
        backward(params, gradients(params, seed))
        norm = exact.step(gradients(params, seed), max_norm=0.5)
        assert optimizer.clip_grad_norm(0.5).item() == pytest.approx(norm)
        optimizer.step()
    exact.check(masters(optimizer.state_dict()))


@given(
    shapes=st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=4),
    dtypes=st.lists(st.sampled_from([F32, BF16, F64]), min_size=4, max_size=4),
    cap=st.sampled_from([1e-9, 1e-3, 100]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shapes_strides_and_dtypes(shapes, dtypes, cap, switches):
    contiguous, transpose, coupled = switches
    values = [param.to(dtype) for param, dtype in zip(make_params(CPU, shapes=shapes), dtypes)]
    params = [nn.Parameter(transposed(v) if transpose and v.dim() else v.detach()) for v in values]
    options = {"contiguous_grad_buffer": contiguous, "adam_w_mode": not coupled}
    optimizer, exact = adam(params, bucket_cap_mb=cap, **options), Exact(params, coupled=coupled)
    for seed in range(2):
        train(optimizer, params, [seed])
        exact.step(gradients(params, seed))
        optimizer.load_state_dict(optimizer.state_dict())
    exact.check(params)


def test_an_integer_dtype_carries_leading_bytes():
    params = make_params(CPU)
    optimizer = adam(params, param_sync_dtype=torch.int16)
    train(optimizer, params, range(2))
    expected = [master.view(torch.int32) & -0x10000 for master in masters(optimizer.state_dict())]
    assert_same([param.detach().view(torch.int32) for param in params], expected)
    assert not torch.equal(params[1], masters(optimizer.state_dict())[1])


def test_remainders_round_ties_away_from_zero():
    param = nn.Parameter(torch.zeros(2, dtype=BF16))
    optimizer = adam([param], **LEAN)
    saved = optimizer.state_dict()
    saved["state"][0]["param"] = tie = torch.tensor([1 + 2**-8, -1 - 2**-8])
    optimizer.load_state_dict(saved)
    assert param.tolist() == [1 + 2**-7, -1 - 2**-7]
    assert_same(masters(optimizer.state_dict()), [tie])


def test_scaled_state_holds_what_fp16_would_lose():
    param = nn.Parameter(torch.ones(8))
    optimizer = adam([param], dtype=F16, grad_sync_dtype=F32, with_scaled_states=True)
    backward([param], [torch.full((8,), 1e-5)])
    optimizer.step()
    second = optimizer.state_dict()["state"][0]["exp_avg_sq"]
    torch.testing.assert_close(second, torch.full((8,), 1e-13), rtol=1e-3, atol=0)


@buffer_or_not
def test_passes_add_up_and_gradients_leave_grad(contiguous):
    params = make_params(CPU)
    optimizer, grads = adam(params, contiguous_grad_buffer=contiguous), gradients(params, 0)
    optimizer.zero_grad()
    with optimizer.no_sync():
        backward(params, grads)
    assert_same([param.grad for param in params], grads)
    with optimizer.no_sync(greedy_grad_copy=True):
        backward(params, grads)
    assert all("DistributedFusedAdam holds" in repr(param.grad) for param in params)
    assert optimizer.grad_norm().item() == pytest.approx(2 * norm_of(grads))
    with optimizer.no_sync():
        backward(params, grads)
    assert optimizer.grad_norm().item() == pytest.approx(3 * norm_of(grads)), "a stale norm"
    assert optimizer.greedy_grad_copy and optimizer.overlap_grad_sync


def test_a_norm_is_kept_whatever_it_covered():
    params = make_params(CPU)
    optimizer, grads = adam(params), gradients(params, 0)
    backward(params, grads)
    part = norm_of(grads[:1])
    assert optimizer.grad_norm(params[:1]).item() == pytest.approx(part)
    assert optimizer.clip_grad_norm(part / 2).item() == pytest.approx(part)
    assert optimizer.grad_norm(force=True).item() == pytest.approx(norm_of(grads) / 2, rel=1e-5)


@buffer_or_not
def test_gradients_start_afresh_without_zero_grad(contiguous):
    params = make_params(CPU)
    optimizer, exact = adam(params, contiguous_grad_buffer=contiguous), Exact(params)
    for seed in range(3):
        backward(params, gradients(params, seed))
        optimizer.clip_grad_norm(2.0)
        optimizer.step()
        exact.step(gradients(params, seed), max_norm=2.0)
    optimizer.step()  # Neither the gradients nor their clipping has been reset.
    exact.step(gradients(params, 2), max_norm=2.0)
    exact.check(params)


def test_what_is_written_to_the_buffer_counts():
    params = make_params(CPU)
    optimizer, exact = adam(params, contiguous_grad_buffer=True), Exact(params)
    grads = gradients(params, 0)
    optimizer.zero_grad()
    assert params[1].grad.data_ptr() == optimizer.grad_buffer_view(params[1]).data_ptr()
    backward(params[:1], grads[:1])
    optimizer.grad_norm()
    for param, grad in zip(params[1:], grads[1:]):
        optimizer.grad_buffer_view(param).add_(grad)
    assert optimizer.grad_norm().item() == pytest.approx(exact.step(grads))
    optimizer.step()
    exact.check(params)


@pytest.mark.parametrize("unscaling", ["in step", "ours", "pytorch", "pytorch, in .grad"])
@pytest.mark.parametrize("capturable", [False, True])
def test_grad_scaler(real_device, unscaling, capturable):
    params, scaler = make_params(real_device), scaler_on(real_device)
    optimizer, exact = adam(params, capturable=capturable), Exact(params)
    optimizer.greedy_grad_copy = unscaling != "pytorch, in .grad"
    for seed, overflow in enumerate([False, True, False]):
        grads, before = gradients(params, seed), copies(params)
        grads[0][0] = float("inf") if overflow else 1.0
        optimizer.zero_grad()
        scaler.scale(sum((param * grad).sum() for param, grad in zip(params, grads))).backward()
        if unscaling == "ours":
            (found,) = optimizer.unscale_grads(grad_scaler=scaler).values()
            assert found.item() == overflow
            with pytest.raises(RuntimeError, match="once"):
                optimizer.unscale_grads(grad_scaler=scaler)
        elif unscaling != "in step":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_same(params, before) if overflow else exact.step(grads)
    exact.check(params)
    assert (scaler.get_scale(), int(optimizer.state["step"])) == (32.0, 2)


@pytest.mark.parametrize("unscaled", [False, True])
def test_an_overflow_outside_the_clipped_parameters_skips(unscaled):
    params, scaler = make_params(CPU), scaler_on(CPU)
    optimizer, before = adam(params), copies(params)
    scaler.scale(params[0].sum() * float("inf") + params[1].sum()).backward()
    if unscaled:
        optimizer.unscale_grads(grad_scaler=scaler)
    assert optimizer.grad_norm(params[1:], force=True).isfinite()
    optimizer.clip_grad_norm(1.0)
    scaler.step(optimizer)
    scaler.update()
    assert_same(params, before)
    assert scaler.get_scale() == 32


def test_scaled_gradients_are_clipped_only_on_purpose():
    params, scaler = make_params(CPU), scaler_on(CPU)
    optimizer, exact, grads = adam(params), Exact(params), gradients(params, 0)
    backward(params, grads, scaler.scale(torch.ones(())))
    optimizer.clip_grad_norm(scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()
    exact.step(grads, max_norm=1.0)

    backward(params, grads, scaler.get_scale())
    scaler.unscale_(optimizer)
    assert optimizer.clip_grad_norm(1.0).item() == pytest.approx(exact.step(grads, max_norm=1.0))
    scaler.step(optimizer)
    exact.check(params)


def test_pytorch_s_unscaling_reaches_every_pass_and_dtype():
    params, scaler = make_params(CPU), scaler_on(CPU)
    params[1].data = params[1].data.bfloat16()
    optimizer = adam(params)
    scaler.scale(params[0].sum()).backward()
    with optimizer.no_sync():
        scaler.scale(params[1].sum()).backward()
    scaler.unscale_(optimizer)
    assert optimizer.grad_norm().item() == pytest.approx(605**0.5)


def test_frozen_parameters_stay_and_unused_ones_decay():
    params = make_params(CPU)
    params[0].requires_grad_(False)
    optimizer, before = adam(params, param_sync_dtype=F16), copies(params)
    train(optimizer, params[2:], [0])
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert_same([params[0], masters(saved)[0]], [before[0]] * 2)
    torch.testing.assert_close(masters(saved)[1], before[1] * (1 - 0.02 * 0.1))
    params[0].requires_grad_(True)
    train(optimizer, params, [1])
    assert params[0].grad is None and not torch.equal(params[0], before[0])


@pytest.mark.parametrize("form", ["fp32", "bf16", "remainders", "sent as fp16", "scaled fp16"])
def test_weights_that_are_loaded_later_win(form):
    dtype, options, _ = FORMS[form]
    params = make_params(CPU, dtype)
    optimizer = adam(params, **options)
    train(optimizer, params, [0])
    params[1].data[:2] = torch.tensor([[0.0], [8.0]])
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(optimizer, params, [1])
    assert_same(params[1][:2].float(), torch.tensor([[0.0], [8.0]]).expand(2, 200))


def test_buckets_fit_their_contents_and_honour_dtypes():
    params = make_params(CPU, shapes=[(128,), (256,), (100,)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = adam(params, overlap_param_sync=True)
        assert not optimizer.state["buckets"]
        optimizer.init_params(params[0])
        optimizer.state["buckets"] = list(optimizer.state["buckets"])  # As Lightning does.
        optimizer.init_params([params[1], params[0], torch.ones(1)], grad_sync_dtype=BF16)
        optimizer.init_params_bucket([])
        before = copies(params)
        train(optimizer, params, [0])
    found = [(bucket.bucket_size, bucket.dtypes()[1]) for bucket in optimizer.state["buckets"]]
    assert found == [(128, F32), (256, BF16), (128, F32)]
    assert optimizer.parameter(optimizer.state[params[1]]["fragments"][0]) is params[1]
    # With overlap_param_sync too, the weights are new at once, and their class is left alone.
    assert "__getattribute__" not in vars(nn.Parameter) and not torch.equal(params[1], before[1])


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_group_can_be_added_later(set_to_none):
    params = make_params(CPU)
    optimizer = adam(params[:1], **BUFFERS)
    optimizer.init_param_buffer()
    optimizer.zero_grad(set_to_none)
    optimizer.add_param_group({"params": params[1:]})
    exact = Exact(params)
    with optimizer.no_sync():
        backward(params, gradients(params, 0))
    optimizer.step()
    exact.step(gradients(params, 0))
    exact.check(params)
    assert params[0].data_ptr() == next(iter(optimizer._param_buffers.values())).data_ptr()


def test_only_the_newest_live_optimizer_takes_gradients():
    params = make_params(CPU)
    old, new = adam(params), adam(params)
    backward(params, gradients(params, 0))
    assert old.grad_norm() == 0 and new.grad_norm() > 0
    del new
    backward(params, gradients(params, 0))
    assert params[0].grad is not None


def test_a_sparse_gradient_and_a_closure():
    table = nn.Embedding(6, 4, sparse=True)
    optimizer, exact = adam(table.parameters()), Exact(table.parameters())
    assert optimizer.step(lambda: table(torch.tensor([0, 0])).sum().backward() or 7) == 7
    exact.step([torch.zeros(6, 4).index_fill_(0, torch.tensor(0), 2.0)])
    exact.check(table.parameters())


def trained(dtype=F32, **options):
    params = make_params(CPU, dtype, [(4, 3, 5, 2), (0,), (70,)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    optimizer = adam(params, **options)
    train(optimizer, params, range(2))
    return optimizer, params


def test_checkpoint_has_apex_form():
    optimizer, params = trained()
    saved = optimizer.state_dict(gather_on_root=False)
    assert list(saved) == ["state", "param_groups", "format"] and saved["state"]["step"] == 2
    assert list(saved["state"]) == ["step", 0, 1, 2]
    assert list(saved["state"][0]) == ["param", "exp_avg", "exp_avg_sq"]
    assert (
        list(saved["param_groups"][0]) == "lr bias_correction betas eps weight_decay params".split()
    )
    assert_same(masters(saved), copies(params))
    with pytest.warns(UserWarning, match="format 2"):
        assert optimizer.state_dict(state_dict_format=1)["format"] == 2


@pytest.mark.parametrize("form", ["tensors", "bytes", "local", "remainders"])
def test_format_1_loads(form):
    lean = form == "remainders"
    (source, weights), options = trained(*([BF16] if lean else []), **(LEAN if lean else {})), {}
    saved = source.state_dict()
    parts = list(format1.local_dicts(saved, 1 if form == "local" else 3, remainders=lean))
    old = format1.gathered(parts)
    if form == "bytes":
        old = {"gathered_states": list(map(format1.as_bytes, parts))}
    if form == "local":
        options = {"weights_only": False} if compat.TORCH_VERSION >= (1, 13) else {}
        old = torch.load(io.BytesIO(format1.as_bytes(parts[0])), **options)
    optimizer = adam(list(map(nn.Parameter, copies(weights))))
    optimizer.load_state_dict(old)
    assert_same(optimizer.state_dict()["state"], saved["state"])


DAMAGE = {
    "format must be 1 or 2": lambda saved: saved.update(format=3),
    "must count the steps": lambda saved: saved["state"].pop("step"),
    "must be a tensor of shape": lambda saved: saved["state"][2].update(exp_avg=torch.ones(3)),
    "must have groups of": lambda saved: saved["param_groups"][0]["params"].pop(),
    "only tensors and buckets": lambda saved: saved.update(format1.gathered([os.getcwd])),
    "each element": lambda saved: saved.update(next(format1.local_dicts(saved, 2))),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(message):
    optimizer, params = trained()
    damaged = optimizer.state_dict()
    train(optimizer, params, [2])
    before = optimizer.state_dict()
    DAMAGE[message](damaged)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(damaged)
    assert_same(optimizer.state_dict()["state"], before["state"])


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (RuntimeError, "AMSGrad", {"amsgrad": True}),
        (ValueError, "betas", {"betas": (1.0, 0.9)}),
        (TypeError, "lr must be a number", {"lr": "1e-3"}),
        (RuntimeError, "device must be", {"device": "cuda:0"}),
        (ValueError, "grad_sync_dtype must be", {"grad_sync_dtype": F64}),
        (RuntimeError, "remainders needs", {"store_param_remainders": True}),
        (RuntimeError, "scaled_states needs", {"with_scaled_states": True}),
        (RuntimeError, "nccl_ub needs", {"nccl_ub": True}),
        (RuntimeError, "capturable goes", {**LEAN, "capturable": True}),
    ],
)
def test_bad_options(error, message, options):
    with pytest.raises(error, match=message):
        DistributedFusedAdam(make_params(CPU), **options)


def test_bad_calls():
    params = make_params(CPU)
    optimizer, eight = adam(params, param_sync_dtype=F16), nn.Parameter(torch.ones(2))
    eight._fp8_dtype = None
    for error, message, call in [
        (RuntimeError, "FP8", lambda: adam([eight])),
        (RuntimeError, "without gaps", lambda: adam([nn.Parameter(torch.ones(4)[::2])])),
        (RuntimeError, "contiguous_param_buffer needs", optimizer.init_param_buffer),
        (RuntimeError, "was not given", lambda: optimizer.grad_norm([eight])),
        (AssertionError, "norm_type", lambda: optimizer.grad_norm(norm_type=1)),
        (AssertionError, "max_norm", lambda: optimizer.clip_grad_norm(0)),
        (AssertionError, "contiguous_grad_buffer", lambda: optimizer.grad_buffer_view(params[0])),
        (ValueError, "clip_grad_norm", lambda: adam([{"params": params, "max_grad_norm": 1}])),
        (ValueError, "maximize", lambda: adam([{"params": params, "maximize": True}])),
        (ValueError, "one of", optimizer.unscale_grads),
        (ValueError, "optimizer's", lambda: adam(make_params(CPU)).init_params(dtype=F16)),
        (TypeError, "a fragment", lambda: optimizer.parameter(0)),
        (TypeError, "state_dict", lambda: copy.deepcopy(optimizer)),
    ]:
        with pytest.raises(error, match=message):
            call()
    params[2].data = params[2].data.half()
    with pytest.raises(RuntimeError, match="must keep the dtype"):
        optimizer.step()
    assert optimizer.state["step"] == 0


@pytest.mark.parametrize("build", [adam, lamb])
def test_wrappers_that_would_not_train_refuse_it(build):
    model = nn.Linear(1, 1)
    optimizer = build(model.parameters())
    with pytest.raises(RuntimeError, match="GradScaler"):
        amp.initialize(model, optimizer, opt_level="O2")
    with pytest.raises(RuntimeError, match="GradScaler"):
        fp16_utils.FP16_Optimizer(optimizer)
    with pytest.raises(ValueError, match="reduced gradients"):
        LARC(optimizer)


@buffer_or_not
def test_cuda_graph(cuda, contiguous):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        params = make_params(cuda)
        optimizer = adam(params, capturable=True, contiguous_grad_buffer=contiguous)
        exact, grads = Exact(params), gradients(params, 0)

        def step():
            optimizer.zero_grad()
            backward(params, grads)
            optimizer.clip_grad_norm(1.0)
            optimizer.step()

        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    exact.step(grads, 1.0)
    for seed in range(1, 3):
        for grad, new in zip(grads, gradients(params, seed)):
            grad.copy_(new)
        graph.replay()
        exact.step(grads, 1.0)
    exact.check(params)
