"""The fine-tuning example, on a tiny model in a folder."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.models.architectures import VOCABULARY, build

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{number}" for number in range(VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(VOCABULARY))), unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    build("llama", "cpu").save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join(words[3:19] * 8))
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*arguments):
        common = [str(tmp_path / "text.txt"), "--model", str(tmp_path), "--batch", "2"]
        monkeypatch.setattr(sys, "argv", ["finetune.py", *common, "--steps", "10", *arguments])
        runpy.run_path(str(EXAMPLES / "finetune.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["whole", "lora"])
def test_both_runs_learn_alike(finetune, lora, tmp_path):
    output = finetune("--length", "16", "--save", str(tmp_path / "tuned"), *lora)
    ours, plain = (list(map(float, pair)) for pair in re.findall(r"loss (\S+) -> (\S+),", output))
    assert ours == pytest.approx(plain, abs=0.02) and ours[1] < ours[0]
    assert "FusedAdam" in output and list((tmp_path / "tuned").glob("*.safetensors"))


def test_four_bit_weights(finetune, tmp_path):
    pytest.importorskip("bitsandbytes")
    with torch.compiler.set_stance("force_eager"):  # On a CPU it would compile for half a minute.
        output = finetune("--length", "16", "--four-bit", "--save", str(tmp_path / "tuned"))
    ours, plain = (list(map(float, pair)) for pair in re.findall(r"loss (\S+) -> (\S+),", output))
    assert ours == pytest.approx(plain, abs=0.02) and ours[1] < ours[0]
    assert "four bits: in 14 modules" in output and "LoRA: in 14 modules" in output
    assert (tmp_path / "tuned" / "adapter_model.safetensors").exists()


@pytest.mark.filterwarnings("ignore:fp8=True does nothing")
def test_the_report_tells_of_fp8(finetune):
    assert re.search(
        "fp8=True does nothing|too narrow to gain", finetune("--length", "16", "--fp8")
    )


def test_the_comparison_of_formats(finetune, tmp_path, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(sys, "argv", ["formats.py", "--model", str(tmp_path), "--steps", "2"])
    with torch.compiler.set_stance("force_eager"):
        runpy.run_path(str(EXAMPLES / "formats.py"), run_name="__main__")
    losses = re.findall(r"MiB, held-out loss (\S+) -> (\S+)", capsys.readouterr().out)
    assert len(set(losses)) == 3 and all(float(after) < float(before) for before, after in losses)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--length", "65"], "at most 64"), (["--length", "64", "--batch", "3"], "has 128 tokens")],
)
def test_what_does_not_fit_is_named(finetune, capsys, arguments, message):
    with pytest.raises(SystemExit):
        finetune(*arguments)
    assert message in capsys.readouterr().err
