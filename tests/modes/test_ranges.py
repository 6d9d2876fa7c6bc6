"""`in_range` refuses an index or a length in every mode, and lets the others pass."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._core import compat
from apex._core.ranges import in_range
from tests.modes.cases import OPERATORS, Case
from tests.support.refusals import assert_refused_on_gpu

needs_operators = pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")
WORDS = "index must be from 0 to 7, got 99"


def doubled(values):
    return 2 * in_range("index", values, 0, 7, exempt=-100)


@given(
    values=st.lists(st.integers(-2, 9), max_size=4),
    exempt=st.sampled_from([None, 0, -2]),
    max_step=st.sampled_from([None, 0, 4]),
    dtype=st.sampled_from([torch.int64, torch.int32, torch.int8]),
)
def test_the_first_bad_value_is_named(host_device, values, exempt, max_step, dtype):
    tensor = torch.tensor(values, dtype=dtype).repeat_interleave(2)[::2]
    low, high = 1, 7
    for value in values:
        if value != exempt and not low <= value <= high:
            with pytest.raises(
                RuntimeError, match=f"^n must be from {low} to {high}, got {value}$"
            ):
                in_range("n", tensor, 1, 7, exempt=exempt, max_step=max_step)
            return
        if max_step is not None:
            low, high, exempt = value, min(7, value + max_step), None
            if low < 1:
                return
    assert in_range("n", tensor, 1, 7, exempt=exempt, max_step=max_step) is tensor


def test_offsets_must_ascend_in_steps_that_fit(host_device):
    offsets = torch.arange(700, dtype=torch.int32) * 3
    assert in_range("offsets", offsets, 0, 2097, max_step=3) is offsets
    for value in (1534, 1529):
        offsets[511] = value
        with pytest.raises(RuntimeError, match=f"from 1530 to 1533, got {value}"):
            in_range("offsets", offsets, 0, 2097, max_step=3)


@needs_operators
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_names_the_value(dynamic):
    compiled = torch.compile(doubled, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert compiled(torch.tensor([7, -100])).tolist() == [14, -200]
    with pytest.raises(RuntimeError, match=WORDS):
        compiled(torch.tensor([7, 99]))


@needs_operators
@pytest.mark.parametrize("how", ["strict", "export", "vmap"])
def test_standard_operators_refuse_it_too(how):
    class Doubled(torch.nn.Module):
        def forward(self, values):
            return doubled(values)

    good = torch.tensor([[7, -100], [0, 1]])
    if how == "vmap":
        run = torch.vmap(doubled)
    else:
        run = torch.export.export(Doubled(), (good,), strict=how == "strict").module()
        assert "apex_kernels" not in run.code
    assert torch.equal(run(good), 2 * good)
    for value in (8, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            run(good.masked_fill(good == 1, value))


def run_on_gpu(device, how, value=99):
    values = torch.zeros(1000, dtype=torch.int64, device=device)
    run = torch.compile(doubled, fullgraph=True) if how == "compiled" else doubled
    run(values)
    if how == "replayed":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled(values)
    values[500:] = value
    torch.cuda.set_sync_debug_mode("error")
    try:
        graph.replay() if how == "replayed" else run(values)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "how", ["eager", "replayed", pytest.param("compiled", marks=needs_operators)]
)
def test_a_gpu_prints_the_value_once_and_nothing_waits(cuda, how):
    run_on_gpu(cuda, how, 7)
    assert_refused_on_gpu(WORDS, run_on_gpu, how)


# For each operator that reads indices: an example, the input to spoil, and the error's words.
SPOILT = {
    "cross_entropy": (1, 1, "a label that is not ignored must be from 0 to 4"),
    "linear_cross_entropy": (0, 3, "a label that is not ignored must be from 0 to 12"),
    "rotary": (1, 5, "cu_seqlens, given the tokens and the table, must be from 0 to 6"),
    "experts": (0, 1, "expert_indices must be from 0 to 4"),
    "focal_loss": (0, 1, "cls_targets_at_level must be from -2 to 15"),
    "transducer_joint": (0, 2, "f_len must be from 0 to 3"),
    "transducer_loss": (0, 1, "label must be from 0 to 10"),
}
every_reader = pytest.mark.parametrize("name", [name for name in SPOILT if name in OPERATORS])


def run_spoilt(device, name, wrap=lambda call: call):
    example, place, _ = SPOILT[name]
    case = Case(OPERATORS[name], example, device)
    call = wrap(case.call)
    call(*case.leaves())
    case.inputs[place].fill_(99)
    call(*case.leaves())


@needs_operators
@every_reader
def test_a_compiler_keeps_each_operators_check(name):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=f"{SPOILT[name][2]}, got 99"):
        run_spoilt(torch.device("cpu"), name, torch.compile(backend="aot_eager", fullgraph=True))


@pytest.mark.no_launch
@every_reader
def test_each_operators_kernel_stops_a_gpu(cuda, name):
    assert_refused_on_gpu(f"{SPOILT[name][2]}, got 99", run_spoilt, name)
