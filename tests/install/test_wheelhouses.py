"""The nox sessions that build for other machines, and installs from what they write."""

import os
import re
import shutil
import zipfile

import pytest

from apex import __version__
from tests.install.checkouts import FAMILIES, META_AND_CORE, TOYS, append_to_kernels
from tests.install.environments import REPOSITORY, borrow, fetched_layer

pytestmark = pytest.mark.slow

ARCHS = {
    "cu118": {70, 75, 80, 86, 89, 90},
    "cu121": {70, 75, 80, 86, 89, 90},
    "cu128": {70, 75, 80, 86, 89, 90, 100, 120},
    "cu130": {75, 80, 86, 89, 90, 100, 120},
}


@pytest.fixture
def nox(environment):
    def run(session, checkout, **variables):
        builder = environment(fetched_layer("nox"))
        builder.python("-m", "nox", "-s", session, cwd=checkout, **variables)
        return checkout / "dist" / session.rpartition("-")[2]

    return run


def install_from(target, wheelhouse, *names, **options):
    return target.install("--no-index", "--find-links", wheelhouse, *names, **options)


def test_each_toolkit_replaces_the_one_before(nox, fresh, toys):
    for toolkit in ("cu128", "cu118", "cu130", "cu121"):
        wheelhouse = nox(f"build-{toolkit}", toys)
        install_from(fresh, wheelhouse, *wheelhouse.glob("apex_kernels-*.whl"))
        assert fresh.ours() == META_AND_CORE | TOYS
        assert fresh.installed()["apex-alpha"].startswith(f"{__version__}+{toolkit}.")
        assert fresh.prebuilt_targets("alpha") == {f"sm_{arch}" for arch in ARCHS[toolkit]}


def test_wheelhouse_with_a_family_left_out(nox, fresh, toys):
    append_to_kernels(toys, "beta", "nonsense")
    wheelhouse = nox("build-cu118", toys, TORCH_CUDA_ARCH_LIST="7.5;8.6+PTX")
    table = (wheelhouse / "BUILD.txt").read_text()
    assert re.search(r"apex-alpha +built", table) and "beta.cu" in table
    assert re.search(r"apex-beta +left out: a kernel does not compile", table)

    for name in ("apex-beta", "apex-kernels[beta]"):
        assert "a kernel does not compile" in install_from(fresh, wheelhouse, name, fails=True)
    install_from(fresh, wheelhouse, "apex-alpha")
    assert fresh.ours() == {"kernels-core", "alpha"}
    assert fresh.prebuilt_targets("alpha") == {"sm_75", "sm_86", "compute_86"}
    install_from(fresh, wheelhouse, "apex-kernels")
    assert fresh.ours() == META_AND_CORE | {"alpha", "plain"}


def test_release_without_kernels_fails(nox, toys):
    assert not list(nox("release", toys, TORCH_CUDA_ARCH_LIST="6.0", fails=True).glob("*"))


def test_release(nox, environment, torch_layer, toys, tmp_path):
    files = sorted(nox("release", toys).iterdir())
    assert len(files) == 2 * len(META_AND_CORE | TOYS)
    environment(fetched_layer("twine")).python("-m", "twine", "check", "--strict", *files)
    for path in files:
        assert "+" not in path.name
        project = tmp_path / "index" / path.name.partition("-")[0].replace("_", "-")
        project.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, project)
        links = "".join(f'<a href="{f.name}">{f.name}</a>' for f in project.glob("apex_*"))
        (project / "index.html").write_text(f"<!DOCTYPE html>{links}")
        if path.suffix == ".whl":
            with zipfile.ZipFile(path) as wheel:
                (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
                assert not re.search(r"(?m)^Requires-Dist:.*[@+]", wheel.read(name).decode())
    shutil.rmtree(toys)

    def install(*args):
        target = environment(fetched_layer("pip", "packaging"), torch_layer)
        target.install(*args)
        assert target.prebuilt_targets("alpha") and target.doctor()["ok"]
        return target.ours()

    index = ["--index-url", (tmp_path / "index").as_uri()]
    assert install(*index, "apex-alpha") == {"kernels-core", "alpha"}
    assert install(*index, "apex-kernels[beta]") == META_AND_CORE | TOYS
    assert install(*tmp_path.glob("index/*/*.tar.gz")) == META_AND_CORE | TOYS


def test_example_runs_from_wheels_outside_the_checkout(nox, fresh, real):
    wheelhouse = nox("build-cu118", real, TORCH_CUDA_ARCH_LIST="9.0")
    install_from(fresh, wheelhouse, "apex-kernels")
    assert fresh.ours() == META_AND_CORE | FAMILIES
    shutil.rmtree(real)
    fresh.add_layers(fetched_layer("tqdm"))
    train_example(fresh, "--size", "tiny")


@pytest.mark.gpu
def test_cu118_wheelhouse_trains_without_compiling(nox, environment, torch_layer, real, tmp_path):
    """On a machine with no index, name a wheelhouse from elsewhere in APEX_TEST_WHEELHOUSE."""
    wheelhouse = os.environ.get("APEX_TEST_WHEELHOUSE") or nox("build-cu118", real)
    tools = borrow(tmp_path / "tools", "pip", "tqdm")
    target = environment(tools, torch_layer)
    install_from(target, wheelhouse, "apex-kernels")
    strict = {"APEX_STRICT": 1, "APEX_NO_JIT": 1, "APEX_CACHE_DIR": tmp_path / "empty"}
    output = train_example(target, **strict)
    assert "CUDA kernel" in output and "PyTorch operations" not in output
    assert not (tmp_path / "empty").exists()

    families = target.doctor()["families"]
    assert {families[name]["state"] for name in FAMILIES} <= {"kernels", "python"}


def train_example(target, *args, **variables):
    examples = shutil.copytree(REPOSITORY / "examples", target.folder / "examples")
    output = target.python(examples / "train_gpt.py", "--steps", 30, *args, **variables)
    ours, plain = (
        [float(x) for x in re.search(rf"^{name} +([\d.]+) +([\d.]+)", output, re.M).groups()]
        for name in ("apex-kernels", "plain PyTorch")
    )
    print(output[output.index("first loss") :])
    assert ours[1] < ours[0] - 0.5
    assert ours == pytest.approx(plain, abs=0.05)
    return output
