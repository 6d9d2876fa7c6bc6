import collections
import copy
import inspect
import io
import pickle
import threading

import numpy
import pytest
import torch
from torch import nn

from apex import amp
from apex._core import compat
from apex.amp._amp_state import _amp_state
from apex.fp16_utils import FP16_Optimizer
from tests.amp.loops import (
    BF16,
    F16,
    F32,
    LEVELS,
    adam,
    assert_same,
    backward,
    exact_losses,
    loss_of,
    need_fp16,
    network,
    prepared,
    sgd,
    train,
)
from tests.support.marks import needs_torchscript

CPU = torch.device("cpu")
Pair = collections.namedtuple("Pair", "first second")


class Echo(nn.Module):
    def forward(self, value, *, extra=None):
        self.seen = value, extra
        return value


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@pytest.mark.parametrize("level", LEVELS)
def test_training_tracks_fp64(real_device, level, half):
    exact = exact_losses(real_device, sgd, range(30))
    losses = train(*prepared(real_device, level, half_dtype=half), range(30))
    assert losses[-1] < losses[0] / 4
    tolerance = 1e-4 if level == "O0" else 0.01 if half == F16 else 0.08
    assert losses == pytest.approx(exact, rel=tolerance)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "name", ["FusedAdam", "FusedLAMB", "FusedSGD", "FusedNovoGrad", "FusedAdagrad"]
)
def test_our_optimizers_work_at_every_level(real_device, name, level):
    kind = getattr(pytest.importorskip("apex.optimizers"), name)

    def make(params):
        # The first layer's bias has no gradient but rounding noise, which Adam would amplify.
        return kind([p for index, p in enumerate(params) if index != 1], lr=0.02)

    model = network(real_device)
    optimizer, expected = make(model.parameters()), []
    for step in range(8):
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    losses = train(*prepared(real_device, level, make), range(8))
    assert losses == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "level, options",
    [
        ("O0", (F32, False, None, False, 1.0)),
        ("O1", (None, True, None, None, "dynamic")),
        ("O2", (F16, False, True, True, "dynamic")),
        ("O3", (F16, False, False, False, 1.0)),
    ],
)
def test_levels(level, options, capsys):
    assert amp._amp_state is _amp_state and not hasattr(_amp_state, "opt_properties")
    prepared(CPU, level, verbosity=1)
    names = "cast_model_type patch_torch_functions keep_batchnorm_fp32 master_weights loss_scale"
    expected = {"enabled": True, "opt_level": level, **dict(zip(names.split(), options))}
    assert _amp_state.opt_properties.options == expected
    assert _amp_state.opt_properties.loss_scale == options[-1]
    assert hasattr(_amp_state, "handle") == (level == "O1")
    assert level in capsys.readouterr().out


def test_strings_from_a_command_line_override_the_level():
    model, _ = prepared(CPU, "O3", keep_batchnorm_fp32="True", loss_scale="128.0")
    assert model[1].weight.dtype == F32 and model[0].weight.dtype == F16
    assert _amp_state.loss_scalers[0].loss_scale() == 128.0


def test_the_same_objects_come_back_as_they_were_given():
    models = [network(CPU), network(CPU)]
    optimizer = sgd(models[0].parameters())
    found = amp.initialize(models, optimizer, verbosity=0)
    assert found[0] is models and found[1] is optimizer
    assert amp.initialize(models[1], verbosity=0) is models[1]


