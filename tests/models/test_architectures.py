"""Fused models match their unfused twins, and the manual says how many calls each rule runs.

`python -m tests.models.test_architectures` writes that table.
"""

import copy
import functools
from pathlib import Path

import pytest

import apex
from apex._core import gpu, modes
from apex._models.fuse import RULE_NAMES
from apex._models.rules import projections
from apex._models.tower.memory import plan
from tests.models import replaying
from tests.models.architectures import (
    ARCHITECTURES,
    CAUSAL,
    MASKED,
    MORE,
    VISION,
    assert_alike,
    batch_for,
    build,
    outcome,
)
from tests.models.packed import FORMS, Pair, needs_packing
from tests.support import emulator

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- Written by python -m tests.models.test_architectures -->\n"
TABLE_RELEASES = ("5.17.", "5.27.")
# Their code differs between those two.
CHANGED_SINCE = ("gemma2", "llama4_text", "vaultgemma", "gptj", "codegen")
# These need adapters, images, dropout, other dtypes, large sizes, checkpointing or many steps, and
# have tests of their own.
ELSEWHERE = {
    *("LoRA", "LoRA on experts", "four bits", "FP8", "narrow norm", "dropout"),
    *("memory", "CUDA graph", "shared prompt", "attention without copies", "concatenated input"),
    *("patch embedding", "attention over images", "features between layers"),
    *("modulation", "attention processor"),
}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def each(names):
    cases = [pytest.param(name, marks=[pytest.mark.slow] * (name in MORE)) for name in names]
    return pytest.mark.parametrize("name", cases)


def fused_twin(name, model, **options):
    twin = copy.deepcopy(model)
    return twin, apex.fuse(twin, loss=ARCHITECTURES[name][0] != VISION, **options)


def row(name, device, **options):
    """Compares a full and a padded batch, and gives the calls in the second of two such pairs."""
    model = build(name, device)
    fused, report = fused_twin(name, model, **options)
    batches = batch_for(name, device, 9), batch_for(name, device, 9, padded=True)
    expected = [outcome(model, batch) for batch in batches]
    for _ in range(2):
        report.outcomes.clear()
        for batch, wanted in zip(batches, expected):
            assert_alike(outcome(fused, batch), wanted)
    counts = {rule: report.calls(rule).fused for rule in sorted(RULE_NAMES, key=str.lower)}
    gains = ", ".join(f"{rule} {count}" for rule, count in counts.items() if count)
    left = {reason.partition(":")[0] for reason in report.left_alone.values()}
    return f"| `{name}` | {gains} | {', '.join(sorted(left))} |"


@functools.lru_cache(maxsize=None)
def published():
    lines = PAGE.read_text("utf-8").partition(MARK)[2].splitlines()[2:]
    return {line.split("`")[1]: line for line in lines}


def is_of_the_table(name=None):
    releases = TABLE_RELEASES[name in CHANGED_SINCE :]
    return pytest.importorskip("transformers").__version__.startswith(releases)


@each(ARCHITECTURES)
def test_loss_gradients_and_each_rules_calls(name, kernel_device):
    found = row(name, kernel_device)
    assert not is_of_the_table(name) or found == published()[name]


@pytest.mark.parametrize("rule", sorted(set(RULE_NAMES) - ELSEWHERE))
def test_the_table_misses_each_rule_that_is_switched_off(rule, kernel_device):
    if not is_of_the_table():
        pytest.skip(f"the table is of transformers {TABLE_RELEASES}")
    name = next(name for name, line in published().items() if f" {rule} " in line)
    assert f" {rule} " not in row(name, kernel_device, exclude=[rule])


@needs_packing
@each([name for name, (kind, _) in ARCHITECTURES.items() if kind in (CAUSAL, MASKED)])
def test_real_batches_under_each_memory_plan(name, kernel_device, monkeypatch):
    card = replaying.Card(monkeypatch)
    monkeypatch.setattr(plan, "TILE", 8)
    routers = (
        {"output_router_logits": False} if "output_router_logits" in ARCHITECTURES[name][1] else {}
    )
    pair = Pair(name, kernel_device, True, routers)
    # The first batch of each kind is only watched. Linear attention ignores packed positions.
    first = "right", "left" if "linear_num_key_heads" in ARCHITECTURES[name][1] else "packed"
    for form in first:
        pair.step(form)
    packed = [pair.step(form) for card.room in (2**40, 40_000, 0) for form in FORMS]
    pair.report = apex.fuse(pair.fused, memory="least")
    packed += [pair.step(form) for form in (*first, *FORMS)][2:]
    # Whether a model understands packed positions at all is its own affair.
    if is_of_the_table() and " unpad " in published()[name]:
        layers = pair.plain.config.num_hidden_layers
        assert packed[0::3] == packed[1::3] == [layers] * 4, str(pair.report)


@each(ARCHITECTURES)
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(name, cuda):
    model, batch = build(name, cuda).bfloat16(), batch_for(name, cuda, 33, padded=True)
    exact = outcome(copy.deepcopy(model).float(), batch)

    def error(found):
        pairs = [(found[key].float(), exact[key]) for key in exact if exact[key] is not None]
        return sum((a - b).square().sum() for a, b in pairs).sqrt()

    # A router that rounds a token to another expert moves all gradients.
    allowed = 6 if "moe" in name or name in ("mixtral", "llama4_text") else 2
    fused, plain = fused_twin(name, model)[0], error(outcome(model, batch))
    assert all(error(outcome(fused, batch)) <= allowed * plain for _ in range(2))


if __name__ == "__main__":
    gpu.opened[emulator.CPU_INDEX], modes.on_nvidia_gpu = emulator.GPU, lambda tensor: True
    projections.LEAST_OUTPUT = 0
    rows = ["| Architecture | Calls that ran fused | Left alone |", "|---|---|---|"]
    rows += [row(name, "cpu") for name in ARCHITECTURES]
    PAGE.write_text(
        PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(rows) + "\n", "utf-8"
    )
