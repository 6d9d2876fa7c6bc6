"""The suite `finetunes` at the sizes that it has on a CPU, and the tables that come of it."""

import json

import pytest
import torch

pytest.importorskip("transformers", minversion="5")
pytest.importorskip("peft")

from benchmarks import publish
from benchmarks.finetunes import jobs, process, with_unsloth
from benchmarks.finetunes.jobs import FINETUNE, JOBS, Entry, check_first_losses
from benchmarks.harness import Bench
from benchmarks.suites import finetunes

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU gets the whole models")


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("sft-1b", 5481), ("packed-0.6b", 8396), ("bert-classify", 3946), ("trl-dpo", 3056)],
)
def test_the_batches_are_the_published_ones(monkeypatch, name, tokens):
    monkeypatch.setattr(jobs, "DEVICE", "cuda")
    job = JOBS[name]
    for variant in (job, jobs.shortened(job, vocab_size=1024)):
        batches = jobs.make_batches(variant, jobs.TIMED_SEED, job.timed)
        assert sum(map(jobs.count_tokens, batches)) // job.timed == tokens


@on_a_cpu
@pytest.mark.parametrize("name", ["gemma-1b", "short-1.5b"])
def test_a_tuned_peer_has_the_same_loss(monkeypatch, name):
    monkeypatch.setitem(JOBS, name, JOBS[name]._replace(timed=2, rows=3))
    plain, tuned = (
        process.measure(Entry(name, who), False)[0] for who in ("pytorch", "pytorch-tuned")
    )
    assert plain["first loss"] == pytest.approx(tuned["first loss"], abs=2e-3)


@on_a_cpu
def test_the_files_for_unsloth_are_a_whole_model(tmp_path):
    import transformers

    with_unsloth.write_model(JOBS["short-1.5b"], tmp_path)
    kind = transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert model.lm_head.weight.float().std().item() == pytest.approx(0.02, rel=0.05)


@on_a_cpu
@pytest.mark.slow
def test_a_failure_leaves_the_other_figures(tmp_path):
    """That folder has no Unsloth."""
    pattern, output = "window-0.8b (unsloth|pytorch|ours)$", tmp_path / "run.json"
    with pytest.raises(RuntimeError, match=r"no figures: window-0.8b unsloth$"):
        finetunes.run(Bench(pattern, unsloth=tmp_path, output=output))
    cases = [row["case"] for row in json.loads(output.read_text())["rows"]]
    assert cases == ["window-0.8b pytorch", "window-0.8b ours"]


def test_runs_merge_into_one_table(tmp_path):
    def run(machine, loss=1.0, **times):
        bench = Bench(machine=machine, output=tmp_path / f"{len(list(tmp_path.iterdir()))}.json")
        for who, ms in times.items():
            values = {"ms": ms, "reserved GiB": 2, "first loss": loss, "tokens": 5481}
            bench.record(f"sft-1b {who.replace('_', '-')}", FINETUNE, values)
        bench.save()
        return bench.output

    first = run("H100", ours=90, compile=305, unsloth=232, compile_tuned=106)
    _, rows = publish.merge([first, run("H100", ours=100, liger_tuned=120)])
    assert list(publish.headline(rows))[1][1:] == [
        "8 padded rows, 5,481 tokens",
        "100.0 ms, 2.0 GiB",
        "Unsloth 232 ms, 2.0 GiB (2.32x)",
        "torch.compile 106.0 ms, 2.0 GiB (1.06x)",
    ]
    with pytest.raises(ValueError, match="one PyTorch and GPU"):
        publish.merge([first, run("H200", ours=80)])
    with pytest.raises(RuntimeError, match="losses differ"):
        check_first_losses(publish.merge([first, run("H100", 1.1, liger=300)])[1])
