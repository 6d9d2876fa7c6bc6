"""Each way of laying a row over threads, and each option, against fp64."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex._core.gpu import Kernel, get_gpu
from apex._norm.row_norm import launch, plans
from tests.norm.oracle import BF16, F16, F32, check
from tests.support.driver import Card
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS


@pytest.mark.parametrize(
    ("rows", "cols", "centered", "dtype"),
    [
        (70, 5, True, F32),
        (900, 128, False, BF16),
        (150, 768, True, BF16),
        (50, 1000, True, F16),
        (41, 4096, False, F32),
        (45, 4097, True, BF16),
        (9, 40000, True, BF16),
        (9, 32771, False, F32),
        (10, 140001, True, BF16),
    ],
    ids=str,
)
def test_widths(device, rows, cols, centered, dtype):
    check(device, rows, cols, centered, dtype)


@pytest.mark.parametrize(
    "cols", [1, 2, 64, 128, 768, 1024, 1152, 2560, 4096, 4097, 5120, 8192, 12288, 16384, 65536]
)
@pytest.mark.parametrize("centered", [False, True])
def test_enough_rows_to_keep_every_block_looping(cuda, cols, centered):
    # With one or two columns, dx is what is left of terms that cancel.
    check(cuda, 2**25 // max(cols, 128) + 3, cols, centered, ulps=32 if cols > 2 else 2**13)


@pytest.mark.parametrize(
    "options",
    [
        {"x": BF16, "weight": F32, "residual": F32},
        {"x": F32, "y": BF16},
        {"x": F32, "y": BF16, "zero_centered": True, "memory_efficient": True},
        {"x": F16, "weight": None, "bias": F32, "residual": F16},
    ],
    ids=str,
)
def test_options(device, options):
    check(device, 37, 768, True, **options)


@given(
    rows=st.integers(1, 200),
    cols=st.integers(50, 56),
    layout=st.sampled_from(list(LAYOUTS.values())),
)
def test_any_rows_and_strides(device, rows, cols, layout):
    check(device, rows, cols, True, F16, residual=F32, layout=layout)


def test_one_shape_in_every_layout_by_turns(device):
    for layout in [*LAYOUTS.values()] * 2:
        check(device, 9, 52, True, F16, residual=F32, layout=layout)


dtypes = st.sampled_from(FLOAT_DTYPES)


@given(
    rows=st.integers(1, 70),
    cols=st.one_of(st.integers(3, 300), st.integers(300, 9000), st.integers(9000, 150000)),
    centered=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "x": dtypes,
            "y": dtypes,
            "weight": st.none() | dtypes,
            "bias": st.none() | dtypes,
            "residual": st.none() | dtypes,
            "zero_centered": st.booleans(),
            "memory_efficient": st.booleans(),
        }
    ),
)
def test_any_width_dtypes_and_options(real_device, rows, cols, centered, options):
    check(real_device, min(rows, 2**19 // cols), cols, centered, **options)


@given(cols=st.integers(1, 2**19), arch=st.sampled_from([70, 75, 80, 86, 90, 120]))
def test_plans_cover_the_row_and_fit_the_chip(cols, arch):
    chip = plans.Chip.of(arch)
    for width in (cols, cols // 8 + 1, cols // 64 + 1, cols // 64 * 8 + 8):
        for t in ("bf16", "f32"):
            forward = plans.ForwardProblem(width, True, t, t, t, t, t, t)
            backward = plans.BackwardProblem(width, True, t, t, t, t, t, t, dtotal=t)
            for plan in (plans.plan(forward, chip), plans.plan(backward, chip)):
                layout = plan.layout
                span = layout.row_threads * layout.vecs * forward.vec
                assert span * layout.cluster * plan.parts >= width
                assert layout.threads <= 1024 and layout.threads % 32 == 0
                assert layout.cluster <= chip.max_cluster
                assert plan.variants[0].shared_bytes <= chip.shared_bytes


@pytest.mark.parametrize("largest", [8, 4, 1])
def test_a_cluster_that_does_not_fit_gives_way_to_another_plan(stand_in, monkeypatch, largest):
    stand_in.cards[0] = Card(clusters=0)
    ask = Kernel.resident_clusters
    monkeypatch.setattr(
        Kernel, "resident_clusters", lambda self, size: 3 if size <= largest else ask(self, size)
    )
    forward = plans.ForwardProblem(65536, True, *["bf16"] * 4)
    for problem in (forward, plans.BackwardProblem(65536, True, *["bf16"] * 6)):
        layout = launch.Loaded(get_gpu(0), problem).layout
        assert layout.cluster <= largest and (layout.cluster == largest or layout.split)
