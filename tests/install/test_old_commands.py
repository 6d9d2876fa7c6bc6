"""The command lines in NVIDIA Apex users' Dockerfiles give a complete install."""

import pytest

from tests.install.checkouts import FAMILIES, META_AND_CORE, TOYS, backend, write_toy
from tests.install.environments import fetched_layer

pytestmark = pytest.mark.slow

PIP = "-m pip install -v --disable-pip-version-check --no-cache-dir"
COMMANDS = {
    "flagless": "-m pip install ./apex",
    "config-settings": f"{PIP} --no-build-isolation --config-settings --build-option=--cpp_ext "
    "--config-settings --build-option=--cuda_ext ./apex",
    "global-option": f"{PIP} --no-build-isolation --global-option=--cpp_ext "
    "--global-option=--cuda_ext ./apex",
    "variables": f"{PIP} --no-build-isolation ./apex",
    "setup.py": "./apex/setup.py install --cuda_ext",
}
TOOLS = {
    "pip22": ("pip==22.3.1", "setuptools==65.5.0"),
    "pip23": ("pip==23.1.2", "setuptools==65.5.0"),
    "newest": ("pip", "setuptools"),
}
CASES = [
    ("pip22", "global-option"),
    *(("pip23", command) for command in COMMANDS),
    *(("newest", command) for command in COMMANDS if command != "global-option"),
]
TRAIN = """
import torch, transformers, apex
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
tokens = torch.arange(8)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments(
        "output", optim="adamw_apex_fused", learning_rate=0.02, max_steps=20, logging_steps=1,
        save_strategy="no", report_to=[],
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8,
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert type(trainer.optimizer.optimizer) is apex.optimizers.FusedAdam
assert losses[-1] < losses[0] / 2, losses
"""


@pytest.mark.parametrize("tools, command", CASES)
def test_trainer_trains_after(environment, torch_layer, real, tools, command):
    target = environment(fetched_layer(*TOOLS[tools]), torch_layer)
    variables = {"APEX_CPP_EXT": 1, "APEX_CUDA_EXT": 1} if command == "variables" else {}
    target.python(*COMMANDS[command].split(), cwd=real.parent, **variables)
    assert target.ours() == META_AND_CORE | FAMILIES
    assert target.prebuilt_targets("optimizers")
    assert not {"hatchling", "ninja"} & set(target.installed())

    # Up to 4.52, Trainer imports apex.amp if a distribution is named apex.
    transformers = "transformers==4.51.3" if command == "flagless" else "transformers==4.57.6"
    target.add_layers(
        fetched_layer(transformers, "psutil"), fetched_layer("--no-deps", "accelerate==1.15.0")
    )
    target.python("-c", TRAIN)


@pytest.mark.parametrize(
    "command",
    [f"{PIP} --config-settings --build-option=--pyprof ./apex", "./apex/setup.py install --pyprof"],
    ids=["pip", "setup.py"],
)
def test_flag_for_a_missing_part_says_so(fresh, toys, command):
    notice = "--pyprof asks for apex.pyprof, which apex-kernels does not have."
    assert notice in fresh.python(*command.split(), cwd=toys.parent)
    assert fresh.ours() == META_AND_CORE | TOYS
    (note,) = fresh.doctor()["build_notes"]
    assert note.startswith(notice)


@pytest.mark.parametrize("isolation", [[], ["--no-build-isolation"]], ids=["isolated", "not"])
def test_global_option_makes_pip_compile_no_tool(environment, torch_layer, toys, isolation):
    target = environment(fetched_layer("pip==23.2.1"), torch_layer)
    output = target.install("-v", *isolation, "--global-option=--cuda_ext", toys)
    assert "Building wheel for ninja" not in output and "hatchling" not in target.installed()
    assert target.ours() == META_AND_CORE | TOYS and target.prebuilt_targets("alpha")


def test_opt_in_family_comes_only_when_asked_for(fresh, toys):
    write_toy(toys, "fused_adam")  # Its module is fused_adam_cuda.
    with (toys / "packages/apex-fused_adam/pyproject.toml").open("a") as file:
        file.write("\n[tool.apex]\nopt-in = true\n")
    backend(toys, "generate")
    for request, wanted in [
        (["."], False),
        ([".[fused_adam]"], True),
        (["--config-settings=--build-option=--deprecated_fused_adam", "."], True),
    ]:
        fresh.install(*request, cwd=toys, APEX_FAMILIES="plain")
        assert ("fused-adam" in fresh.ours()) == wanted and fresh.doctor()["ok"]
        fresh.pip("uninstall", "-y", "apex-fused-adam")


def test_bdist_wheel_writes_a_wheelhouse(fresh, toys):
    fresh.python("setup.py", "bdist_wheel", "--cpp_ext", "--cuda_ext", cwd=toys)
    fresh.install("--no-index", *(toys / "dist").glob("*.whl"))
    assert fresh.ours() == META_AND_CORE | TOYS and fresh.doctor()["ok"]
