"""`python -m apex` and the import errors, on the toy families. Needs no index."""

import shutil
from pathlib import Path

import pytest
import torch

from apex._core.nvrtc import find_nvrtc
from apex_build.tools import find_ninja
from tests.install import checkouts
from tests.install.environments import Environment, borrow

WITHOUT_A_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def installed_site(tmp_path_factory, cache, torch_layer):
    """`alpha` has a kernel for sm_80, and `beta` did not compile."""
    folder = tmp_path_factory.mktemp("installed")
    toys = checkouts.toy_checkout(folder / "apex")
    checkouts.append_to_kernels(toys, "beta", "a planted error")
    tools = borrow(tmp_path_factory.mktemp("tools"), "pip", "hatchling")
    target = Environment(folder, [tools, torch_layer], cache)
    target.install(
        *("--no-index", "--no-build-isolation", "--no-compile", toys),
        PATH=Path(find_ninja()).parent,
        APEX_NVRTC=find_nvrtc().path,
        TORCH_CUDA_ARCH_LIST="8.0",
    )
    return target.site


@pytest.fixture
def bare(environment, installed_site, tmp_path):
    """A copy of that install, without PyTorch."""
    target = environment(borrow(tmp_path / "packaging", "packaging"))
    ignore = shutil.ignore_patterns("layers.pth")
    shutil.copytree(installed_site, target.site, ignore=ignore, dirs_exist_ok=True)
    target.variables["APEX_CACHE_DIR"] = tmp_path / "cache"
    return target


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def problems(target, module="apex doctor"):
    found = target.doctor(module, fails=True)["problems"]
    return "\n".join(f"{problem['what']}. {problem['remedy']}" for problem in found)


def test_doctor_says_what_each_family_does_and_why(bare, torch_layer):
    bare.add_layers(torch_layer)
    diagnosis = bare.doctor(fails=True, **WITHOUT_A_GPU)
    alpha, beta, plain = diagnosis["families"].values()
    assert (alpha["state"], beta["state"], plain["state"]) == ("fallback", "absent", "python")
    assert "no NVIDIA GPU" in alpha["why"] and not alpha["trouble"]
    assert "does not compile" in beta["why"] and "a planted error" in beta["log"]
    assert diagnosis["torch"] == torch.__version__ and diagnosis["problems"] == []


@pytest.mark.gpu
def test_doctor_launches_kernels_and_explains_a_fallback(bare, torch_layer):
    bare.add_layers(torch_layer)
    for path in bare.site.glob("apex/_alpha/prebuilt/*"):
        path.unlink()
    alpha = bare.doctor(fails=True, APEX_NO_JIT=1)["families"]["alpha"]
    assert alpha["trouble"] and "APEX_NO_JIT" in alpha["why"]
    bare.python("-m", "apex", "warmup")
    alpha = bare.doctor(fails=True, APEX_NO_JIT=1)["families"]["alpha"]
    assert (alpha["state"], alpha["why"]) == ("kernels", "launched alpha (cache)")


def test_doctor_survives_a_family_that_crashes(bare, torch_layer):
    bare.add_layers(torch_layer)
    write(bare.site / "apex/alpha/__init__.py", "import os; os._exit(9)")
    alpha, _, plain = bare.doctor(fails=True)["families"].values()
    assert "died with status 9" in alpha["why"] and plain["state"] == "python"


def test_doctor_blames_a_crash_at_exit_on_no_other_family(bare, torch_layer):
    bare.add_layers(torch_layer)
    source = "import atexit, os; atexit.register(os._exit, 6); raise RuntimeError('planted')"
    write(bare.site / "apex/alpha/__init__.py", source)
    alpha, _, plain = bare.doctor(fails=True)["families"].values()
    assert "planted" in alpha["why"] and plain["state"] == "python"


def test_doctor_spots_settings_that_would_raise(bare, tmp_path):
    settings = {"APEX_NVRTC": tmp_path / "nothing", "APEX_STRICT": "2", "APEX_NO_JIT": "maybe"}
    settings.update(APEX_CACHE_DIR="~nobody-here/x", APEX_ALPHA="fast")
    found = [problem["what"] for problem in bare.doctor(fails=True, **settings)["problems"]]
    assert {what.partition(" must ")[0] for what in found} >= set(settings)


@pytest.mark.parametrize(
    "source, message",
    [
        (None, "PyTorch is not installed"),
        ("raise ImportError('undefined symbol: cublas')", "undefined symbol: cublas"),
        ("import os; os._exit(11)", "died with status 11"),
    ],
    ids=["missing", "raises", "crashes"],
)
def test_doctor_without_a_working_pytorch(bare, source, message):
    if source is not None:
        write(bare.site / "torch/__init__.py", source)
    output = bare.python("-m", "apex", "doctor", fails=True)
    assert message in output and "pip install" in output and "Traceback" not in output


