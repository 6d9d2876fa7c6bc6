"""Fresh virtual environments. What is large or slow to install is a layer, which they share."""

import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

REPOSITORY = Path(__file__).resolve().parents[2]
DOWNLOADS = Path(os.environ.get("APEX_TEST_DOWNLOADS") or REPOSITORY / ".nox" / "downloads")
THIS_PYTHON = ".".join(platform.python_version_tuple()[:2])
GIT = os.path.dirname(shutil.which("git") or "")  # For the PATH of an environment.
_NOT_INHERITED = re.compile(
    r"APEX_.*|PYTHONPATH|PYTHONDONTWRITEBYTECODE|PYTEST_.*|TORCH_CUDA_ARCH_LIST|VIRTUAL_ENV"
)


def run(*command, cwd=None, fails=False, **variables):
    """The output of a command that must succeed, or must fail."""
    inherited = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**inherited, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(done.returncode) == fails, f"{command} ended with {done.returncode}:\n{done.stdout}"
    return done.stdout


@functools.lru_cache(maxsize=None)
def find_python(version):
    if version == THIS_PYTHON:
        return sys.executable
    assert shutil.which(f"python{version}"), f"this test needs python{version} on PATH"
    script = "import sys; print(sys.executable)"
    return run(f"python{version}", "-c", script, PYENV_VERSION=version).strip()


def downloaded(name, fetch):
    """The folder that `fetch(folder)` fills, on the first run only."""
    folder = DOWNLOADS / re.sub(r"[^\w.]+", "-", name)
    if not folder.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
            fetch(Path(scratch, "content"))
            if not folder.exists():  # Another worker may have been quicker.
                Path(scratch, "content").rename(folder)
    return folder


def fetched_layer(*requirements, python=THIS_PYTHON):
    def fetch(folder):
        run(find_python(python), "-m", "venv", folder.with_name("venv"))
        pip = folder.with_name("venv") / "bin" / "pip"
        run(pip, "install", "--no-compile", "--target", folder, *requirements)

    return downloaded(" ".join([f"python{python}", *requirements]), fetch)


def borrow(folder, *requirements):
    """Link distributions of the running interpreter, and those that they need, into a layer."""
    folder.mkdir(exist_ok=True)
    left, seen = set(map(Requirement, requirements)), set()
    while left:
        wanted = left.pop()
        seen.add(wanted)
        distribution = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(distribution.locate_file(top))
        extras = [{"extra": extra} for extra in ("", *wanted.extras)]
        for needed in set(map(Requirement, distribution.requires or ())) - seen:
            if needed.marker is None or any(map(needed.marker.evaluate, extras)):
                left.add(needed)
    return folder


class Environment:
    """Has only its layers, and an empty PATH: no compiler, nvcc, ninja or hatchling."""

    def __init__(self, folder, layers, cache, python=THIS_PYTHON):
        run(find_python(python), "-m", "venv", "--without-pip", folder / "venv")
        self.folder = folder
        self.executable = folder / "venv" / "bin" / "python"
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        self.variables = {"PATH": folder / "no-programs", "APEX_CACHE_DIR": cache}
        self.add_layers(*layers)

    def add_layers(self, *layers):
        with (self.site / "layers.pth").open("a") as file:
            file.writelines(f"{layer}\n" for layer in layers)

    def python(self, *args, **options):
        return run(self.executable, *args, **{"cwd": self.folder, **self.variables, **options})

    def pip(self, *args, **options):
        return self.python("-m", "pip", *args, **options)

    def install(self, *args, **options):
        return self.pip("install", *args, **options)

    def evaluate(self, script, **options):
        """The last line that a script prints, or its error."""
        return self.python("-c", script, **options).strip().rpartition("\n")[2]

    def doctor(self, module="apex doctor", **options):
        return json.loads(self.python("-m", *module.split(), "--json", **options))

    def installed(self):
        """The versions of the distributions in the environment itself, leaving out its layers."""
        found = metadata.distributions(path=[str(self.site)])
        return {d.metadata["Name"].lower().replace("_", "-"): d.version for d in found}

    def ours(self):
        """Such as {"kernels-core", "norm"}."""
        return {name[len("apex-") :] for name in self.installed() if name.startswith("apex-")}

    def frozen(self):
        """Our lines of `pip freeze`. The others come from layers."""
        return [line for line in self.pip("freeze").splitlines() if line.startswith("apex")]

    def metadata_that_names(self, *words):
        files = [path for path in self.site.glob("apex*.dist-info/**/*") if path.is_file()]
        return [path for path in files if any(str(word) in path.read_text() for word in words)]

    def prebuilt_targets(self, family):
        files = self.site.glob(f"apex/_{family}/**/prebuilt/*")
        return {path.suffix[1:] for path in files}
