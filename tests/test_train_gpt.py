import dataclasses
import gc
import importlib
import random
import re
import sys
from pathlib import Path

import pytest
import torch

import apex
from apex._core import compat, gpu

EXAMPLES = Path(__file__).parents[1] / "examples"
RUSSIAN = "Каждое утро мы читаем книги, а вечером пишем длинные письма старым друзьям. " * 40


@pytest.fixture
def train_gpt(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--size", "tiny", *map(str, args)])
        importlib.import_module("train_gpt").main()

    return run


def test_loss_falls_and_tracks_pytorch(real_device, train_gpt, capsys, monkeypatch):
    if real_device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train_gpt("--steps", 25)
    output = capsys.readouterr().out
    ours, plain = (
        [float(x) for x in re.search(rf"^{name} +([\d.]+) +([\d.]+)", output, re.M).groups()]
        for name in ("apex-kernels", "plain PyTorch")
    )
    assert ours[1] < ours[0] - 0.5
    assert ours == pytest.approx(plain, abs=0.02)
    assert ("CUDA kernel" if real_device.type == "cuda" else "PyTorch operations") in output


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"three small words", "is too short"),
        (bytes(range(256)) * 40, "invalid start byte"),
        (("Il a déjà été là. " * 99 + "é").encode()[:-1], "unexpected end of data"),
    ],
    ids=["missing", "empty", "blank", "short", "binary", "cut"],
)
def test_unusable_file_gets_a_message(train_gpt, tmp_path, capsys, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        train_gpt(path)
    error = capsys.readouterr().err
    assert stop.value.code == 1 and message in error and str(path) in error


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1251", "koi8-r"])
def test_another_encoding_must_be_named(train_gpt, tmp_path, capsys, encoding):
    path = tmp_path / "input.txt"
    path.write_bytes(RUSSIAN.encode(encoding))
    assert importlib.import_module("corpus").read_text(path, encoding) == RUSSIAN
    path.write_bytes(RUSSIAN[:20].encode(encoding))
    for options, message in [
        ([], "--encoding"),
        (["--encoding", "nonsense"], "unknown encoding: nonsense"),
        (["--encoding", encoding], "is too short"),
    ]:
        with pytest.raises(SystemExit):
            train_gpt(path, *options)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_without_a_mark_is_not_taken_for_utf8(train_gpt, tmp_path, capsys, encoding):
    path, text = tmp_path / "input.txt", "plain words\n" * 300
    path.write_bytes(text.encode(encoding))
    assert importlib.import_module("corpus").read_text(path, encoding) == text
    with pytest.raises(SystemExit):
        train_gpt(path)
    assert "--encoding" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_needs_no_option(train_gpt, tmp_path, encoding):
    path, text = tmp_path / "input.txt", '{"a":[1,2],"é":{"b":"ü"}},\n' * 300
    path.write_bytes(text.encode(encoding))
    assert importlib.import_module("corpus").read_text(path) == text


def test_changing_shapes_neither_leak_nor_keep_compiling(cuda, train_gpt):
    attention = pytest.importorskip("torch.nn.attention")
    backend = attention.SDPBackend.EFFICIENT_ATTENTION
    example = importlib.import_module("train_gpt")
    config = example.SIZES["tiny"]
    model, optimizer = example.build(config, cuda, fused=True)
    shapes = random.Random(0)
    kernels, memory, objects = [], [], []
    for step in range(1, 1001):
        shape = (shapes.randint(1, 48), shapes.randint(2, config.context + 1))
        # cuDNN's attention would itself compile for every new shape.
        with torch.autocast("cuda", torch.bfloat16), attention.sdpa_kernel(backend):
            model(torch.randint(config.vocabulary, shape, device=cuda)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            kernels.append(len(gpu.get_gpu(cuda.index).kernels))
            memory.append(torch.cuda.memory_allocated())
            objects.append(len(gc.get_objects()))
    assert kernels[0] == kernels[-1] > 0
    assert max(memory) == memory[0]
    # Launch plans are kept for each shape, in caches of bounded size.
    assert objects[-1] - objects[-4] < (objects[3] - objects[0]) / 4 + 500


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")
def test_a_deep_model_compiles_and_keeps_its_kernels(cuda, train_gpt):
    """Inductor first meets the loss's operator after a long chain of residual connections."""
    example = importlib.import_module("train_gpt")
    config = dataclasses.replace(example.SIZES["tiny"], layers=12)
    model, _ = example.build(config, cuda, fused=True)
    batch = torch.randint(config.vocabulary, (4, config.context + 1), device=cuda)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        compiled(batch)
        before = apex.paths()["linear_cross_entropy"]["kernel"]
        loss = compiled(batch)
        assert apex.paths()["linear_cross_entropy"]["kernel"] > before
        torch.testing.assert_close(loss, model(batch), rtol=1e-4, atol=0)
