"""What a run on symbols accepts as a formula, and what it refuses."""

import functools
import gc
import math
import types
import weakref

import pytest
import torch
from torch import nn

from apex._fuse.parts.activation import activation_name

SCALE, SEEN = 1.0, []


def module_of(function, **attributes):
    module = type("Activation", (nn.Module,), {"forward": function})()
    vars(module).update(attributes)
    return module


def silu(x):
    return x * torch.sigmoid(x)


def spelt_out(self, x):
    inner = math.sqrt(2 / math.pi) * (0.044715 * torch.pow(x, 3.0) + x)
    return (torch.tanh(inner) + 1.0) * x * 0.5


def by_a_flag(self, x):
    return silu(x) if self.flag else x.tanh()


def by_a_global(self, x):
    return silu(x) if SCALE == 1 else x


def same_on_both_branches(self, x):
    return silu(x) if x.dtype in (torch.float16, torch.bfloat16) else nn.functional.silu(x)


def differs_by_dtype(self, x):
    return x if x.dtype == torch.float16 else silu(x)


def differs_by_identity(self, x):
    return x if x.dtype is torch.float16 else silu(x)


def differs_by_set(self, x):
    return x if x.dtype in {torch.float16} else silu(x)


def differs_by_type(self, x):
    return x if type(x) is nn.Parameter else silu(x)


def differs_by_state(self, x):
    return silu(x) if torch.is_grad_enabled() else x


def differs_by_value(self, x):
    return silu(x) if x.max() > 0 else x


def widens(self, x):
    return silu(x.float())


def logs(self, x):
    SEEN.append(x)
    return silu(x)


def counts(self, x):
    global SCALE
    SCALE = 1.0
    return silu(x)


def hooks(self, x):
    x.retain_grad()
    return silu(x)


def swallows(self, x):
    try:
        return x.numpy() * len(SEEN)
    except Exception:
        return silu(x)


def swallows_a_value(self, x):
    try:
        return x * float(x.sum())
    except Exception:
        return silu(x)


def test_spellings():
    assert activation_name(module_of(spelt_out)) == activation_name(nn.GELU("tanh")) == "gelu_tanh"
    assert activation_name(nn.functional.gelu) == activation_name(nn.GELU()) == "gelu"
    for activation in (silu, nn.SiLU(), nn.functional.silu, module_of(same_on_both_branches)):
        assert activation_name(activation) == "silu"


@pytest.mark.parametrize(
    "forward",
    [
        *(differs_by_dtype, differs_by_identity, differs_by_set, differs_by_type),
        *(differs_by_state, differs_by_value, widens, logs, counts, hooks),
        *(swallows, swallows_a_value),
    ],
)
def test_what_may_compute_something_else_is_refused(forward):
    assert activation_name(module_of(forward)) is None and not SEEN


def test_a_proof_ends_when_what_it_read_changes(monkeypatch):
    flagged, scaled = module_of(by_a_flag, flag=True), module_of(by_a_global)
    assert activation_name(flagged) == activation_name(scaled) == "silu"
    flagged.flag = False
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert activation_name(flagged) is activation_name(scaled) is None
    flagged.flag = True
    assert activation_name(flagged) == "silu"
    monkeypatch.setitem(globals(), "silu", torch.tanh)
    assert activation_name(flagged) is None


@pytest.mark.parametrize(
    "reference",
    [
        lambda module: lambda: module,
        lambda module: lambda kept=module: kept,
        lambda module: functools.partial(module.train),
        lambda module: types.SimpleNamespace(owner=module),
        lambda module: [module],
        lambda module: {"owners": (module,)},
    ],
)
def test_a_module_that_refers_to_itself_is_freed(reference):
    module = module_of(lambda self, x: x.relu() if self.extra[0] else x)
    vars(module)["extra"] = reference(module)
    assert activation_name(module) is None
    module = weakref.ref(module)
    gc.collect()
    assert module() is None
