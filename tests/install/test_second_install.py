"""An install is frozen, locked or cached, and repeated where our cache is gone."""

import functools
import http.server
import shutil
import subprocess
import tarfile
import threading
from importlib import metadata

import pytest

from apex._core.nvrtc import find_nvrtc
from tests.install.checkouts import META_AND_CORE, TOYS, backend, commit, write_toy
from tests.install.environments import GIT, REPOSITORY, fetched_layer, run

pytestmark = pytest.mark.slow

PIPS = pytest.mark.parametrize("pip", ["pip==23.2.1", "pip"], ids=["pip23", "newest"])
EVERYTHING = META_AND_CORE | TOYS
FIRST_RELEASE = "c95dd23"


@pytest.fixture
def machine(environment, torch_layer):
    """Makes environments that share no cache, ours or an installer's."""

    def make(pip="pip", **variables):
        target = environment(fetched_layer(pip), torch_layer)
        caches = ("APEX_CACHE_DIR", "PIP_CACHE_DIR", "UV_CACHE_DIR")
        target.variables.update({name: target.folder / "caches" / name for name in caches})
        # Fetching NVRTC for each would take most of the time.
        target.variables.update(PATH=GIT, APEX_NVRTC=find_nvrtc().path, **variables)
        return target

    return make


def forget(target):
    """Delete our cache, which nothing that was installed may name."""
    assert not target.metadata_that_names(target.folder / "caches")
    shutil.rmtree(target.variables["APEX_CACHE_DIR"])


def assert_complete(target):
    assert target.ours() == EVERYTHING and target.prebuilt_targets("alpha")
    assert target.doctor()["ok"]


def versions(target):
    return {name: version for name, version in target.installed().items() if "apex" in name}


def write_dependent(folder, requirement):
    folder.mkdir()
    text = f'[project]\nname = "dependent"\nversion = "1"\ndependencies = ["{requirement}"]\n'
    (folder / "pyproject.toml").write_text(text)
    return folder


@PIPS
def test_frozen_requirements_install_elsewhere(machine, repository, pip):
    first, second = machine(pip), machine(pip, TORCH_CUDA_ARCH_LIST="7.5")
    output = first.install("-v", commit(repository))
    assert output.count("Collecting hatchling") == 1, "a family was built twice"
    forget(first)
    (second.folder / "requirements.txt").write_text("\n".join(first.frozen()))
    write_toy(repository, "later")
    commit(repository)

    second.install("-r", "requirements.txt")
    assert_complete(second)
    assert second.frozen() == first.frozen() and versions(second) == versions(first)


def test_uv_lock_installs_elsewhere(machine, repository):
    def uv(target, *args):
        variables = {**target.variables, "UV_PROJECT_ENVIRONMENT": target.folder / "venv"}
        program = fetched_layer("uv") / "bin" / "uv"
        run(program, *args, "--system-certs", cwd=target.folder, **variables)

    first, second = machine(), machine()
    # uv does not look into layers, and would fetch another PyTorch.
    (first.folder / "pyproject.toml").write_text(
        '[project]\nname = "user"\nversion = "1"\nrequires-python = ">=3.8"\n'
        '[tool.uv]\nexclude-dependencies = ["torch"]\n'
    )
    uv(first, "add", "--python", first.executable, commit(repository))
    forget(first)
    assert "caches" not in (first.folder / "uv.lock").read_text()
    for name in ("pyproject.toml", "uv.lock"):
        shutil.copy(first.folder / name, second.folder)
    shutil.rmtree(first.folder / "caches")

    uv(second, "sync", "--locked", "--python", second.executable)
    assert_complete(second)
    assert versions(second) == versions(first)


@PIPS
def test_install_from_the_cache_of_pip_alone(machine, repository, pip):
    url = commit(repository)
    pinned = f"apex-kernels @ {url}@{run('git', 'rev-parse', 'HEAD', cwd=repository).strip()}"
    first = machine(pip)
    first.install(pinned)
    forget(first)

    second = machine(pip, PIP_CACHE_DIR=first.variables["PIP_CACHE_DIR"])
    assert "Using cached apex_kernels-" in second.install(pinned)
    assert_complete(second)


@pytest.mark.parametrize("source", ["git", "folder"])
def test_a_package_that_depends_on_us_installs(machine, repository, tmp_path, source):
    target = machine()
    target.install(commit(repository) if source == "git" else repository)
    target.python("-m", "apex", "cache", "clear")
    target.install(write_dependent(tmp_path / "dependent", "apex-kernels"))
    assert_complete(target)
    target.pip("check")


