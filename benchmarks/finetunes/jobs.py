"""Fine-tuning as people run it: rows whose lengths change at every step, and bf16 autocast.

Weights and tokens are random. Without a GPU every size shrinks, which serves to test the suite.
"""

from __future__ import annotations

from typing import Any, Dict, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from benchmarks.finetunes import diffusion, media
from benchmarks.harness import LOSS_TOLERANCE, OURS, check_losses
from benchmarks.jobs import GEMMA, LLAMA, QWEN, decoder

Batch = Dict[str, Any]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEAST, NO_HOPPER, UNSLOTH, TUNED = "ours-least", "ours-no-hopper", "unsloth", "-tuned"
UNSHARED, TRL = "ours-unshared", ("sft", "dpo", "grpo")
FP8 = "ours-fp8"
TIMED_SEED, OTHER_SEED = 1, 2
# The units of this suite's rows, whose values are the figures of one contender at one job.
FINETUNE, FINETUNE_START = "fine-tune", "start"


class Job(NamedTuple):
    """Traits: fp32 (weights, else bf16), checkpoint, lora, nf4, left, packed, classify, and `TRL`.

    Rows are padded on the right unless they are `left` or `packed`. TRL's jobs run on texts whose
    parts add up to about those lengths. GRPO's rows are answers of 256 tokens to one prompt.
    A `recurrent` model carries a state along each row, so its rows cannot be laid end to end.
    The trait `latents` marks a job of diffusers, whose batches `diffusion.py` makes, and
    `media` one with images or speech, which `media.py` makes.
    """

    title: str
    model_type: str
    config: dict[str, Any]
    traits: str
    rows: int
    lengths: tuple[int, int]  # The median and the cap of log-normal lengths with sigma 0.7.
    timed: int = 8  # Batches.

    def has(self, *traits: str) -> bool:
        """Whether it has any of them."""
        return not set(traits).isdisjoint(self.traits.split())


_LLAMA_8B = decoder(128256, 4096, 14336, 32, 32, 8, 128, tie_word_embeddings=False)
_QWEN_2 = decoder(151936, 1536, 8960, 28, 12, 2, 128)
_MISTRAL = decoder(32768, 2048, 5632, 16, 16, 4, 128, sliding_window=1024)
_HYBRID = decoder(248320, 1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16)
_CHAT, _LORA, _TRL = (500, 2048), "lora checkpoint", "fp32 checkpoint"
_FLUX, _LATENTS = {"num_layers": 4, "num_single_layers": 8}, f"{_LORA} latents"
_WAN = {"num_layers": 12, "num_attention_heads": 12, "ffn_dim": 8960}
_OSS = decoder(201088, 2880, 2880, 4, 64, 8, 64, tie_word_embeddings=False, num_local_experts=32)
JOBS = {
    "sft-1b": Job("Llama 3.2 1B, fp32 weights", "llama", LLAMA, "fp32 checkpoint", 8, _CHAT),
    "gemma-1b": Job("Gemma 3 1B", "gemma3_text", GEMMA, "checkpoint", 8, _CHAT),
    "packed-0.6b": Job("Qwen3 0.6B", "qwen3", QWEN, "packed", 14, _CHAT),
    "lora-8b": Job("Llama 3.1 8B, LoRA", "llama", _LLAMA_8B, _LORA, 4, _CHAT, 6),
    "qlora-8b": Job("Llama 3.1 8B, QLoRA", "llama", _LLAMA_8B, f"{_LORA} nf4", 2, (250, 2048)),
    "long-8b": Job("Llama 3.1 8B, LoRA, long", "llama", _LLAMA_8B, _LORA, 1, (10**6, 32768), 1),
    "hybrid-0.8b": Job("Qwen3.5 0.8B", "qwen3_5_text", _HYBRID, "recurrent", 2, (10**6, 2048), 4),
    "bert-classify": Job("BERT base, classifier", "bert", {}, "fp32 classify", 32, (100, 512), 12),
    "short-1.5b": Job("Qwen2.5 1.5B, LoRA", "qwen2", _QWEN_2, f"{_LORA} left", 16, (120, 512)),
    "window-0.8b": Job("Mistral 0.8B", "mistral", _MISTRAL, "checkpoint", 4, (1500, 4096)),
    "oss-20b": Job("gpt-oss 20B, 4 layers", "gpt_oss", _OSS, "", 2, (10**6, 2048), 3),
    "vl-2b": Job("Qwen3-VL 2B", "qwen3_vl", media.QWEN3_VL, "checkpoint media", 4, (300, 1024)),
    "whisper-large": Job("Whisper large-v3", "whisper", media.WHISPER, "media", 8, (60, 448)),
    "flux-lora": Job("Flux, 12 blocks, LoRA", "flux", _FLUX, _LATENTS, 1, (4608, 4608), 4),
    "wan-lora": Job("Wan 1.3B, 12 blocks, LoRA", "wan", _WAN, _LATENTS, 1, (8312, 8312), 4),
    "trl-sft": Job("Qwen3 0.6B, SFTTrainer", "qwen3", QWEN, f"{_TRL} sft", 8, (500, 1000)),
    "trl-dpo": Job("Qwen3 0.6B, DPOTrainer", "qwen3", QWEN, f"{_TRL} dpo", 4, (700, 1400)),
    "trl-grpo": Job("Qwen3 0.6B, GRPOTrainer", "qwen3", QWEN, f"{_TRL} grpo", 8, (1280, 1280)),
}