def test_disabled_amp_changes_nothing():
    model, optimizer = prepared(CPU, "O2", enabled=False)
    loss = loss_of(model)
    with amp.scale_loss(loss, optimizer) as scaled, amp.disable_casts():
        assert scaled is loss
    assert model[0].weight.dtype == F32 and not hasattr(optimizer, "_amp_stash")
    assert list(amp.master_params(optimizer)) == optimizer.param_groups[0]["params"]
    assert amp.state_dict() == {}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 1}})


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"opt_level": "02"}, RuntimeError, "opt_level"),
        ({"keep_batchnorm_fp32": False}, RuntimeError, "keep_batchnorm_fp32"),
        ({"master_weights": False}, RuntimeError, "master_weights"),
        ({"cast_model_type": BF16}, RuntimeError, "half_dtype"),
        ({"opt_level": "O2", "patch_torch_functions": True}, RuntimeError, "patch_torch"),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "yes"}, ValueError, "keep_batchnorm"),
        ({"opt_level": "O2", "loss_scale": "auto"}, ValueError, "loss_scale"),
        ({"opt_level": "O2", "loss_scale": 0}, ValueError, "loss_scale"),
        ({"opt_level": "O2", "min_loss_scale": 2.0**25}, ValueError, "min_loss_scale"),
        ({"opt_level": "O2", "num_losses": 0}, ValueError, "num_losses"),
        ({"opt_level": "O2", "half_dtype": F32}, ValueError, "half_dtype"),
        ({"opt_level": "O2", "cast_model_outputs": "fp32"}, TypeError, "cast_model_outputs"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    model = network(CPU)
    optimizer = sgd(model.parameters())
    with pytest.raises(error, match=message):
        amp.initialize(model, optimizer, **options)
    assert model[0].weight.dtype == F32 and not hasattr(optimizer, "_amp_stash")
    assert not hasattr(_amp_state, "opt_properties")


def test_bad_models_and_optimizers(monkeypatch):
    model = network(CPU)
    optimizer = sgd(model.parameters())
    for arguments, error, message in [
        (((model,), optimizer), TypeError, "models"),
        ((model, (optimizer,)), TypeError, "optimizers"),
        ((nn.DataParallel(network(CPU)), optimizer), RuntimeError, "DataParallel"),
        ((network(CPU).half(), optimizer), RuntimeError, "0.weight"),
        ((model, FP16_Optimizer(sgd(model.parameters()))), RuntimeError, "FP16_Optimizer"),
        ((model, [optimizer, optimizer]), RuntimeError, "only once"),
    ]:
        with pytest.raises(error, match=message):
            amp.initialize(*arguments)
    with pytest.raises(RuntimeError, match="initialize"):
        backward(loss_of(model), optimizer)
    amp.initialize(model, optimizer)
    with pytest.raises(RuntimeError, match="only once"):
        amp.initialize(model, optimizer)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with pytest.raises(RuntimeError, match="cuDNN"):
        amp.initialize(model)


def test_the_switches_that_lift_checks(capsys):
    _amp_state.allow_incoming_model_not_fp32 = True
    amp.initialize(network(CPU).half(), opt_level="O2", verbosity=0)
    _amp_state.hard_override = True
    prepared(CPU, "O1", master_weights=False)
    assert capsys.readouterr().out.startswith("Warning: ")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_bf16_model_is_accepted(real_device, level):
    model = nn.Linear(8, 4).to(real_device, BF16)
    model, optimizer = amp.initialize(
        model, sgd(model.parameters()), opt_level=level, half_dtype=BF16, verbosity=0
    )
    losses = train(model, optimizer, range(20))
    assert losses[-1] < losses[0] / 3


def test_o2_keeps_every_batch_norm_but_no_layer_norm(real_device):
    need_fp16(real_device)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False), nn.LayerNorm(4))
    amp.initialize(model.to(real_device), opt_level="O2", verbosity=0)
    found = model[0].weight, model[1].running_mean, model[2].weight, model[0].num_batches_tracked
    assert [tensor.dtype for tensor in found] == [F32, F32, F16, torch.int64]
    assert model(torch.randn(3, 4, device=real_device)).dtype == F32


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_recurrent_layers(real_device, level):
    need_fp16(real_device)
    # Under autocast, PyTorch's LSTM needs a CPU with fp16 instructions.
    model = (nn.LSTM if real_device.type == "cuda" else nn.GRU)(4, 4).to(real_device)
    x = torch.randn(5, 2, 4, device=real_device)
    exact = copy.deepcopy(model).double()(x.double())[0]
    model, optimizer = amp.initialize(model, sgd(model.parameters()), opt_level=level, verbosity=0)
    packed, _ = model(nn.utils.rnn.pack_padded_sequence(x, [5, 5]))
    torch.testing.assert_close(packed.data.double(), exact.flatten(0, 1), rtol=0, atol=5e-3)
    backward(packed.data.float().mean(), optimizer)
    assert all(param.grad.any() for param in amp.master_params(optimizer))


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_state_dict_is_fp32(half):
    model, _ = prepared(CPU, "O3", half_dtype=half)
    for module in (model, model[0], nn.Sequential(model)):
        assert {value.dtype for value in module.state_dict().values()} <= {F32, torch.int64}
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight
    assert model[0].weight.dtype == half


