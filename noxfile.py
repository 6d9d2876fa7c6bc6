"""Builds and checks. `nox --list` shows the sessions, and CONTRIBUTING.md explains them."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))

from apex_build.package import ROOT
from apex_build.toolchain import NVRTC_WHEELS
from apex_build.tools import HATCHLING, NINJA

nox.options.sessions = ["lint", "types", "tests"]


def run_backend(session: nox.Session, *args: str, toolkit: str) -> None:
    session.install(HATCHLING, NINJA)
    env = {"APEX_NVRTC": fetch_nvrtc(session, toolkit)}
    session.run("python", "-m", "apex_build", *args, env=env)


def fetch_nvrtc(session: nox.Session, toolkit: str) -> str:
    """Into a folder of its own, since NVIDIA's wheels for different toolkits share paths."""
    folder = session.cache_dir.resolve() / toolkit
    if not any(folder.glob("*.dist-info")):
        session.run(
            *("python", "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps"),
            *("--target", str(folder), NVRTC_WHEELS[toolkit]),
        )
    return str(folder)


def install_for_tests(session: nox.Session) -> None:
    """With `--no-venv`, the environment that nox runs in has everything already."""
    if session.venv_backend != "none":
        session.install("-e", ".[test]")


def build(session: nox.Session) -> None:
    """Write a wheelhouse with this toolkit's kernels to dist/."""
    toolkit = session.name.partition("-")[2]
    folder = session.posargs[0] if session.posargs else f"dist/{toolkit}"
    run_backend(session, "wheelhouse", folder, toolkit=toolkit)


for _toolkit in NVRTC_WHEELS:
    nox.session(name=f"build-{_toolkit}")(build)


@nox.session
def release(session: nox.Session) -> None:
    """Write sdists and wheels that are fit for an index to dist/release/."""
    run_backend(session, "release", *(session.posargs or ["dist/release"]), toolkit="cu128")


@nox.session(python=False)
def generate(session: nox.Session) -> None:
    """Rewrite the module table, and the files that all packages have in common."""
    session.run(sys.executable, "-m", "apex_build", "generate")


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code with ruff."""
    session.run("python", "-m", "pip", "install", "--quiet", "ruff==0.17.*")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with mypy."""
    install_for_tests(session)
    session.run("python", "-m", "pip", "install", "--quiet", "mypy==2.5.*")
    sources = list(map(str, sorted(Path("packages").glob("*/src"))))
    env = {"MYPYPATH": os.pathsep.join(sources)}
    session.run("mypy", *sources, "apex_build", "noxfile.py", env=env)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    install_for_tests(session)
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
@nox.parametrize("toolkit", ["cu118", "cu128", "cu130"], ids=["cu118", "cu128", "cu130"])
def kernels(session: nox.Session, toolkit: str) -> None:
    """Compile every prebuilt variant, and fail on errors and on register spills."""
    install_for_tests(session)
    env = {"APEX_NVRTC": fetch_nvrtc(session, toolkit)}
    session.run("pytest", "-q", "--slow", "tests/test_kernels_compile.py", env=env)


PYTORCHES = ["1.12", *(f"2.{minor}" for minor in range(16)), "newest"]
# These have no CPU build on conda-forge for their Python, so they cost gigabytes from PyPI.
FROM_PYPI = {"1.12", "2.2", "2.11", "2.15", "newest"}
PYTHON_FOR = {"1.12": "3.8", "2.0": "3.10", "2.1": "3.10", "2.14": "3.13", "newest": "3.13"}


def without_installing(session: nox.Session) -> dict[str, str]:
    """Variables with which Python finds every family in the checkout, whatever its guards say."""
    record = Path(session.create_tmp()).resolve() / "checkout-0.dist-info"
    record.mkdir(exist_ok=True)
    lines = [f"{f.family_name} = {f.private_package}.family:FAMILY" for f in ROOT.families()]
    (record / "entry_points.txt").write_text("\n".join(["[apex.families]", *lines]))
    (record / "METADATA").write_text("Name: checkout\nVersion: 0\n")
    folders = [*sorted(ROOT.folder.glob("packages/*/src")), record.parent]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@nox.session(venv_backend="micromamba|mamba|conda", reuse_venv=True)
@nox.parametrize(
    "python, pytorch",
    [nox.param(PYTHON_FOR.get(name, "3.11"), name, id=name) for name in PYTORCHES],
)
def versions(session: nox.Session, pytorch: str) -> None:
    """Take every operator through every mode, and open the released files, on this PyTorch."""
    numpy = "numpy<2" if pytorch in PYTORCHES[:4] else "numpy"
    if pytorch in FROM_PYPI:
        torch = "torch" if pytorch == "newest" else f"torch=={pytorch}.*"
        # This session chooses the version, whatever constraints pip is configured with.
        session.install("--quiet", "--upgrade", torch, env={"PIP_CONSTRAINT": os.devnull})
    else:
        session.conda_install(f"pytorch={pytorch}=cpu*", channel="conda-forge")
    session.install("--quiet", numpy, "hypothesis", "pytest", "pytest-xdist", "setuptools")
    arguments = session.posargs or ["-n", "auto"]
    tests = ["tests/modes", "tests/release"]
    session.run("python", "-m", "pytest", "-q", *tests, *arguments, env=without_installing(session))


@nox.session
@nox.parametrize("transformers", ["4.57", "5.17"], ids=["transformers4", "transformers5"])
def clients(session: nox.Session, transformers: str) -> None:
    """Run other projects, unmodified, with us and without."""
    pytorch = "torch<2.16"  # Megatron's import needs torch.jit.script, which 2.16 lacks.
    session.install(pytorch)
    install_for_tests(session)
    projects = [pytorch, "accelerate", "timm", "torchvision", "deepspeed", "megatron-core==0.16.*"]
    projects += ["datasets", "peft"]  # So that pip finds releases that suit this transformers.
    session.install(f"transformers=={transformers}.*", *projects, env={"DS_BUILD_OPS": "0"})
    nemo = "2.4" if transformers.startswith("4.") else "3.0"
    session.install("python-dateutil", "wrapt")  # All that NeMo's optimizer needs of its many.
    session.install("--no-deps", f"nemo-toolkit=={nemo}.*")
    session.install("--no-deps", "torchscale", "fairscale")  # Their pins are stale.
    if transformers.startswith("5."):
        session.install("sentence-transformers", f"transformers=={transformers}.*", pytorch)
    of_trl = "tests/clients/test_trl.py"
    session.run("pytest", "--slow", "tests/clients", f"--ignore={of_trl}", *session.posargs)
    session.run("pytest", "tests/models/test_ranks.py", *session.posargs)  # With DeepSpeed's ZeRO.
    session.install(pytorch, "triton")
    interpreted = {"TRITON_INTERPRET": "1"}  # So TRL 1.15 runs its own kernels on a CPU.
    for release in ("trl==1.15.*", "trl"):  # The oldest that scores without logits, and the newest.
        session.install("--upgrade", release, f"transformers=={transformers}.*")
        session.run("pytest", "--slow", of_trl, *session.posargs, env=interpreted)


@nox.session
def installs(session: nox.Session) -> None:
    """Install in fresh environments, in every way that the manual promises."""
    install_for_tests(session)
    session.run("pytest", "--slow", "tests/install", *session.posargs)
