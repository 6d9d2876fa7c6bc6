"""What we know of TRL. Its trainers give a model a `forward` that can score labels without logits.

That function is made anew for each model, and holds its settings in its closure.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from types import FunctionType
from typing import Any, Callable, Iterator, NamedTuple

from torch import Tensor, nn

from apex._fuse.proof import source
from apex._fuse.rule import Unproven

SWITCH = "fused_lm_head"  # The argument with which a trainer asks for scores.
ROUTER_WEIGHT = "router_aux_loss_coef"
OTHER_SCORES = ("support_ids", "score_ids")  # Arguments that ask for more than the labels' scores.
_OLDEST, _NEWEST = (1, 15), (1, 21)
_NEWEST_TEXT = "ffcd6311a3845745"  # A later release that has the same function is known too.
_HOME, _KERNEL = "trl.trainer.utils", "_ChunkedLogProbFunction"
_SFT_OUTPUTS = ("log_probs", "entropy", "is_top1")


def scorer_of(model: Any) -> FunctionType | None:
    """TRL's function, under whatever has wrapped it since."""
    function = vars(model).get("forward")
    while function is not None:
        function = getattr(function, "__func__", function)
        if source.home(function) == _HOME and SWITCH in (function.__kwdefaults__ or ()):
            return function  # type: ignore[no-any-return]
        function = getattr(function, "__wrapped__", None)
    return None


@functools.lru_cache(maxsize=None)
def _is_known(code: Any, version: str) -> bool:
    if _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST:
        return True
    lines = (line.strip() for line in inspect.getsourcelines(code)[0])
    text = "".join(line for line in lines if not line.startswith("#"))
    return hashlib.sha256(text.encode()).hexdigest().startswith(_NEWEST_TEXT)


class Settings(NamedTuple):
    backbone_attr: str
    cast_lm_head_to_fp32: bool
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    temperature: float
    text_config: Any
    vocab_size: int | None = None

    @property
    def are_for_a_sum(self) -> bool:
        """Whether the trainer is likely to add the scores up, all with one weight."""
        return self.outputs == _SFT_OUTPUTS


def _cells(scorer: FunctionType) -> dict[str, Any]:
    return dict(zip(scorer.__code__.co_freevars, scorer.__closure__ or ()))


def settings_of(scorer: FunctionType) -> Settings:
    """Raises `Unproven` unless we know what the function computes."""
    version = sys.modules["trl"].__version__
    if not _is_known(scorer.__code__, version):
        raise Unproven(f"TRL {version} is a release that we do not know, so it keeps its own")
    if not getattr(scorer.__globals__[_KERNEL], "__module__", "").startswith("trl."):
        raise Unproven("TRL's function for log-probabilities is missing, or another library's")
    cells = _cells(scorer)
    return Settings(**{n: cells[n].cell_contents for n in Settings._fields if n in cells})


@contextlib.contextmanager
def diverted(scorer: FunctionType, forward: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, this model's calls without `SWITCH` go to `forward(its own forward, ...)`.

    They pass through all that has wrapped TRL's function, such as accelerate's autocast.
    """
    cell = _cells(scorer)["original_forward"]
    original = cell.cell_contents
    cell.cell_contents = functools.partial(forward, original)
    try:
        yield
    finally:
        cell.cell_contents = original


def output(scorer: FunctionType, **fields: Any) -> Any:
    return scorer.__globals__["FusedCausalLMOutput"](**fields)


def own_scores(
    scorer: FunctionType, settings: Settings, x: Tensor, weight: Tensor, bias: Any, target: Tensor
) -> tuple[Tensor, Tensor]:
    """TRL's log-probabilities and entropy, both with a gradient. No target may be ignored."""
    names, cap = scorer.__globals__, settings.final_logit_softcapping
    options = (
        settings.temperature,
        names["_CHUNKED_LOGPROB_CHUNK_SIZE"],
        cap,
        settings.logit_scale,
    )
    found = names[_KERNEL].apply(x, weight, bias, target, *options, ("log_probs", "entropy"))
    return found[0], found[1]


def router_loss(settings: Settings, logits: Any, mask: Any) -> Tensor:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func as balance

    return balance(logits, logits[0].shape[-1], settings.text_config.num_experts_per_tok, mask)  # type: ignore[return-value]


def reference_of(trainer: Any) -> nn.Module | None:
    """The frozen model whose scores a trainer compares with its own model's."""
    model = getattr(trainer, "ref_model", None)
    return model if isinstance(model, nn.Module) and model is not trainer.model else None