@pytest.mark.parametrize(
    "version, summary, who",
    [
        ("0.1", "PyTorch Extensions written by NVIDIA", "NVIDIA Apex"),
        ("0.9.10.dev0", "A toolkit for Pyramid", "unrelated PyPI project"),
    ],
)
def test_doctor_spots_another_apex(bare, version, summary, who):
    text = f"Metadata-Version: 2.1\nName: apex\nVersion: {version}\nSummary: {summary}\n"
    write(bare.site / f"apex-{version}.dist-info/METADATA", text)
    assert who in problems(bare) and "pip uninstall -y apex " in problems(bare)
    write(bare.site / "apex/__init__.py", "import pyramid")
    found = problems(bare, "apex_doctor")
    assert who in found and "replaced or deleted, such as apex/__init__.py" in found


def test_doctor_spots_skew_and_megatron(bare):
    (path,) = bare.site.glob("apex_kernels_core-*/METADATA")
    path.write_text(path.read_text().replace("+h", "+h1", 1))
    write(bare.site / "megatron/core/__init__.py")
    found = problems(bare)
    assert "version skew: apex-alpha was built for" in found
    assert "Megatron is installed without apex-norm" in found


def test_absent_family_gives_its_reason_in_the_errors_that_clients_catch(bare):
    script = """
import apex
assert not hasattr(apex, "beta")
try:
    from apex import beta
except ModuleNotFoundError as error:
    print(error)
"""
    assert "apex-beta, which was left out: a kernel does not compile" in bare.evaluate(script)
    assert bare.evaluate("import importlib.util as u; print(u.find_spec('apex.beta'))") == "None"
    assert "left out" in bare.evaluate("import apex, beta_cuda", fails=True)
    (bare.site / "apex/beta/__pycache__").mkdir(parents=True)
    assert "left out" in bare.evaluate(script)


def test_check_names_the_family_to_install(bare, tmp_path):
    write(tmp_path / "program.py", "import apex.alpha, beta_cuda")
    output = bare.python("-m", "apex", "check", tmp_path / "program.py", fails=True)
    assert "present        apex.alpha" in output and "not installed  beta_cuda" in output
    assert "apex-beta, which was left out" in output


def test_a_compiler_log_in_metadata_names_no_cache(bare, cache):
    assert bare.metadata_that_names("a planted error") and not bare.metadata_that_names(cache)


def test_guards_apply_again_at_run_time(bare):
    write(bare.site / "torch/__init__.py")
    write(bare.site / "torch/version.py", "__version__ = '1.11.0+cu113'\ncuda = '11.3'")
    reason = "it needs PyTorch 1.12 or newer, and found 1.11.0"
    script = "import apex; assert not hasattr(apex, 'alpha'); import apex.alpha"
    assert reason in bare.evaluate(script, fails=True)
    assert bare.doctor(fails=True)["families"]["alpha"]["why"] == reason


def test_wheel_on_an_old_cublaslt_still_imports(bare):
    write(bare.site / "torch/__init__.py")
    write(bare.site / "torch/version.py", "__version__ = '1.12.1+cu113'\ncuda = '11.3'")
    path = bare.site / "apex/_alpha/family.py"
    path.write_text(path.read_text().replace("Guards()", "Guards(cublaslt_toolkit='11.4')"))
    script = "import apex; print(apex.alpha and apex._alpha.family.FAMILY.guards.cublaslt_toolkit)"
    assert bare.evaluate(script) == "11.4"


def test_warmup_and_cache_need_neither_pytorch_nor_a_gpu(bare):
    def apex(*args, **options):
        return bare.python("-m", "apex", *args, APEX_NVRTC=find_nvrtc().path, **options)

    assert "--arch 9.0" in apex("warmup", fails=True, **WITHOUT_A_GPU)
    assert "not an installed family" in apex("warmup", "beta", "--arch", "8.0", fails=True)
    assert apex("warmup", "--arch", "7.5 8.6", APEX_NO_JIT=1).splitlines() == [
        "sm_75 alpha: 1 compiled",
        "sm_86 alpha: 1 in the wheel",
    ]
    assert apex("warmup", "--arch", "8.7").splitlines() == ["sm_87 alpha: 1 compiled"]
    next(bare.variables["APEX_CACHE_DIR"].glob("kernels/*.sm_87")).unlink()
    assert "must name a folder" in apex("cache", fails=True, APEX_CACHE_DIR="~nobody-here/x")
    assert "1 cached already" in apex("warmup", "--shared", TORCH_CUDA_ARCH_LIST="7.5")
    (entry,) = bare.variables["APEX_CACHE_DIR"].glob("kernels/*")
    assert entry.stat().st_mode & 0o777 == 0o644
    assert "1 kernels" in apex("cache")

    write(entry.with_name("notes.txt"))
    assert "Removed 1 files" in apex("cache", "clear")
    assert [path.name for path in entry.parent.iterdir()] == ["notes.txt"]
