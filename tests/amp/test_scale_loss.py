import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex._amp import multi_tensor
from apex._core import compat
from apex.amp.scaler import LossScaler
from tests.amp.loops import BF16, F16, F32, Weights, backward, distinct, grads, need_fp16, weights
from tests.support.numerics import LAYOUTS

CPU = torch.device("cpu")
INF, NAN = math.inf, math.nan
both_levels = pytest.mark.parametrize("level", ["O1", "O2"])


def scale(loss_id=0):
    return amp._amp_state.loss_scalers[loss_id].loss_scale()


@both_levels
def test_the_block_yields_the_scaled_loss_and_leaves_true_gradients(real_device, level):
    model, optimizer = weights(real_device, level)
    loss = model(0.25)
    with amp.scale_loss(loss.bfloat16(), optimizer) as scaled:
        assert scaled.dtype == F32 and scaled.shape == () and scaled == loss * 2**16
        scaled.backward()
    assert grads(optimizer) == {0.25}
    assert distinct([model.weight.grad]) == {0.25 * 2**16 if level == "O2" else 0.25}


@pytest.mark.parametrize("bad", [INF, -INF, NAN])
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@both_levels
def test_an_overflow_skips_one_step_and_halves_the_scale(real_device, level, half, bad, capsys):
    model, optimizer = weights(real_device, level, half_dtype=half, verbosity=1)
    capsys.readouterr()
    history = []
    for slope in (0.25, bad, 0.25):
        optimizer.zero_grad()
        backward(model(slope), optimizer)
        assert optimizer._amp_stash.already_patched == (slope is bad)
        assert optimizer.step() is None
        history.append((model.weight[0].item(), scale()))
    assert history == [(0.75, 2**16), (0.75, 2**15), (0.5, 2**15)]
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Gradient overflow.") and "loss 0" in line and "32768" in line


def test_a_gradient_too_large_for_fp16_is_an_overflow(real_device):
    model, optimizer = weights(real_device, "O2")
    for _ in range(4):
        optimizer.zero_grad()
        backward(model(4.0), optimizer)
        optimizer.step()
    assert scale() == 2**13 and distinct([model.weight]) == {-3.0}


@both_levels
def test_a_static_scale_stays_and_keeps_nan_out_of_the_weights(real_device, level):
    model, optimizer = weights(real_device, level, loss_scale=8)
    for slope in (NAN, 0.25):
        optimizer.zero_grad()
        backward(model(slope), optimizer)
        optimizer.step()
    assert scale() == 8 and distinct([model.weight]) == {0.75}


@given(
    steps=st.lists(st.lists(st.booleans(), min_size=1, max_size=4), min_size=1, max_size=6),
    window=st.integers(1, 3),
    level=st.sampled_from(["O1", "O2"]),
)
def test_accumulation_follows_the_rule_whatever_the_scale_does(real_device, steps, window, level):
    model, optimizer = weights(real_device, level, min_loss_scale=16, max_loss_scale=64)
    amp._amp_state.loss_scalers[0]._scale_seq_len = window
    expected_scale, clean, weight = 64, 0, 1.0
    for overflows in steps:
        optimizer.zero_grad()
        for overflow in overflows:
            loss = model(INF if overflow else 0.25)
            with amp.scale_loss(loss, optimizer) as scaled:
                assert overflow or scaled == loss * expected_scale
                scaled.backward()
            clean = 0 if overflow else clean + 1
            if overflow:
                expected_scale = max(expected_scale / 2, 16)
            elif clean == window:
                expected_scale, clean = min(expected_scale * 2, 64), 0
        optimizer.step()
        weight -= 0 if any(overflows) else 0.25 * len(overflows)
        assert distinct([model.weight, model.norm.weight]) == {weight}
        state = {"loss_scale": expected_scale, "unskipped": clean}
        assert amp.state_dict() == {"loss_scaler0": state}


@both_levels
def test_delay_unscale_accumulates_scaled_gradients(real_device, level):
    model, optimizer = weights(real_device, level, max_loss_scale=4)
    backward(model(1.0), optimizer)
    backward(model(0.25), optimizer, delay_unscale=True)
    backward(model(0.25), optimizer, delay_unscale=True)
    assert distinct([model.weight.grad]) == {2.0}
    with pytest.raises(RuntimeError, match="delay_unscale"):
        optimizer.step()
    backward(model(0.25), optimizer)
    assert grads(optimizer) == {1.75} and amp.state_dict()["loss_scaler0"]["unskipped"] == 2


