"""`amp_C`, `apex_C` and the applier. `test_golden.py` has each function's recorded results."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import amp_C
import apex_C
from apex.multi_tensor_apply import MultiTensorApply, multi_tensor_applier
from tests.optimizers.oracle import assert_same
from tests.support import golden
from tests.support.numerics import LAYOUTS, assert_accurate

LIST_CASES = golden.cases("call", "amp_C.multi_tensor")
OBEY_THE_FLAG = ("capturable", "master", "sgd", "lamb_mp")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def new_flag(device, value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


@given(data=st.data())
def test_scale_axpby_and_norms_of_mixed_lists(device, data):
    shape = st.lists(st.sampled_from([0, 1, 3, 8, 70]), max_size=2).map(tuple)
    rows = [((7,), F32), *data.draw(st.lists(st.tuples(shape, st.sampled_from([F32, BF16]))))[:4]]
    layout = st.sampled_from(list(LAYOUTS.values()))
    x, y, out = (
        [data.draw(layout)(torch.randn(shape).to(device, dtype)) for shape, dtype in rows]
        for _ in range(3)
    )
    flag, norms = new_flag(device), torch.stack([t.double().norm() for t in x])

    def check(results, factor):
        assert_accurate(results[0], factor * norms.norm().reshape(1))
        assert_accurate(results[1], factor * norms)

    multi_tensor_applier(amp_C.multi_tensor_axpby, flag, [x, y, out], 2.0, -0.5, -1)
    for a, b, result in zip(x, y, out):
        assert_accurate(result, 2 * a.double() - 0.5 * b.double())
    check(multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [x], True), 1)
    quarter = torch.tensor([0.25], device=device)
    check(multi_tensor_applier(amp_C.multi_tensor_unscale_l2norm, flag, [x], quarter, True), 0.25)
    check(multi_tensor_applier(amp_C.multi_tensor_l2norm_scale, flag, [x, out], 4.0, True), 1)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [out, out], quarter)
    assert_same(out, x)
    assert flag.item() == 0


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("at", [0, 5000, -1])
def test_a_non_finite_input_sets_the_flag(bad, at, device):
    x, out = torch.ones(9001, device=device), torch.zeros(9001, device=device)
    x[at] = bad
    for call in (
        lambda flag: amp_C.multi_tensor_l2norm(1, flag, [[out, x]], None),
        lambda flag: amp_C.multi_tensor_l2norm_scale(1, flag, [[x], [out]], 1.0, None),
        lambda flag: amp_C.multi_tensor_scale(1, flag, [[x], [out]], 2.0),
    ):
        call(flag := new_flag(device))
        assert flag.item() == 1
    assert_same(out, x * 2)


@pytest.mark.parametrize("start", [0, 1])
def test_overflow_in_narrowing_leaves_the_flag_as_it_is(start, device):
    flag, out = new_flag(device, start), torch.zeros(3, dtype=F16, device=device)
    amp_C.multi_tensor_scale(1, flag, [[torch.ones(3, device=device)], [out]], 1e6)
    assert out.isinf().all() and flag.item() == start


def test_shapes_need_not_match(device):
    x, out = torch.randn(4, 6, device=device).t(), torch.zeros(24, device=device)
    amp_C.multi_tensor_scale(1, new_flag(device), [[x], [out]], 1.0)
    assert_same(out, x.flatten())


@pytest.mark.parametrize("case", LIST_CASES)
def test_only_some_functions_obey_the_flag(case, device):
    function, args = golden.resolve(case["target"]), golden.copy_to(case["args"], device)
    unflagged = copy.deepcopy(args)
    args[1].fill_(1)
    function(*args)
    if not case["target"].endswith(OBEY_THE_FLAG):
        function(*unflagged)
    assert_same(args[2:], unflagged[2:])
    assert args[1].item() == 1


def without_tensors(args):
    count = len(args[2][0])
    rest = [x[:0] if torch.is_tensor(x) and x.shape == (count,) else x for x in args[3:]]
    return [*args[:2], [[] for _ in args[2]], *rest]


@pytest.mark.no_launch
@pytest.mark.parametrize("case", LIST_CASES)
def test_empty_lists_do_nothing(case, device):
    args = without_tensors(golden.copy_to(case["args"], device))
    result = golden.resolve(case["target"])(*args)
    assert_same(result, None if case["result"] is None else (torch.zeros(1), torch.zeros(0)))


def test_an_empty_tensor_at_the_end_drops_no_work(device):
    x = [torch.ones(4, device=device), torch.ones(0, device=device)]
    total, each = amp_C.multi_tensor_l2norm_scale(1, new_flag(device), [x, x], 3.0, True)
    assert (total.tolist(), each.tolist(), x[0].tolist()) == ([2], [2, 0], [3] * 4)


def test_sgd_takes_bf16(device):
    g, copy_ = (torch.randn(9, device=device).to(BF16) for _ in range(2))
    p, b = torch.randn(9, device=device), torch.zeros(9, device=device)
    exact = p.double() - 0.1 * 0.5 * g.double()
    lists = [[g], [p], [b], [copy_]]
    amp_C.multi_tensor_sgd(1, new_flag(device), lists, 0, 0.9, 0, 0.1, False, True, False, 0.5)
    assert_accurate(p, exact)
    assert_same([copy_, b], [p.to(BF16), g.float() / 2])


@pytest.mark.parametrize("case", golden.cases("call", "amp_C.multi_tensor_lamb_stage1"))
def test_lamb_stage1_reads_the_norm_from_either_device(case, device):
    results = []
    for place in ("cpu", device):
        args = list(golden.copy_to(case["args"], device))
        args[8] = args[8].to(place)
        amp_C.multi_tensor_lamb_stage1_cuda(*args)
        results.append(args[2])
    assert_same(*results)


def test_lamb_mp_fills_the_copy_and_clips_by_device_values(device):
    g, low = (torch.randn(9, device=device).to(BF16) for _ in range(2))
    p, m, v = (torch.full((9,), value, device=device) for value in (1.0, 0.0, 0.0))
    lr, norm, limit, found_inf, inv_scale = torch.tensor([0.1, 8, 2, 1, 0.5], device=device)
    exact_m = g.double() / 8
    amp_C.multi_tensor_lamb_mp(
        *(1, new_flag(device), [[g], [p], [m], [v], [low]], lr, 0.9, 0.99, 1e-6),
        *(new_flag(device, 1), 1, 0.0, 0, 1, norm, limit, None, found_inf, inv_scale),
    )
    assert_accurate(m, exact_m)
    assert_accurate(p, 1 - 0.1 * g.double())
    assert_same(low, p.to(BF16))


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (lambda x: [[x]], r"must be the lists \[in, out\]"),
        (lambda x: [x, x], r"must be the lists \[in, out\]"),
        (lambda x: [[x, x], [x]], "equally long"),
        (lambda x: [[x, x], [x, x[:2]]], r"tensor_lists\[1\]\[1\] must have 4 elements"),
        (lambda x: [[x, x.int()], [x, x]], r"tensor_lists\[0\]\[1\] must be float32"),
        (lambda x: [[x, x], [x, x.to("meta")]], "on cpu"),
        (lambda x: [[x, x.to("meta")]] * 2, "as noop_flag is"),
        (lambda x: [[x, x], [x, x[:1].expand(4)]], "must not share memory"),
    ],
)
def test_bad_lists_change_nothing(lists, message):
    x = torch.ones(4)
    with pytest.raises(RuntimeError, match=message):
        amp_C.multi_tensor_scale(1, new_flag("cpu"), lists(x), 2.0)
    assert (x == 1).all()


def test_bad_scalars_are_named():
    x, flag = torch.ones(4), new_flag("cpu")
    with pytest.raises(RuntimeError, match="noop_flag must be an int32"):
        amp_C.multi_tensor_scale(1, flag.float(), [[x], [x]], 2.0)
    with pytest.raises(RuntimeError, match="scale must be a number"):
        amp_C.multi_tensor_scale(1, flag, [[x], [x]], x)
    with pytest.raises(RuntimeError, match="arg_to_check"):
        amp_C.multi_tensor_axpby(1, flag, [[x], [x], [x]], 1, 1, 2)
    with pytest.raises(RuntimeError, match="per_tensor_param_norm"):
        amp_C.multi_tensor_lamb_stage2_cuda(1, flag, [[x], [x]], x, x, 0.1, 0.1, None)
    with pytest.raises(RuntimeError, match="growth_tracker"):
        amp_C.update_scale_hysteresis(x[:1], x[:1], flag, x[:1], 2, 0.5, 1, 1)


@pytest.mark.parametrize(
    ("start", "overflows", "scales"),
    [
        (8.0, [0, 0, 1, 0, 1, 1, 1, 0, 0], [8, 16, 16, 16, 16, 8, 4, 4, 8]),
        (2.0**127, [0, 0], [2.0**127] * 2),
    ],
)
def test_update_scale_hysteresis(start, overflows, scales, device):
    state = (torch.tensor([start], device=device), new_flag(device), new_flag(device, 2))
    for overflow, expected in zip(overflows, scales):
        found = torch.tensor([float(overflow)], device=device)
        assert amp_C.update_scale_hysteresis(*state, found, 2.0, 0.5, 2, 2) is state[0]
        assert state[0].item() == expected


def test_the_applier_forwards_to_any_function():
    assert (MultiTensorApply.available, MultiTensorApply.warned) == (True, False)
    assert multi_tensor_applier(lambda *args: args, "flag", [], 1) == (65536, "flag", [], 1)


def test_flatten_and_unflatten():
    tensors = [torch.arange(6).view(2, 3).t(), torch.arange(0), torch.arange(2)]
    flat = apex_C.flatten(tensors)
    views = apex_C.unflatten(flat, tensors)
    assert type(views) is list
    assert_same(views, tensors)
    flat.zero_()
    assert not any(view.any() for view in views)
