"""The real families on old and new Pythons, PyTorches and CUDA toolkits."""

import pickle
import shutil
import sys

import pytest

from apex._core.nvrtc import Nvrtc, Target
from apex._linear_attention.delta import plans as delta
from apex_build import kernels
from apex_build.package import ROOT
from tests.install.checkouts import FAMILIES, META_AND_CORE, append_to_kernels
from tests.install.environments import REPOSITORY, downloaded, fetched_layer, run

pytestmark = pytest.mark.slow

STACKS = {
    "oldest": ("3.8", "torch==1.12.1", "numpy<2"),
    "torch2.0": ("3.10", "torch==2.0.1", "numpy<2"),
    "torch2.1": ("3.10", "torch==2.1.2", "numpy<2"),
    "newest": ("3.13", "torch", "numpy"),
}
WHICH_TORCH = "import torch; print(torch.__version__, torch.__file__)"


def conda_toolkit(version):
    def fetch(folder):
        conda = shutil.which("micromamba") or shutil.which("conda")
        assert conda, "this test needs micromamba or conda on PATH"
        channel = ["--override-channels", "-c", "conda-forge"]
        run(conda, "create", "-y", "-p", folder, *channel, f"cudatoolkit={version}")

    return downloaded(f"cudatoolkit {version}", fetch)


@pytest.fixture
def target(environment, stack):
    python, *requirements = STACKS[stack]
    layers = fetched_layer("pip", python=python), fetched_layer(*requirements, python=python)
    return environment(*layers, python=python)


@pytest.mark.parametrize("stack", STACKS)
def test_installs_beside_pytorch(target, real, stack):
    before = target.evaluate(WHICH_TORCH)
    target.install(".", cwd=real, TORCH_CUDA_ARCH_LIST="8.0")
    assert target.evaluate(WHICH_TORCH) == before and "torch" not in target.installed()

    # PyPI's PyTorch 1.12 was built with CUDA 10.2, whose cuBLASLt is too old.
    left_out = {"fused-dense"} if stack == "oldest" else set()
    assert target.ours() == META_AND_CORE | FAMILIES - left_out
    families = target.doctor(fails=bool(left_out))["families"]
    assert {name for name, family in families.items() if family["trouble"]} == left_out


@pytest.mark.parametrize("stack", STACKS)
def test_the_installed_families_pass_the_cpu_tests(target, real, stack):
    target.install(".[test]", STACKS[stack][-1], cwd=real, TORCH_CUDA_ARCH_LIST="8.0")
    options = "-q -n auto --tb=short --ignore tests/install -p tests.install.skip_guarded".split()
    output = target.python("-m", "pytest", *options, cwd=REPOSITORY)
    print(output.splitlines()[-1])


@pytest.mark.parametrize("version", ["11.1.1", "11.3.1"])
def test_old_toolkit_leaves_out_fused_dense_alone(fresh, real, version):
    fresh.install(real, APEX_NVRTC=conda_toolkit(version), TORCH_CUDA_ARCH_LIST="8.9")
    assert fresh.ours() == META_AND_CORE | FAMILIES - {"fused-dense"}
    assert fresh.prebuilt_targets("optimizers") == fresh.prebuilt_targets("norm") == {"sm_86"}
    reason = f"it needs cuBLASLt from CUDA 11.4 or newer, and found {version[:4]}"
    assert reason in fresh.evaluate("import apex.fused_dense", fails=True)
    assert reason in fresh.doctor(fails=True)["families"]["fused-dense"]["why"]


@pytest.fixture(scope="module")
def used_variants(tmp_path_factory):
    """Enough of those that the tests launch to have every type and switch of every kernel."""
    folder = tmp_path_factory.mktemp("variants")
    options = ["-q", "-n", "auto", "-m", "emulated", "-p", "tests.install.record_variants"]
    run(sys.executable, "-m", "pytest", *options, cwd=REPOSITORY, VARIANTS_FOLDER=folder)
    used = {variant for path in folder.iterdir() for variant in pickle.loads(path.read_bytes())}
    first_with = {}
    for variant in sorted(used, key=str):
        choices = [pair for pair in variant.constants if isinstance(pair[1], (bool, str))]
        for choice in [None, *choices]:
            first_with.setdefault((variant.source, choice), variant)
    return set(first_with.values())


@pytest.mark.parametrize("version, arch", [("11.1.1", 70), ("11.3.1", 86)])
def test_every_kernel_compiles_with_an_old_toolkit(used_variants, version, arch):
    families = [family for family in ROOT.families() if family.family_name != "fused-dense"]
    sources = {path for family in families for path in family.source.rglob("*.cu")}
    assert sources <= {variant.source for variant in used_variants}
    # Thread block clusters and Hopper's instructions are chosen only where the compiler knows them.
    oldest = {"delta": delta.OLDEST_ARCH}  # By the source's folder.
    wanted = [
        (variant, Target(max(arch, oldest.get(variant.source.parent.name, 0))))
        for variant in used_variants
        if variant.source in sources and not variant.only_arch
        if dict(variant.constants).get("CLUSTER", 1) == 1
    ]
    kernels.compile_all(Nvrtc(str(conda_toolkit(version) / "lib" / "libnvrtc.so")), wanted)


def test_syntax_error_in_a_kernel_costs_that_family_alone(fresh, real):
    append_to_kernels(real, "norm", "a planted error")
    fresh.install(".", cwd=real)
    assert fresh.ours() == META_AND_CORE | FAMILIES - {"norm"}
    error = fresh.evaluate("import apex.normalization", fails=True)
    assert "left out: a kernel does not compile" in error
    families = fresh.doctor(fails=True)["families"]
    assert "a planted error" in families.pop("norm")["log"]
    assert not any(family["trouble"] for family in families.values())
