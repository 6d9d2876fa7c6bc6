"""The parts of the build, and the rules that hold between the packages."""

import re
from collections import Counter

import pytest

from apex._core import archs
from apex._core.facts import Facts
from apex._core.family import Guards
from apex._core.guards import first_unmet
from apex_build import backend, flags, setup_script
from apex_build.generate import generated_files
from apex_build.package import CORE, ROOT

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
    ],
)
def test_architecture_lists(text, expected):
    assert list(map(str, archs.parse(text))) == expected.split()


@pytest.mark.parametrize("word", ["86", "sm_86", "8.6+", "+PTX", "8.60", "Amper"])
def test_a_word_that_is_no_architecture_is_named(word):
    with pytest.raises(ValueError, match=re.escape(repr(word))):
        archs.parse(f"8.0;{word}")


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
    monkeypatch.setenv("APEX_TRANSDUCER", "1")
    settings = {"--build-option": ["--cpp_ext --cuda_ext", "--parallel 8", "--bnp --tpyo"]}
    assert flags.review(flags.in_config_settings(settings)) == [
        "--bnp asks for apex.contrib.groupbn, which apex-kernels does not have.",
        "--tpyo is not a build flag, and was ignored.",
        "APEX_TRANSDUCER=1 asks for apex.contrib.transducer, which apex-kernels does not have.",
    ]


def test_a_package_built_alone_gives_notice_of_a_flag_too(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(CORE.folder)
    backend.build_editable(str(tmp_path), {"--build-option": "--fmha"})
    assert "--fmha asks for apex.contrib.fmha" in capsys.readouterr().out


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
