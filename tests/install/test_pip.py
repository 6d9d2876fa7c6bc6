"""`pip install` from a checkout, of everything and of single families."""

import re
import shutil

import pytest

from tests.install.checkouts import META_AND_CORE, TOYS, append_to_kernels, commit, write_toy
from tests.install.environments import GIT, fetched_layer, find_python, run

pytestmark = pytest.mark.slow


def install_without_asking_for_our_names(target, *args, **options):
    """They are unclaimed, so an index could answer with a stranger's code."""
    output = target.install("-vv", *args, **options)
    searched = re.findall(r"to search for versions of (\S+):", output)
    assert searched and not [name for name in searched if "apex" in name]


def test_plain_install_needs_no_compiler_and_outlives_the_checkout(fresh, toys):
    install_without_asking_for_our_names(fresh, ".[alpha]", cwd=toys)
    shutil.rmtree(toys)
    assert fresh.ours() == META_AND_CORE | TOYS
    assert {name for name in fresh.installed() if "apex" not in name} <= {"packaging"}
    assert fresh.prebuilt_targets("alpha")
    assert fresh.doctor()["ok"]
    fresh.pip("check")


def test_stray_nvcc_and_cuda_home_have_no_effect(fresh, toys, tmp_path):
    toolkit = tmp_path / "cuda-12.3"
    for name in ("bin/nvcc", "lib64/libnvrtc.so.12"):
        (toolkit / name).parent.mkdir(parents=True)
        (toolkit / name).write_text(f"#!/bin/sh\n: > '{tmp_path}/ran'\necho 'release 12.3'\n")
        (toolkit / name).chmod(0o755)
    fresh.install(toys)
    without = fresh.installed()
    fresh.install(toys, PATH=toolkit / "bin", CUDA_HOME=toolkit, CUDA_PATH=toolkit)
    assert fresh.installed() == without
    assert not (tmp_path / "ran").exists()


def test_platform_without_nvrtc_compiles_nothing(environment, toys):
    target = environment(fetched_layer("pip", "setuptools"))
    (target.site / "musl.pth").write_text("import platform; platform.libc_ver = lambda: ('', '')")
    target.install("--no-deps", toys / "packages" / "apex-alpha")
    assert target.ours() == {"alpha"} and not target.prebuilt_targets("alpha")


def test_one_family_from_git(fresh, repository):
    fresh.install(f"{commit(repository)}#subdirectory=packages/apex-alpha", PATH=GIT)
    assert fresh.ours() == {"kernels-core", "alpha"} and fresh.doctor()["ok"]
    assert all(" @ git+file://" in line for line in fresh.frozen())


@pytest.mark.parametrize("isolation", [[], ["--no-build-isolation"]], ids=["isolated", "not"])
def test_uv(environment, torch_layer, toys, isolation):
    target, uv = environment(torch_layer), fetched_layer("uv") / "bin" / "uv"
    # uv does not look into layers, and would fetch another PyTorch.
    (toys / "excluded.txt").write_text("torch")
    options = ["--system-certs", "--excludes", "excluded.txt", "--python", target.executable]
    run(uv, "pip", "install", *options, *isolation, ".", cwd=toys, **target.variables)
    assert target.ours() == META_AND_CORE | TOYS and target.prebuilt_targets("alpha")

    (toys / "packages/apex-plain/src/apex/plain/added.py").write_text("print('added')")
    run(uv, "pip", "install", *options, *isolation, ".", cwd=toys, **target.variables)
    assert target.evaluate("import apex.plain.added") == "added"


def test_editable_install_follows_the_source(fresh, toys):
    fresh.install("-e", toys)
    (toys / "packages/apex-alpha/src/apex/alpha/added.py").write_text("print('added')")
    assert fresh.evaluate("import apex.alpha.added") == "added"
    assert not fresh.metadata_that_names(fresh.variables["APEX_CACHE_DIR"])
    assert fresh.doctor()["ok"]


