"""Every prebuilt variant compiles without spills. `nox -s kernels` runs this with each NVRTC."""

import pytest

from apex._core.nvrtc import Target, find_nvrtc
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