@both_levels
def test_zero_grad_abandons_a_delayed_accumulation(level):
    model, optimizer = weights(CPU, level, max_loss_scale=4)
    backward(model(1.0), optimizer)
    backward(model(1.0), optimizer, delay_unscale=True)
    optimizer.zero_grad()
    backward(model(0.25), optimizer)
    assert grads(optimizer) == {0.25}


def two_models(device, level, **options):
    if level == "O1":
        need_fp16(device)
    models = [Weights(device), Weights(device)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in models]
    return amp.initialize(models, optimizers, opt_level=level, verbosity=0, **options)


@both_levels
def test_each_loss_has_its_scale_and_skips_only_its_optimizers(real_device, level):
    (first, second), optimizers = two_models(real_device, level, num_losses=2)
    backward(first(0.25) + second(0.25), optimizers, loss_id=0)
    backward(second(INF), optimizers[1], loss_id=1)
    for optimizer in optimizers:
        optimizer.step()
    assert (first.weight[0].item(), second.weight[0].item()) == (0.75, 1.0)
    assert (scale(0), scale(1)) == (2**16, 2**15)
    with pytest.raises(IndexError, match="num_losses"):
        backward(first(1.0), optimizers, loss_id=2)


def test_delayed_gradients_keep_their_scale_when_another_optimizer_moves_it():
    (first, second), optimizers = two_models(CPU, "O1")
    backward(first(0.25), optimizers[0], delay_unscale=True)
    backward(second(INF), optimizers[1])
    backward(first(0.25), optimizers[0])
    assert grads(optimizers[0]) == {0.5}


@both_levels
def test_a_parameter_of_two_optimizers_is_unscaled_once(level):
    need_fp16(CPU)
    model = Weights(CPU)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for _ in range(2)]
    amp.initialize(model, optimizers, opt_level=level, verbosity=0)
    backward(model(0.25), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert distinct([model.weight, model.norm.weight]) == {0.5}


@pytest.mark.parametrize("after_backward", [False, True])
@both_levels
def test_an_exception_in_the_block_keeps_earlier_gradients(real_device, level, after_backward):
    model, optimizer = weights(real_device, level)
    backward(model(0.25), optimizer)
    with pytest.raises(KeyboardInterrupt), amp.scale_loss(model(0.5), optimizer) as scaled:
        if after_backward:
            scaled.backward()
        raise KeyboardInterrupt
    assert grads(optimizer) == {0.25}
    backward(model(0.25), optimizer)
    assert grads(optimizer) == {0.5}


@both_levels
def test_a_parameter_without_a_new_gradient_keeps_its_old_one(level):
    model, optimizer = weights(CPU, level)
    backward(model(0.25), optimizer)
    backward(model.norm.bias.sum() * 0.25, optimizer)
    assert [param.grad[0].item() for param in amp.master_params(optimizer)] == [0.25, 0.25, 0.5]


def test_gradients_stay_views_of_a_flat_buffer():
    model, optimizer = weights(CPU, "O1")
    flat = torch.zeros(8)
    for param, piece in zip(model.parameters(), flat.split([4, 2, 2])):
        param.grad = piece
    for _ in range(2):
        backward(model(0.25), optimizer)
    assert distinct([flat]) == {0.5}


@both_levels
def test_sparse_gradients(real_device, level):
    need_fp16(real_device)
    model = nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(model.to(real_device).parameters(), lr=1.0)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8, verbosity=0)
    rows = torch.tensor([0, 0, 2], device=real_device)
    for slope in (0.25, INF):
        optimizer.zero_grad()
        for _ in range(2):
            backward(model(rows).sum() * slope, optimizer)
        optimizer.step()
    assert model.weight[:, 0].tolist() == [0.0, 1.0, 0.5, 1.0]


