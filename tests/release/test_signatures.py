"""A program that was written against a release finds the same names and arguments."""

import functools
import importlib
import json

import pytest

from apex._core import compat
from tests.release import surface
from tests.release.cases import DATA

RECORDED = {
    f"{path.stem}-{module}": (module, entries)
    for path in sorted(DATA.glob("*.json"))
    for module, entries in json.loads(path.read_text()).items()
}

# What has changed on purpose, as the old text and the new. The changelog has each upgrade step.
BREAKS = {
    "apex.contrib.sparsity.ASP.init_model_for_pruning": ("permutation=True", "permutation=None"),
    **dict.fromkeys(
        [
            "apex.contrib.fmha.fmha.FMHA.forward",
            "apex.contrib.multihead_attn.EncdecMultiheadAttn.forward",
            "apex.contrib.multihead_attn.SelfMultiheadAttn.forward",
        ],
        ("is_training=True", "is_training=None"),
    ),
}


def now(module, name, old):
    if module == "torch.ops.apex":
        return surface.schema(name)
    value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    found = surface.describe(value)
    if found == "class":
        return " ".join([found, *(base for base in old.split() if base in surface.bases(value))])
    return "attribute" if old == "attribute" else found


@pytest.mark.parametrize("module, entries", RECORDED.values(), ids=RECORDED)
def test_released_names_keep_their_signatures(module, entries):
    if not surface.is_importable(module):
        pytest.skip("needs a newer PyTorch")
    if module == "torch.ops.apex":
        if not compat.HAS_CUSTOM_OP:
            pytest.skip("needs custom operators")
        assert set(surface.snapshot()[module]) == set(entries), "only Apex's names belong there"
    else:
        exported = getattr(importlib.import_module(module), "__all__", None)
        assert exported is None or {name.split(".")[0] for name in entries} <= set(exported)
    broken = []
    for name, released in entries.items():
        old = released.replace(*BREAKS.get(f"{module}.{name}", ("", "")))
        try:
            new = now(module, name, old)
        except AttributeError as error:
            new = f"gone: {error}"
        if not surface.serves(new, old):
            broken.append(f"{module}.{name}\n  was {old}\n  is  {new}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    "old, new, allowed",
    [
        ("(x, b=(1, 2))", "(x, b=(1, 2), c=None, *, d=0)", True),
        ("(x, *, a=1, **kwargs)", "(x, *, a=1, b=2, **kwargs)", True),
        ("(*args)", "(*args, a=1)", True),
        ("(Tensor(a!) x) -> ()", "(Tensor(a!) x, int[] n=[1, 2]) -> ()", True),
        ("(x, b=(1, 2))", "(x, b=(1, 3))", False),
        ("(x, a=1)", "(input, a=1)", False),
        ("(x, a=1)", "(x, b=0, a=1)", False),
        ("(x, a=1)", "(x, *, a=1)", False),
        ("(x, *, a=1)", "(x)", False),
        ("(x)", "(x, a)", False),
        ("(x)", "(x, *, a)", False),
        ("(x)", "(x, /)", False),
        ("(x, **kwargs)", "(x)", False),
        ("(x, *args)", "(x, a=1, *args)", False),
        ("(Tensor x) -> Tensor", "(Tensor(a!) x) -> Tensor", False),
        ("(Tensor x) -> Tensor", "(Tensor x) -> (Tensor, Tensor)", False),
        ("(x)", "class", False),
    ],
)
def test_only_optional_parameters_may_be_added(old, new, allowed):
    assert surface.serves(new, old) == allowed
