"""The parts of the build, and the rules that hold between the packages."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter

import pytest

from apex._core import archs
from apex._core.facts import Facts
from apex._core.family import Guards
from apex._core.guards import first_unmet
from apex._core.lacking import LACKING
from apex._core.nvrtc import Target
from apex_build import backend, distribute, flags, installer, origin, setup_script
from apex_build.errors import BuildError
from apex_build.generate import generated_files
from apex_build.package import CORE, ROOT, Package
from apex_build.toolchain import Toolchain
from tests.install.environments import run

PACKAGES = [CORE, *ROOT.families()]
DENSE = Guards(cublaslt_toolkit="11.4", cublaslt_library="11.6")


@pytest.mark.parametrize(
    "text, expected",
    [
        ("", ""),
        ("8.0;8.6+PTX", "sm_80 sm_86 compute_86"),
        (" 9.0a  7.5, 7.5 ", "sm_75 sm_90"),
        ('"10.0f;12.0"', "sm_100 sm_120"),
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("Turing;Ampere+Tegra", "sm_75 compute_75 sm_87"),
        ("Rubin", "sm_107 compute_107"),
    ],
)
def test_architecture_lists(text, expected):
    assert list(map(str, archs.parse(text))) == expected.split()


@pytest.mark.parametrize("word", ["86", "sm_86", "8.6+", "+PTX", "8.60", "Amper"])
def test_a_word_that_is_no_architecture_is_named(word):
    with pytest.raises(ValueError, match=re.escape(repr(word))):
        archs.parse(f"8.0;{word}")


def test_an_unknown_name_in_the_environment_gets_a_notice(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;Feynman")
    targets, (notice,) = archs.from_environment()
    assert targets == [Target(80)] and "'Feynman'" in notice


@pytest.mark.parametrize(
    "target, gpus",
    [
        (Target(70), [70, 75]),
        (Target(80), [80, 86, 89]),
        (Target(87), [87]),
        (Target(100), [100, 103, 107]),
        (Target(86, ptx=True), [86, 87, 89, 90, 100, 101, 103, 107, 110]),
        (Target(110, ptx=True), [110]),
    ],
    ids=str,
)
def test_tegra_shares_no_machine_code(target, gpus):
    known = [70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 107, 110]
    assert [arch for arch in known if target.runs_on(arch)] == gpus


@pytest.mark.parametrize("archs_named, fails", [("6.0", True), ("6.0 Rubin Feynman", False)])
def test_wheels_for_other_machines_must_hold_kernels(nvrtc, monkeypatch, archs_named, fails):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", archs_named)
    if fails:
        with pytest.raises(BuildError, match="would hold no kernels"):
            Toolchain.for_other_machines()
    else:
        assert Toolchain.for_other_machines().targets[0][0] == nvrtc.target_for(107)


@pytest.mark.parametrize(
    "remote, public",
    [
        ("https://me:se%40cret@example.com:8443/a/b.git", "https://example.com:8443/a/b.git"),
        ("https://token@example.com/b?key=secret", "https://example.com/b"),
        ("ssh://git:secret@example.com:22/b", "ssh://git@example.com:22/b"),
        ("git@example.com:a/b.git", "ssh://git@example.com/a/b.git"),
        ("file:///srv/b", "file://localhost/srv/b"),
        ("/srv/b", "file://localhost/srv/b"),
    ],
)
def test_a_remote_loses_its_credentials(remote, public):
    assert origin.without_credentials(remote) == public


@pytest.mark.parametrize(
    "words, refuses",
    [
        ("install .", False),
        ("install --config-settings --build-option=--cuda_ext --no-binary lxml .", False),
        ("install --config-settings=--global-option=--cuda_ext .", False),
        ("install --global-option=--cuda_ext .", True),
        ("install --no-binary :all: .", True),
    ],
)
def test_an_installer_that_refuses_wheels_is_noticed(words, refuses):
    child = f"from {installer.__name__} import refuses_wheels; print(refuses_wheels())"
    parent = "import os, subprocess as s, sys; s.run([sys.executable, '-c', os.environ['CHILD']])"
    command = [sys.executable, "-c", parent, *words.split()]
    output = subprocess.check_output(command, cwd=ROOT.folder, env={**os.environ, "CHILD": child})
    assert output.decode().strip() == str(refuses)


def test_line_ends_and_the_place_of_a_checkout_leave_its_version_alone(tmp_path):
    def digest(name, text):
        (tmp_path / name / "src").mkdir(parents=True)
        for file in ("pyproject.toml", "src/code.py"):
            (tmp_path / name / file).write_bytes(text)
        return Package(tmp_path / name).source_digest()

    assert digest("unix", b"a\nb\n") == digest("windows", b"a\r\nb\r\n") != digest("new", b"ab\n")


@pytest.mark.parametrize(
    "facts, reason, excludes",
    [
        (Facts(python="3.7.16"), "Python 3.8 or newer, and found 3.7.16", True),
        (Facts(torch="1.9.1", nvrtc="10.2"), "PyTorch 1.12", True),
        (Facts(cublaslt_toolkit="11.3", cublaslt_library="11.5.1"), "from CUDA 11.4", True),
        (Facts(cublaslt_toolkit="11.4", cublaslt_library="11.5.2"), "library 11.6", True),
        (Facts(nvrtc="11.0"), "NVRTC 11.1", False),
        (Facts(arch=61), "compute capability 7.0 or newer, and found 6.1", False),
    ],
)
def test_unmet_guards(facts, reason, excludes):
    unmet = first_unmet(DENSE, facts)
    assert reason in unmet.reason and unmet.excludes == excludes


@pytest.mark.parametrize("facts", [Facts(), Facts("3.13", "2.10", "13.0", 120, "11.8", "11.11.3")])
def test_guards_pass_on_what_is_unknown_or_new(facts):
    assert first_unmet(DENSE, facts) is None


def test_flags(monkeypatch):
    monkeypatch.setenv("APEX_PYPROF", "1")
    settings = {"--build-option": ["--cpp_ext --cuda_ext", "--parallel 8", "--xentropy --tpyo"]}
    assert flags.notices(flags.asked(flags.in_config_settings(settings))) == [
        "--tpyo is not a build flag, and was ignored.",
        "APEX_PYPROF=1 asks for apex.pyprof, which apex-kernels does not have. "
        + LACKING["apex.pyprof"],
    ]


def test_all_of_contrib_does_not_ask_for_the_profiler(monkeypatch):
    monkeypatch.setenv("APEX_ALL_CONTRIB_EXT", "1")
    assert "transducer" in flags.asked([]) and "pyprof" not in flags.asked([])


def test_a_release_that_cannot_start_keeps_the_last_one(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.0")
    earlier = tmp_path / "apex_norm-0.1.0.tar.gz"
    earlier.touch()
    with pytest.raises(BuildError):
        distribute.release(tmp_path)
    assert earlier.exists()


def test_a_package_built_alone_gives_notice_of_a_flag_too(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(CORE.folder)
    backend.build_editable(str(tmp_path), {"--build-option": "--pyprof"})
    assert "--pyprof asks for apex.pyprof" in capsys.readouterr().out


def test_the_sdist_of_core_builds_a_whole_wheel(tmp_path, monkeypatch):
    monkeypatch.chdir(CORE.folder)
    shutil.unpack_archive(tmp_path / backend.build_sdist(str(tmp_path)), tmp_path / "unpacked")
    (folder,) = (tmp_path / "unpacked").iterdir()
    run(sys.executable, "-c", "import backend; backend.build_wheel('dist')", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info" not in name}
    assert files == {path.relative_to(CORE.source).as_posix() for path in CORE.source_files()}


def test_setup_script_takes_flags_on_either_side_of_its_command():
    args = setup_script.parse(["--cpp_ext", "install", "--cuda_ext", "--parallel", "8", "--user"])
    assert args.commands == ["install"] and args.user


def test_generated_files_are_current():
    files = generated_files(ROOT).items()
    stale = [str(path) for path, text in files if not path.exists() or path.read_text() != text]
    assert not stale, "run: nox -s generate"


def test_no_two_packages_own_one_file():
    files = Counter(path.relative_to(p.source) for p in PACKAGES for path in p.source_files())
    assert [path for path, owners in files.items() if owners > 1] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.folder.name)
def test_no_package_imports_another_family(package):
    others = [re.escape(f.private_package) for f in ROOT.families() if f != package]
    pattern = re.compile(rf"(?m)^\s*(?:from|import) (?:{'|'.join(others)})\b")
    assert [path for path in package.source.rglob("*.py") if pattern.search(path.read_text())] == []


@pytest.mark.parametrize("package", [ROOT, *PACKAGES], ids=lambda package: package.folder.name)
def test_no_metadata_names_the_strangers_on_pypi(package):
    text = (package.folder / "pyproject.toml").read_text().partition("[tool.pytest")[0]
    assert not re.search(r'"apex(?:[-_]core)?\s*["\[<>=~;@]', text)