def test_families_install_in_turn_and_uninstall_cleanly(fresh, toys):
    install_without_asking_for_our_names(fresh, "./packages/apex-alpha", cwd=toys)
    assert fresh.ours() == {"kernels-core", "alpha"}
    error = fresh.evaluate("import apex.beta", fails=True)
    assert "pip install ./packages/apex-beta" in error

    fresh.install("./packages/apex-beta", cwd=toys)
    assert fresh.ours() == {"kernels-core", "alpha", "beta"} and fresh.doctor()["ok"]
    fresh.pip("uninstall", "-y", "apex-alpha")
    assert not list(fresh.site.rglob("*alpha*"))
    assert all(any(path.iterdir()) for path in fresh.site.rglob("*") if path.is_dir())
    script = "import apex; print(hasattr(apex, 'alpha'), hasattr(apex, 'beta'))"
    assert fresh.evaluate(script) == "False True"


@pytest.mark.parametrize("order", ["kernels-core alpha plain", "alpha kernels-core plain"])
def test_nothing_is_left_to_import_in_any_order_of_uninstalling(fresh, toys, order):
    fresh.install(toys, APEX_FAMILIES="alpha,plain")
    fresh.evaluate("import apex.alpha, apex.contrib, apex.plain")
    for name in order.split():
        fresh.pip("uninstall", "-y", f"apex-{name}")
    assert "No module named 'apex'" in fresh.evaluate("import apex", fails=True)


def test_families_install_together(fresh, toys):
    fresh.install("./packages/apex-alpha", "./packages/apex-plain", cwd=toys)
    assert fresh.ours() == {"kernels-core", "alpha", "plain"} and fresh.doctor()["ok"]


def test_subset_and_adding_to_it(fresh, toys):
    assert "Choose from alpha, beta, plain" in fresh.install(toys, APEX_FAMILIES="x", fails=True)
    fresh.install(toys, APEX_FAMILIES="alpha,plain")
    assert fresh.ours() == META_AND_CORE | {"alpha", "plain"} and fresh.doctor()["ok"]
    fresh.install(toys / "packages" / "apex-beta")
    assert fresh.ours() == META_AND_CORE | TOYS and fresh.doctor()["ok"]
    fresh.pip("check")


def test_reinstall_takes_an_edited_kernel(fresh, toys):
    fresh.install(toys)
    before, kernels = fresh.installed(), set(fresh.site.rglob("prebuilt/alpha*"))
    append_to_kernels(toys, "alpha", "// Edited.\n")
    fresh.install(toys)
    changed = {name for name, version in fresh.installed().items() if version != before[name]}
    assert changed == {"apex-alpha", "apex-kernels"}
    after = set(fresh.site.rglob("prebuilt/alpha*"))
    assert len(after) == len(kernels) and not after & kernels


def test_doctor_spots_a_family_that_a_reinstall_left_behind(fresh, toys):
    fresh.install(toys)
    append_to_kernels(toys, "alpha", "nonsense")
    fresh.install(toys)
    (problem,) = fresh.doctor(fails=True)["problems"]
    assert "apex-alpha is from an earlier install" in problem["what"]
    write_toy(toys, "alpha")
    fresh.install(toys / "packages" / "apex-alpha")
    assert fresh.doctor()["ok"]


def test_guard_sees_pytorch_through_isolation(fresh, toys):
    write_toy(toys, "beta", 'torch="99.0"')
    reason = "it needs PyTorch 99.0 or newer, and found"
    assert reason in fresh.install(toys / "packages" / "apex-beta", fails=True)
    assert reason in fresh.install(".[beta]", cwd=toys, fails=True)
    assert fresh.ours() == set()
    fresh.install(".[alpha]", cwd=toys)
    assert fresh.ours() == META_AND_CORE | {"alpha", "plain"}
    assert reason in fresh.evaluate("import apex.beta", fails=True)


def test_install_fails_if_no_family_builds(fresh, toys):
    append_to_kernels(toys, "alpha", "nonsense")
    output = fresh.install(toys, APEX_FAMILIES="alpha", fails=True)
    assert "no family could be built" in output and "alpha.cu" in output
    assert fresh.ours() == set()


@pytest.mark.parametrize("folder", [".", "packages/apex-alpha"])
def test_older_python_gets_the_refusal_of_pip(toys, tmp_path, folder):
    run(find_python("3.7"), "-m", "venv", tmp_path / "old")
    output = run(tmp_path / "old/bin/pip", "install", toys / folder, fails=True)
    assert "requires a different Python: 3.7" in output and "Traceback" not in output
