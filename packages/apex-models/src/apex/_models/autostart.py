"""Under `apex run`, fuses each transformers `Trainer` as it begins to train."""

from __future__ import annotations

import functools
import json
import sys
from typing import Any, Callable

import apex


class _Run:
    """What a trainer remembers, so that each of its models is fused once."""

    is_training = False
    model: Any = None
    report: Any = None


def _compare(trainer: Any, options: dict[str, Any]) -> None:
    """The plain model may not even fit into memory, and that must not end the run."""
    try:
        found: Any = apex.compare(trainer, quiet=True, **options)
    except Exception as error:
        found = f"apex run could not compare: {type(error).__name__}: {error}"
    if trainer.is_world_process_zero():
        print(found, file=sys.stderr, flush=True)


def install(kind: Any, options: str, on_fuse: Callable[[], object]) -> None:
    """`kind` is the class `Trainer`, and `options` those of `apex.fuse` and "compare", as JSON."""
    chosen = json.loads(options)
    compares = chosen.pop("compare", False)
    plain_train, plain_model_init = kind.train, kind.call_model_init

    def fuse(trainer: Any, run: _Run) -> None:
        if run.model is not trainer.model:
            on_fuse()
            if compares and run.model is None:
                _compare(trainer, chosen)
            run.report, run.model = apex.fuse(trainer, **chosen), trainer.model

    @functools.wraps(plain_train)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = vars(self).setdefault("_apex_run", _Run())
        if self.model_init is None:
            fuse(self, run)
        run.is_training = True
        try:
            result = plain_train(self, *args, **kwargs)
        finally:
            run.is_training = False
        if self.is_world_process_zero():
            print(run.report.summary(), file=sys.stderr, flush=True)
        return result

    @functools.wraps(plain_model_init)
    def call_model_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        """With a `model_init`, `train` begins by making a new model and dropping the optimizer."""
        model, run = plain_model_init(self, *args, **kwargs), vars(self).get("_apex_run")
        if run is not None and run.is_training:
            self.model, self.optimizer = model, None
            fuse(self, run)
        return model

    kind.train, kind.call_model_init = train, call_model_init
