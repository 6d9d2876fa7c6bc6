"""Fused models match their unfused twins, and the manual says what each gets.

`python -m tests.models.test_architectures` writes that table.
"""

import copy
from pathlib import Path

import pytest

import apex
from tests.models.architectures import (
    ARCHITECTURES,
    VISION,
    assert_alike,
    batch_for,
    build,
    outcome,
)

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- Written by python -m tests.models.test_architectures -->\n"
TABLE_RELEASES = ("5.17.", "5.27.")


def fused_twin(name, model):
    twin = copy.deepcopy(model)
    return twin, apex.fuse(twin, loss=ARCHITECTURES[name][0] != VISION)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_and_every_gradient_match(name, kernel_device):
    model = build(name, kernel_device)
    fused, _ = fused_twin(name, model)
    for batch in (batch_for(name, kernel_device), batch_for(name, kernel_device, 9, padded=True)):
        assert_alike(outcome(fused, batch), outcome(model, batch))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(name, cuda):
    model, batch = build(name, cuda).bfloat16(), batch_for(name, cuda, 33)
    exact = outcome(copy.deepcopy(model).float(), batch)

    def error(found):
        pairs = [(found[key].float(), exact[key]) for key in exact if exact[key] is not None]
        return sum((a - b).square().sum() for a, b in pairs).sqrt()

    # A router that rounds a token to another expert moves all gradients.
    allowed = 6 if "moe" in name or name in ("mixtral", "llama4_text") else 2
    assert error(outcome(fused_twin(name, model)[0], batch)) <= allowed * error(
        outcome(model, batch)
    )


def table():
    lines = ["| Architecture | Fused | Left alone |", "|---|---|---|"]
    for name in ARCHITECTURES:
        _, report = fused_twin(name, build(name, "cpu"))
        gains = {gain for names in report.swapped.values() for gain in names.split(", ")}
        left = {reason.partition(":")[0] for reason in report.left_alone.values()}
        cells = (", ".join(sorted(each, key=str.lower)) for each in (gains, left))
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def test_the_manual_says_what_each_gets():
    if not pytest.importorskip("transformers").__version__.startswith(TABLE_RELEASES):
        pytest.skip(f"the table is of transformers {TABLE_RELEASES}")
    assert PAGE.read_text("utf-8").partition(MARK)[2] == table()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + table(), "utf-8")
