"""A GPT-2 124M step: 16 x 1024 tokens, fp32 weights, bf16 autocast, clipping and AdamW."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

import torch

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam
from benchmarks.harness import Bench
from benchmarks.steps import compare_steps, training_step
from benchmarks.timing import Call

sys.path.append(str(Path(__file__).parents[2] / "examples"))

from fused_gpt import APEX_PARTS, FusedGPT
from gpt import GPT, SIZES

CONFIG = SIZES["124m"]
OPTIONS = {"lr": 6e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}


def build(parts: str, compiled: bool = False) -> Call:
    torch.manual_seed(0)
    with torch.device("cuda"):
        batch = torch.randint(CONFIG.vocabulary, (CONFIG.batch, CONFIG.context + 1))
        model = {"pytorch": GPT, "classic": partial(GPT, parts=APEX_PARTS), "all": FusedGPT}[parts](
            CONFIG
        )
    parameters = list(model.parameters())
    if parts == "pytorch":
        optimizer = torch.optim.AdamW(parameters, fused=True, **OPTIONS)
        clip = partial(torch.nn.utils.clip_grad_norm_, parameters, 1.0)
    elif parts == "classic":
        optimizer, clip = FusedAdam(parameters, **OPTIONS), partial(clip_grad_norm_, parameters, 1)
    else:
        optimizer, clip = FusedAdam(parameters, max_grad_norm=1.0, **OPTIONS), None
    forward = torch.compile(model, fullgraph=True) if compiled else model
    return training_step(optimizer, partial(forward, batch), clip)


def run(bench: Bench) -> None:
    builders = {"Apex's names": partial(build, "classic"), "our additions": partial(build, "all")}
    if bench.has_peer("pytorch"):
        builders["pytorch"] = partial(build, "pytorch")
    if bench.has_peer("compile"):
        builders["compile"] = partial(build, "pytorch", compiled=True)
        builders["under torch.compile"] = partial(build, "all", compiled=True)
    targets = {
        "Apex's names": ("pytorch", round(1 / 1.30, 3), None),
        "our additions": ("compile", 1.0, 1.0),
        "under torch.compile": ("compile", round(1 / 1.03, 3), None),
    }
    compare_steps(bench, "GPT-2 step", builders, targets)
