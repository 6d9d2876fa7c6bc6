"""Every prebuilt variant compiles without spills. `nox -s kernels` runs this with each NVRTC."""

from itertools import product

import pytest

from apex._attention.varlen.hopper import plans as attention
from apex._core import archs
from apex._core.nvrtc import Target, find_nvrtc
from apex._dense.activations import GELU_ERF, GELU_TANH, SILU
from apex._dense.products.hopper import plans as hopper
from apex._linear_attention.delta import plans as delta
from apex._norm.branch import plans as branch
from apex_build import kernels
from apex_build.package import ROOT

pytestmark = pytest.mark.slow

FAMILIES = {family.family_name: family for family in ROOT.families() if family.has_kernels}


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", FAMILIES)
def test_prebuilt_variants_compile_without_spills(name, arch):
    variants = FAMILIES[name].load_family().prebuilt(arch)
    outputs = kernels.compile_all(find_nvrtc(), [(variant, Target(arch)) for variant in variants])
    assert outputs
    local_bytes = {str(output.variant): output.read().local_bytes for output in outputs}
    assert {variant: size for variant, size in local_bytes.items() if size != 0} == {}


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_the_hopper_product_compiles_without_spills_or_waits(dtype):
    nvrtc = find_nvrtc()
    if nvrtc.version < (12, 0):
        pytest.skip("needs NVRTC 12")
    gelus = product((hopper.ACTIVATE, hopper.THROUGH_ACTIVATION), (GELU_TANH, GELU_ERF))
    gates = product((hopper.GATE, hopper.THROUGH_GATE), (SILU, GELU_TANH, GELU_ERF))
    variants = [
        hopper.product(dtype, *epilogue, by_rows)
        for epilogue, by_rows in product((*gelus, *gates), (False, True))
    ]
    variants.append(hopper.product(dtype, hopper.GATE, SILU, by_rows=False, narrow=True))
    variants.append(hopper.product(dtype, hopper.THROUGH_GATE, SILU, by_rows=True, narrow=True))
    for variant in variants:
        compiled = nvrtc.compile(variant, Target(hopper.ARCH, specific=True))
        # The assembler says so if it ignores a register count, or waits for each product.
        assert compiled.local_bytes == 0 and "Performance Loss" not in compiled.log, variant


@pytest.mark.parametrize("width", attention.WIDTHS)
@pytest.mark.parametrize(("dtype", "capped"), [("bf16", False), ("f16", True)])
def test_attention_compiles_without_spills_or_waits(dtype, capped, width):
    nvrtc = find_nvrtc()
    if nvrtc.version < (12, 0):
        pytest.skip("needs NVRTC 12")
    for variant in attention.variants(dtype, width, capped):
        compiled = nvrtc.compile(variant, Target(attention.ARCH, specific=True))
        assert compiled.local_bytes == 0 and "Performance Loss" not in compiled.log, variant


def test_no_two_wheels_hold_the_same_kernel():
    families = [package.load_family() for package in FAMILIES.values()]
    keys = [key for family in families for key in {each.key() for each in family.prebuilt(90)}]
    assert keys and len(keys) == len(set(keys))


@pytest.mark.parametrize(
    ("stream", "cols"), [*product(("bf16", "f32"), (768, 3072)), ("bf16", 5120)]
)
def test_the_branch_compiles_without_spills(stream, cols):
    """With every option at once, wider fp32 rows spill a few words."""
    form = branch.Form(cols, "f32", "f32", True, True, True, True)
    matrices = {**dict.fromkeys("YSX", "bf16"), **dict.fromkeys("DHR", stream)}
    variants = [branch.backward(form, matrices, (sums,) * 3, False) for sums in (False, True)]
    for variant in (branch.forward(form, "bf16", stream, "f32", "bf16", stream), *variants):
        assert find_nvrtc().compile(variant, Target(90)).local_bytes == 0, variant


@pytest.mark.parametrize(
    ("arch", "dtype", "width", "group"),
    [(90, "bf16", 128, 2), (80, "bf16", 128, 1), (86, "f16", 128, 3), (90, "bf16", 64, 4)],
)
def test_the_delta_rule_compiles_without_spills(arch, dtype, width, group):
    plan = delta.plan(dtype, "f32", dtype, width, width, group, archs.shared_bytes(arch))
    for variant in (plan.prepare, plan.outputs, plan.states, plan.gradients):
        assert find_nvrtc().compile(variant, Target(arch)).local_bytes == 0, variant
