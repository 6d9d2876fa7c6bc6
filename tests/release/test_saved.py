"""Files that a release saved open whole, and compute or resume as they did with that release."""

import contextlib
import json
import zipfile
from functools import partial

import pytest
import torch
from torch import nn

import apex
from apex import amp
from apex._core import compat
from tests.amp.loops import reset_amp
from tests.parallel.conftest import two_ranks  # noqa: F401
from tests.release import cases, training_cases

pytestmark = pytest.mark.no_launch


def load(folder, part, device="cpu"):
    try:
        return cases.from_bytes((folder / f"{part}.pt").read_bytes(), device)
    except AttributeError as error:
        if compat.TORCH_VERSION < (2, 0) and "on <module 'torch." in str(error):
            pytest.skip("the file names a part of PyTorch that is newer than this one")
        raise


def recorded(kind):
    """Gives a test each case's name, and a function that loads one of its files."""
    found = [
        pytest.param(folder.name, partial(load, folder), id=f"{path.stem}-{folder.name}")
        for path in sorted(cases.DATA.glob("*.zip"))
        for folder in zipfile.Path(path, f"{kind}/").iterdir()
    ]
    assert found, f"no {kind} are recorded"
    return pytest.mark.parametrize("name, saved", found)


def assert_same(found, expected, dtype=torch.float32):
    """Equal to the rounding of `dtype`, or of a tensor's own dtype if that is coarser."""
    assert len(found) == len(expected)
    for new, old in zip(found, expected):
        new, old = torch.as_tensor(new).cpu(), torch.as_tensor(old)
        eps = max(torch.finfo(each).eps for each in (dtype, old.dtype) if each.is_floating_point)
        slack = max(2 * eps, 2e-5) * old.abs().max().item()
        torch.testing.assert_close(new, old, rtol=0, atol=slack)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def fresh_amp():
    reset_amp()
    yield
    reset_amp()


@pytest.fixture
def process_group(name):
    with cases.one_rank() if name == "DistributedDataParallel" else contextlib.nullcontext():
        yield


@recorded("modules")
def test_a_pickled_module_computes_the_same(device, process_group, name, saved):
    module, (make, arguments) = saved("whole"), cases.MODULES[name]
    if name == "fused":  # Its pickle holds the original classes.
        apex.fuse(module)
    assert repr(module) == repr(make())
    assert_same(cases.use_module(module, arguments(), device), saved("expected"))


@recorded("modules")
def test_a_module_loads_its_state_and_keeps_its_attributes(process_group, name, saved):
    make, arguments = cases.MODULES[name]
    module = make()
    module.load_state_dict(saved("state"))
    assert_same(cases.use_module(module, arguments(), "cpu"), saved("expected"))
    attributes = [key for key in vars(saved("whole")) if not key.startswith("_")]
    assert [key for key in attributes if not hasattr(module, key)] == []


def assert_resumes(name, optimizer, params, saved):
    weights, states = cases.take_steps(optimizer, params, range(3, 6))
    expected_weights, expected_states = saved("expected")
    # On a GPU, Muon multiplies in 16 bits.
    precision = cases.BF16 if "Muon" in name and params[0].is_cuda else torch.float32
    assert_same(weights, expected_weights, precision)
    if name not in cases.LEAN:  # One rounding that falls the other way changes a code wholly.
        for state, expected in zip(states, expected_states):
            assert_same([state[key] for key in expected], list(expected.values()), precision)