@given(
    layouts=st.lists(st.sampled_from(sorted(LAYOUTS)), min_size=1, max_size=4),
    shape=st.lists(st.integers(0, 5), max_size=3),
    dtype=st.sampled_from([F16, BF16, F32, torch.float64, torch.complex64]),
    poisoned=st.booleans(),
    fused=st.booleans(),
)
def test_unscaling_any_layout_and_dtype(
    real_device, monkeypatch, layouts, shape, dtype, poisoned, fused
):
    params, expected = [], []
    for layout in layouts:
        values = torch.randint(-50, 50, shape, device=real_device).to(dtype)
        params.append(torch.zeros_like(values))
        params[-1].grad = LAYOUTS[layout](values * 4)
        expected.append(values)
    poisoned = poisoned and values.numel() > 0
    if poisoned:
        params[-1].grad[(-1,) * len(shape)] = expected[-1][(-1,) * len(shape)] = INF
    with monkeypatch.context() as patch:
        if not fused:
            patch.setattr(compat, "UNSCALING_DEVICES", ())
        flags = multi_tensor.unscale_grads(params, 4.0)
    assert any(flag.item() for flag in flags) == poisoned
    assert all(torch.equal(param.grad, values) for param, values in zip(params, expected))


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_a_step_waits_for_the_gpu_once(cuda, level, half):
    models, optimizers = two_models(
        cuda, level, num_losses=2, loss_scale="dynamic", half_dtype=half
    )
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                for loss_id in (0, 1, 0, 1):
                    backward(models[0](0.01) + models[1](0.01), optimizers, loss_id=loss_id)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 3


def test_the_scale_doubles_after_2000_clean_passes():
    scaler = LossScaler("dynamic")
    for _ in range(1999):
        assert not scaler.update_scale()
    assert scaler.loss_scale() == 2**16
    scaler.update_scale()
    assert (scaler.loss_scale(), scaler._unskipped) == (2**17, 0)


def test_scale_factor_is_honoured_and_the_scale_has_a_floor():
    scaler = LossScaler("dynamic", init_scale=64, scale_factor=4, scale_window=1)
    scaler.update_scale()
    assert scaler.loss_scale() == 256
    scaler._has_overflow = True
    assert scaler.update_scale() and scaler.loss_scale() == 64
    for _ in range(200):
        scaler.update_scale()
    assert scaler.loss_scale() == 2**-14


def test_a_client_can_check_for_overflow_itself(real_device):
    model, optimizer = weights(real_device, "O2")
    backward(model(INF), optimizer, delay_overflow_check=True)
    scaler, stash = amp._amp_state.loss_scalers[0], optimizer._amp_stash
    assert scale() == 2**16 and not stash.already_patched
    assert scaler._overflow_buf.dtype == torch.int32 and scaler._overflow_buf.tolist() == [1]
    scaler._overflow_buf = torch.zeros(1, dtype=torch.int32, device=real_device)
    assert scaler.update_scale() is False
    scaler._overflow_buf.fill_(1)
    assert scaler.update_scale() is True and scaler._has_overflow and scale() == 2**15
    scaler.clear_overflow_state()
    assert not scaler._has_overflow and not scaler._overflow_buf.any()


@both_levels
def test_a_client_can_run_the_two_halves_of_the_block(level):
    model, optimizer = weights(CPU, level)
    scaler = amp._amp_state.loss_scalers[0]
    scaler._loss_scale = 4.0
    for _ in range(2):
        optimizer._prepare_amp_backward()
        (model(0.25) * scaler.loss_scale()).backward()
        optimizer._post_amp_backward(scaler)
    assert grads(optimizer) == {0.5}


def test_state_dict_is_loaded_in_order(capsys):
    with pytest.raises(RuntimeError, match="initialize"):
        amp.load_state_dict({})
    two_models(CPU, "O1", num_losses=2)
    entries = [{"loss_scale": 2.0**power, "unskipped": power} for power in (3, 2, 1)]
    amp.load_state_dict(dict(zip(["loss_scaler1", "loss_scaler0", "loss_scaler2"], entries)))
    assert capsys.readouterr().out.startswith("Warning")
    with pytest.raises(RuntimeError, match="model"):
        amp.load_state_dict({"loss_scaler0": entries[2], "model": {}})
    assert amp.state_dict() == {"loss_scaler0": entries[0], "loss_scaler1": entries[1]}


@pytest.mark.parametrize("scheduler_first", [False, True])
@both_levels
def test_schedulers_work_without_a_warning(level, scheduler_first, recwarn):
    need_fp16(CPU)
    model = Weights(CPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    if not scheduler_first:
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if scheduler_first:
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    for slope in (0.25, INF, 0.25):
        optimizer.zero_grad()
        backward(model(slope), optimizer)
        optimizer.step()
        scheduler.step()
    assert distinct([model.weight]) == {1 - 0.25 - 0.0625}
    assert not [warning for warning in recwarn if "step()" in str(warning.message)]
