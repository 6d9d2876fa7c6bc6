"""Copies of the repository to build from: the real one, or its core with three tiny families."""

import shutil
import sys

from apex_build.package import ROOT
from tests.install.environments import run

FAMILIES = {family.family_name for family in ROOT.families() if not family.is_opt_in}
TOYS = {"alpha", "beta", "plain"}
META_AND_CORE = {"kernels", "kernels-core"}

_KERNEL = "KERNEL {name}(float* x) {{ x[threadIdx.x] *= 2.0f; }}\n"
_FAMILY = """\
from pathlib import Path

from apex._core.family import Family, Guards
from apex._core.settings import Choice
from apex._core.variant import Variant

VARIANT = Variant.of(Path(__file__).with_name("{name}.cu"), "P", threads=32)
SETTINGS = (Choice("APEX_{name}".upper(), ("auto", "plain")),)
FAMILY = Family("{name}", Guards({guards}), {prebuilt}, "apex.{name}:self_test", settings=SETTINGS)
"""
_MODULE = """\
import apex._{name}


def self_test(device):
    if device.type == "cuda" and {has_kernel}:
        import torch

        from apex._core.gpu import get_gpu
        from apex._{name}.family import VARIANT

        x = torch.ones(32, device=device)
        get_gpu(device.index).load(VARIANT).launch(1, x.data_ptr())
        assert x.sum() == 64
"""


def real_checkout(folder, without=()):
    ignore = shutil.ignore_patterns("__pycache__", *without)
    for name in ("apex_build", "packages"):
        shutil.copytree(ROOT.folder / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "noxfile.py", "LICENSE", ".gitignore"):
        shutil.copy(ROOT.folder / name, folder)
    (folder / "README.md").write_text("A copy.")
    return folder


def toy_checkout(folder):
    """`alpha` and `beta` have a kernel each, and `plain` has none."""
    real_checkout(folder, without=[family.folder.name for family in ROOT.families()])
    for name in TOYS:
        write_toy(folder, name)
    backend(folder, "generate")
    return folder


def write_toy(checkout, name, guards=""):
    has_kernel = name in ("alpha", "beta")
    prebuilt = "lambda arch: [VARIANT]" if has_kernel else None
    pattern = (ROOT.folder / "packages/apex-amp/pyproject.toml").read_text()
    files = {
        "pyproject.toml": pattern.replace("amp", name),
        "README.md": name,
        f"src/{name}_cuda.py": f"import apex._{name}\n",
        f"src/apex/{name}/__init__.py": _MODULE.format(name=name, has_kernel=has_kernel),
        f"src/apex/_{name}/__init__.py": "",
        f"src/apex/_{name}/family.py": _FAMILY.format(name=name, guards=guards, prebuilt=prebuilt),
    }
    if has_kernel:
        files[f"src/apex/_{name}/{name}.cu"] = _KERNEL.format(name=name)
    for relative, text in files.items():
        path = checkout / "packages" / f"apex-{name}" / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def commit(checkout):
    """Make it a repository, or commit its changes. Returns the URL for an installer."""
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "A change"]):
        run("git", *command, cwd=checkout)
    return f"git+file://localhost{checkout}"


def append_to_kernels(checkout, family, text):
    for path in (checkout / "packages" / f"apex-{family}").rglob("*.cu"):
        path.write_text(path.read_text() + text)


def backend(checkout, *args, **options):
    """What the nox sessions run, with the tools and the NVRTC of the running interpreter."""
    return run(sys.executable, "-m", "apex_build", *args, cwd=checkout, **options)