class Entry(NamedTuple):
    """One contender at one job. A tuned one has no checkpointing, and its rows lie end to end."""

    name: str
    contender: str

    def __str__(self) -> str:
        return f"{self.name} {self.contender}"

    @property
    def job(self) -> Job:
        return JOBS[self.name]

    @property
    def library(self) -> str:
        return self.contender.partition("-")[0]

    @property
    def is_tuned(self) -> bool:
        return self.contender.endswith(TUNED)


def entries(name: str) -> list[Entry]:
    """The contenders that can run a job. The long one does not fit without checkpointing."""
    job, peers = JOBS[name], ["pytorch", "compile"]
    if job.has("latents"):
        return [Entry(name, contender) for contender in (*peers, OURS, NO_HOPPER, LEAST)]
    if job.has("media") or job.model_type == "gpt_oss":
        peers += ["liger"] * (job.model_type != "whisper")
        return [Entry(name, contender) for contender in (*peers, OURS, NO_HOPPER)]
    peers += ["liger"] * (not job.has("classify"))
    peers += [UNSLOTH] * (not job.has("classify", *TRL))
    if job.timed > 1 and not job.has("recurrent", "classify"):
        peers += [peer + TUNED for peer in peers]
    ours = [OURS, NO_HOPPER, *[LEAST] * job.has("checkpoint"), *[UNSHARED] * job.has("dpo", "grpo")]
    ours += [FP8] * name.endswith(("-8b", "sft-1b"))
    return [Entry(name, contender) for contender in (*peers, *ours)]


def check_first_losses(rows: Sequence[Mapping[str, Any]]) -> None:
    """A classifier's loss is a mean over few labels, so other dropout masks move it further."""
    losses: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        if row["unit"] in (FINETUNE, FINETUNE_START):
            name, contender = row["case"].split()
            losses.setdefault(name, {})[contender] = [row["values"]["first loss"]]
    for name, series in losses.items():
        check_losses(name, series, 0.1 if JOBS[name].has("classify") else LOSS_TOLERANCE)


def shortened(job: Job, **changes: Any) -> Job:
    """Two layers, one of each kind, are enough to fill a compiler's cache."""
    if job.has("latents"):
        return job._replace(config=diffusion.shortened(job.config))
    if job.has("media"):
        return job._replace(config=media.shortened({**job.config, **changes}))
    if job.model_type == "gemma3_text":
        changes.update(layer_types=["sliding_attention", "full_attention"])
    if job.has("recurrent"):
        changes.update(layer_types=["linear_attention", "full_attention"])
    return job._replace(config={**job.config, "num_hidden_layers": 2, **changes})


def make_config(job: Job, **others: Any) -> Any:
    import transformers

    if DEVICE == "cpu":
        job = shortened(job, vocab_size=300, hidden_size=192, intermediate_size=64)
    return transformers.AutoConfig.for_model(job.model_type, **job.config, **others)


def make_model(job: Job) -> Any:
    import transformers

    torch.manual_seed(0)
    if job.has("latents"):
        return diffusion.make_model(job.model_type, job.config, DEVICE).train()
    if job.has("media"):
        return media.make_model(job.model_type, job.config, DEVICE).train()
    task = "SequenceClassification" if job.has("classify") else "CausalLM"
    config = make_config(job) if job.has(*TRL) else make_config(job, use_cache=False)
    with torch.device(DEVICE):
        dtype = torch.float32 if job.has("fp32") else torch.bfloat16
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)
    if job.has("nf4"):
        _quantize(model)
    return model.train()