def assert_holds(found, old):
    """All that `old` has is in `found`, bit for bit."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(found[key], value)
    elif isinstance(old, (list, tuple)):
        assert len(found) == len(old)
        for pair in zip(found, old):
            assert_holds(*pair)
    elif torch.is_tensor(old):
        assert (found.dtype, found.shape) == (old.dtype, old.shape)
        assert torch.equal(*(t.cpu().contiguous().view(-1).view(torch.uint8) for t in (found, old)))
    else:
        assert found == old


@recorded("optimizers")
def test_an_optimizer_resumes_from_its_state(real_device, name, saved):
    params, state = saved("state", real_device)
    optimizer = cases.make_optimizer(name, params)
    optimizer.load_state_dict(state)
    if name in cases.LEAN:
        assert_holds(optimizer.state_dict()["state"], saved("state")[1]["state"])
    assert_resumes(name, optimizer, params, saved)


@recorded("optimizers")
def test_a_pickled_optimizer_resumes(real_device, name, saved):
    if name in cases.CANNOT_BE_PICKLED:
        pytest.skip("it refuses to be pickled")
    params, optimizer = saved("whole", real_device)
    if name in cases.LEAN:
        assert_holds(optimizer.state_dict()["state"], saved("state")[1]["state"])
    assert_resumes(name, optimizer, params, saved)


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 13), reason="a newer PyTorch wrote the folders")
@recorded("folders")
def test_an_optimizer_resumes_from_a_distributed_folder(tmp_path, name, saved):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    for file, content in saved("files").items():
        (tmp_path / file).write_bytes(content)
    params = cases.parameters(name, cases.OPTIMIZERS[name][1])
    model, optimizer = nn.ParameterList(params), cases.make_optimizer(name, params)
    with cases.one_rank():
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    assert_resumes(name, optimizer, params, saved)


def resume_a_shard(name, files):
    file = files[torch.distributed.get_rank()]
    return [training_cases.run_shards(name, steps, file) for steps in ((), range(3, 6))]


def tensors_in(value):
    """Those of more than one element, whatever holds them."""
    if isinstance(value, (dict, list, tuple)):
        members = value.values() if isinstance(value, dict) else value
        return [tensor for member in members for tensor in tensors_in(member)]
    return [value] if torch.is_tensor(value) and value.numel() > 1 else []


@recorded("shards")
def test_a_sharded_optimizer_resumes_on_two_ranks(two_ranks, name, saved):  # noqa: F811
    if name == "DistributedFusedLAMB" and compat.TORCH_VERSION < (2, 2):
        pytest.skip("this gloo cannot add bf16")
    results = two_ranks(resume_a_shard, name, saved("state"))
    for files in zip(saved("state"), saved("expected"), *zip(*results)):
        before, after, loaded, resumed = map(cases.from_bytes, files)
        assert_same(resumed[0], after[0])
        kept = tensors_in(loaded)
        for old in tensors_in(before):
            alike = [new for new in kept if (new.shape, new.dtype) == (old.shape, old.dtype)]
            assert any(torch.allclose(new, old, rtol=1e-3, atol=0) for new in alike)


@pytest.mark.parametrize("pickled", [False, True])
@recorded("averages")
def test_an_average_of_the_weights_goes_on(pickled, name, saved):
    tensors, state = saved("state")
    optimizer = saved("whole") if pickled else training_cases.averaging(*tensors)
    if not pickled:
        optimizer.load_state_dict(state)
    for pair in zip(training_cases.take_averaged_steps(optimizer, range(3, 6)), saved("expected")):
        assert_same(*pair)


@recorded("amp")
def test_amp_resumes(fresh_amp, name, saved):
    model_state, optimizer_state, scales, masters = saved("state")
    model, optimizer = cases.initialize(name, cases.network())
    model.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
    amp.load_state_dict(scales)
    torch.testing.assert_close(list(amp.master_params(optimizer)), masters, rtol=0, atol=0)

    masters, scales = cases.train(model, optimizer, range(3, 6))
    expected_masters, expected_scales = saved("expected")
    assert_same(masters, expected_masters, torch.float32 if name == "O0" else cases.BF16)
    assert scales == expected_scales


@recorded("amp models")
def test_a_pickled_amp_model_keeps_its_casts(fresh_amp, name, saved):
    model = saved("whole")
    found = cases.use_module(model, cases.rows(), "cpu")
    assert_same(found, saved("expected"), next(model.parameters()).dtype)
    assert {entry.dtype for entry in model.state_dict().values()} == {torch.float32}


@recorded("scalers")
def test_a_pickled_scaler_goes_on_counting(name, saved):
    assert cases.follow_scale(saved("whole"), 5) == saved("expected")


@pytest.mark.parametrize("path", sorted(cases.DATA.glob("*.json")), ids=lambda path: path.stem)
def test_every_released_module_and_optimizer_has_a_saved_file(path):
    kinds = {
        name
        for entries in json.loads(path.read_text()).values()
        for name, entry in entries.items()
        if entry.endswith((".Module", ".Optimizer"))
    }
    with zipfile.ZipFile(path.with_suffix(".zip")) as archive:
        assert kinds and kinds <= {file.split("/")[1] for file in archive.namelist()}