def test_containers_keep_their_types():
    class Box:
        def to(self, dtype):
            return dtype

    x, untouched = torch.ones(2), ["text", numpy.ones(2), torch.arange(2), None, [1.5], range(2)]
    value = {
        "pair": Pair(x, [x]),
        "ordered": collections.OrderedDict(x=x),
        "default": collections.defaultdict(list, x=x),
        "user": collections.UserDict(x=x),
        "sorted": x.sort(),
        "queue": collections.deque([x]),
        "box": Box(),
        "untouched": untouched,
    }
    model = amp.initialize(Echo(), opt_level="O2", verbosity=0)
    result = model(value, extra=(x for _ in range(1)))
    inside, extra = model.seen
    for found, dtype in ((inside, F16), (result, F32)):
        assert all(type(found[key]) is type(value[key]) for key in value if key != "box")
        tensors = [found[key]["x"] for key in ("ordered", "default", "user")]
        tensors += [found["pair"].second[0], found["sorted"].values, found["queue"][0]]
        assert {tensor.dtype for tensor in tensors} == {dtype}
        assert found["untouched"] is untouched
    assert inside["box"] == next(extra).dtype == F16
    assert value["user"]["x"] is x


def test_a_cpu_input_to_a_cuda_model_warns(cuda):
    model = Echo()
    model.weight = nn.Parameter(torch.ones(1, device=cuda))
    amp.initialize(model, opt_level="O2", verbosity=0)
    with pytest.warns(UserWarning, match="floating input on cpu"):
        model(torch.ones(1))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_cast_model_outputs(real_device, level):
    model, _ = prepared(real_device, level, cast_model_outputs=torch.float64)
    assert model(torch.randn(3, 8, device=real_device)).dtype == torch.float64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_copy_of_the_model_uses_its_own_weights(level, duplicate):
    model, _ = prepared(CPU, level)
    twin, x = duplicate(model), torch.randn(3, 8)
    assert_same(twin(x), model(x))
    twin.load_state_dict({key: value * 0 for key, value in model.state_dict().items()})
    assert not twin(x).any() and model(x).any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("level", ["O0", "O2"])