def _quantize(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.model.layers.modules()):
        for name, old in list(parent.named_children()):
            if type(old) is torch.nn.Linear:
                sizes, options = (old.in_features, old.out_features), {"quant_type": "nf4"}
                new = Linear4bit(*sizes, False, torch.bfloat16, device="meta", **options)
                new.weight = Params4bit(old.weight.data, False, module=new, **options).to(DEVICE)
                setattr(parent, name, new)
    model.is_loaded_in_4bit = True


def make_rows(job: Job, seed: int, count: int) -> list[list[Tensor]]:
    """The tokens of each row of `count` batches."""
    random = torch.Generator().manual_seed(seed)
    vocabulary = make_config(job).vocab_size
    (median, cap), batches = job.lengths, []
    for _ in range(count):
        lengths = (median * (0.7 * torch.randn(job.rows, generator=random)).exp()).clamp(16, cap)
        lengths = lengths.long() if DEVICE == "cuda" else lengths.long() * 16 // cap + 4
        tokens = torch.randint(1, vocabulary, (job.rows, int(lengths.max())), generator=random)
        batches.append([row[:length] for row, length in zip(tokens, lengths)])
    return batches


def labels_of(row: Tensor) -> Tensor:
    """A quarter of each row is a prompt."""
    return row.where(torch.arange(len(row)) >= len(row) // 4, -100)


def collate(job: Job, rows: Any, is_tuned: bool) -> Batch:
    if job.has("latents"):
        return {name: tensor.to(DEVICE) for name, tensor in rows.items()}
    if job.has("media"):
        return {name: t.to(DEVICE) for name, t in media.collate(job.model_type, rows).items()}
    lengths = torch.tensor([len(row) for row in rows])
    batch: Batch = {"input_ids": rows, "labels": [labels_of(row) for row in rows]}
    if is_tuned or job.has("packed"):
        batch["position_ids"] = [torch.arange(len(row)) for row in rows]
        batch = {name: torch.cat(parts)[None] for name, parts in batch.items()}
    else:
        batch["attention_mask"] = [torch.ones_like(row) for row in rows]
        side = "left" if job.has("left") else "right"
        for name, parts in batch.items():
            filler = -100 if name == "labels" else 0
            batch[name] = torch.nn.utils.rnn.pad_sequence(parts, True, filler, side)
    if job.has("classify"):
        batch["labels"] = lengths % 2
    batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
    if is_tuned:
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        batch.update(starts=starts.int().to(DEVICE), longest=int(lengths.max()))
    return batch


def make_texts(job: Job, seed: int, count: int) -> list[list[dict[str, str]]]:
    """The same for TRL, which tokenizes. A letter is a token, and a text's cap twice its median."""
    random = torch.Generator().manual_seed(seed)
    medians = {"prompt": 125, "completion": 375}
    if job.has("dpo"):
        medians = {"prompt": 300, "chosen": 200, "rejected": 200}

    def letters(length: int) -> str:
        length = length if DEVICE == "cuda" else 1 + length // 64
        return bytes(torch.randint(97, 123, (length,), generator=random).tolist()).decode()

    def text(median: int) -> str:
        length = median * (0.7 * torch.randn(1, generator=random)).exp()
        return letters(int(length.clamp(8, 2 * median)))

    if job.has("grpo"):
        return [
            [{"prompt": letters(1024), "answers": "".join(letters(256) for _ in range(job.rows))}]
            for _ in range(count)
        ]
    return [
        [{name: text(median) for name, median in medians.items()} for _ in range(job.rows)]
        for _ in range(count)
    ]


def make_batches(job: Job, seed: int, count: int) -> list[Any]:
    if job.has("latents"):
        random = torch.Generator().manual_seed(seed)
        return [diffusion.make_batch(job.model_type, random, DEVICE) for _ in range(count)]
    if job.has("media"):
        random, texts = torch.Generator().manual_seed(seed), make_rows(job, seed, count)
        return [[media.make_row(job.model_type, t, random, DEVICE) for t in b] for b in texts]
    return (make_texts if job.has(*TRL) else make_rows)(job, seed, count)


def count_tokens(rows: Any) -> int:
    """Those of a batch that are no padding. A prompt with two answers counts once."""
    if isinstance(rows, dict):
        return diffusion.count_tokens(rows)
    return sum(sum(map(len, row.values())) if isinstance(row, dict) else len(row) for row in rows)