def test_output_of_pip_wheel_installs_offline(machine, repository, tmp_path):
    builder, offline = machine(), machine()
    # An empty wheel stands in for PyTorch, which `pip wheel` would download.
    links, wheels = tmp_path / "links", tmp_path / "wheels"
    stub = write_dependent(tmp_path / "torch", "packaging")
    (stub / "pyproject.toml").write_text('[project]\nname = "torch"\nversion = "2.0+stub"\n')
    builder.pip("wheel", "-w", links, stub)
    builder.pip("wheel", "--find-links", links, "-w", wheels, "torch==2.0+stub", commit(repository))
    next(wheels.glob("torch-*")).unlink()
    forget(builder)
    shutil.rmtree(repository)

    offline.install("--no-index", "--no-deps", *wheels.glob("*.whl"))
    assert_complete(offline)


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_installs_without_git(machine, repository, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "main", kind, tmp_path, repository.name)
    shutil.rmtree(repository)
    target = machine()
    target.install(archive, PATH=tmp_path / "no-programs")
    forget(target)
    assert_complete(target)
    assert "temporary copy" in target.doctor()["build_notes"][0]


@pytest.fixture
def server(repository, tmp_path):
    """Serves the repository on this machine, and asks for a password if `locked`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.server.locked and "Authorization" not in self.headers:
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="test"')
                self.end_headers()
            else:
                super().do_GET()

    commit(repository)
    run("git", "update-server-info", cwd=repository)
    handler = functools.partial(Handler, directory=str(repository / ".git"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("locked", [False, True], ids=["open", "locked"])
def test_a_password_in_the_url_stays_out_of_metadata(machine, server, locked):
    server.locked, host = locked, f"127.0.0.1:{server.server_port}"
    target = machine(APEX_FAMILIES="plain")
    target.install(f"git+http://someone:s3cret@{host}/")
    assert target.ours() == META_AND_CORE | {"plain"} and not target.metadata_that_names("s3cret")
    (core,) = (line for line in target.frozen() if line.startswith("apex-kernels-core"))
    assert (f"git+http://{host}" in core) != locked
    assert bool(target.doctor()["build_notes"]) == locked


def test_alias_named_apex_brings_amp_and_can_be_frozen(machine, repository):
    write_toy(repository, "amp")
    backend(repository, "generate")
    alias = f"apex @ {commit(repository)}#subdirectory=packages/apex"
    first, second = machine(APEX_FAMILIES="plain"), machine(APEX_FAMILIES="plain")

    nvidias = first.site / "apex-0.1.dist-info"
    nvidias.mkdir()
    (nvidias / "METADATA").write_text("Metadata-Version: 2.1\nName: apex\nVersion: 0.1\n")
    assert "pip uninstall apex" in first.install(alias, fails=True)
    shutil.rmtree(nvidias)

    first.install(alias)
    assert first.ours() == META_AND_CORE | {"amp", "plain"}
    assert first.doctor()["alias"] == first.installed()["apex"]
    forget(first)
    second.install(*first.frozen())
    assert versions(second) == versions(first)

    second.pip("uninstall", "-y", "apex-amp")
    assert "without apex-amp" in second.doctor(fails=True)["problems"][0]["what"]


def test_alias_lets_transformers_4_train_with_apex_amp(machine, real):
    target = machine(APEX_FAMILIES="amp")
    target.install(real / "packages" / "apex")
    target.add_layers(
        fetched_layer("transformers==4.57.6", "psutil"),
        fetched_layer("--no-deps", "accelerate==1.15.0"),
    )
    script = """
import torch, transformers, apex.amp
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
tokens = torch.arange(8)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments(
        "output", fp16=True, half_precision_backend="apex", learning_rate=0.02, max_steps=20,
        logging_steps=1, save_strategy="no", report_to=[],
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8,
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert trainer.use_apex and apex.amp.state_dict() and losses[-1] < losses[0] / 2, losses
"""
    target.python("-c", script)


def test_upgrade_from_the_first_release_leaves_nothing_stale(machine, real, tmp_path):
    archive = ["git", "archive", "--output", tmp_path / "old.tar", FIRST_RELEASE]
    if subprocess.run(archive, cwd=REPOSITORY).returncode:
        pytest.skip("needs the history of the repository")
    with tarfile.open(tmp_path / "old.tar") as old:
        old.extractall(tmp_path / "old")
    target = machine(TORCH_CUDA_ARCH_LIST="9.0")
    target.install(tmp_path / "old")
    before = versions(target)
    shutil.rmtree(target.variables["APEX_CACHE_DIR"])

    target.install(real)
    assert not set(before.items()) & set(versions(target).items())
    forget(target)
    installed = metadata.distributions(path=[str(target.site)])
    owned = {file.locate() for distribution in installed for file in distribution.files}
    present = {path for path in target.site.rglob("*") if path.is_file()}
    assert present ^ owned == {target.site / "layers.pth", target.site / "../../../bin/apex"}
    assert all(any(path.iterdir()) for path in target.site.rglob("*") if path.is_dir())
    assert target.doctor()["ok"]
    target.pip("check")