@needs_torchscript
def test_the_model_can_be_traced(real_device, level):
    model, _ = prepared(real_device, level)
    x = torch.randn(3, 8, device=real_device)
    torch.testing.assert_close(torch.jit.trace(model.eval(), x)(2 * x), model(2 * x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("level", ["O1", "O2"])
@needs_torchscript
def test_a_scripted_model(real_device, level):
    model = torch.jit.script(network(real_device))
    model, optimizer = amp.initialize(
        model, sgd(model.parameters()), opt_level=level, loss_scale=128, verbosity=0
    )
    model.load_state_dict(model.state_dict())
    assert model.state_dict()["0.weight"].dtype == F32
    exact = exact_losses(real_device, sgd, range(4))
    assert train(model, optimizer, range(4)) == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_transformers_model_keeps_its_output_type(cuda, level):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(cuda).eval()
    tokens = torch.randint(32, (2, 8), device=cuda)
    expected = model(tokens, labels=tokens)
    amp.initialize(model, opt_level=level, cast_model_outputs=F32, verbosity=0)
    found = model(tokens, labels=tokens)
    assert type(found) is type(expected) and found.logits is found["logits"]
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=2e-3)


def test_forward_keeps_its_signature():
    model = amp.initialize(Echo(), opt_level="O2", verbosity=0)
    assert list(inspect.signature(model.forward).parameters) == ["value", "extra"]
    assert inspect.getfullargspec(model.forward) == inspect.getfullargspec(Echo().forward)
    assert (model.forward.__name__, model.forward.__doc__) == ("forward", None)


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 6), reason="needs a recent torch.export")
@pytest.mark.parametrize("level", LEVELS)
def test_the_model_exports(real_device, level):
    model, _ = prepared(real_device, level)
    x = torch.randn(3, 8, device=real_device)
    program = torch.export.export(model.eval(), (x,))
    assert list(program.graph_signature.user_inputs) == ["input"]
    torch.testing.assert_close(program.module()(2 * x), model(2 * x))


def test_a_model_saved_at_o1_does_not_name_us():
    model, _ = prepared(CPU, "O1")
    twin, results = copy.deepcopy(model), []
    for saved in (model, twin, copy.copy(model)):
        file = io.BytesIO()
        torch.save(saved, file)
        assert b"apex" not in file.getvalue()
    assert "forward" not in vars(pickle.loads(pickle.dumps(model)))
    thread = threading.Thread(target=lambda: results.append(twin(torch.ones(2, 8))))
    thread.start()
    thread.join()
    assert results[0].dtype == F16


@pytest.mark.parametrize("base", [dict, list])
def test_a_container_casts_itself(base):
    class Batch(base):
        def to(self, dtype):
            return [self[0].to(dtype), self[1]]

    members = [torch.ones(1), torch.tensor([1e5])]
    model = amp.initialize(Echo(), opt_level="O2", verbosity=0)
    model(Batch(enumerate(members) if base is dict else members))
    assert (model.seen[0][0].dtype, model.seen[0][1].item()) == (F16, 1e5)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_replica_in_another_thread_uses_its_own_weights(level):
    need_fp16(CPU)
    model = amp.initialize(nn.Linear(2, 2, bias=False), opt_level=level, verbosity=0)
    replica, results = model._replicate_for_data_parallel(), []
    replica.weight, replica.bias = torch.zeros_like(model.weight), None
    thread = threading.Thread(target=lambda: results.append(replica(torch.ones(1, 2))))
    thread.start()
    thread.join()
    assert not results[0].any() and results[0].dtype == (F16 if level == "O1" else F32)


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_data_parallel(cuda, level, half):
    model = nn.Linear(8, 4).to(cuda)
    exact, seen = copy.deepcopy(model).double(), []
    loss_of(exact, dtype=torch.float64).backward()
    model, optimizer = amp.initialize(
        model, sgd(model.parameters()), opt_level=level, loss_scale=128, half_dtype=half
    )
    model.register_forward_hook(lambda module, _, y: seen.append((module is model, y.dtype)))
    parallel = nn.DataParallel(model, device_ids=[0, 0])
    backward(loss_of(parallel), optimizer)
    assert seen == [(False, half if level == "O1" else F32)] * 2
    grad = next(amp.master_params(optimizer)).grad
    torch.testing.assert_close(grad.double(), exact.weight.grad, rtol=0.02, atol=0.01)
    with amp.disable_casts():
        assert parallel(torch.ones(2, 8, device=cuda)).dtype == F32


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 5), reason="needs a recent torch.compile")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compiled_model_is_one_graph(real_device, level):
    expected = train(*prepared(real_device, level, adam), range(3))
    model, optimizer = prepared(real_device, level, adam)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert train(compiled, optimizer, range(3)) == pytest.approx(expected, rel=1e-3)
