"""Describes public names in a form that reads the same on every Python and PyTorch."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import torch

import apex

CALLED_IMPLICITLY = ("__init__", "__call__")
P = inspect.Parameter


def sources():
    """The source folders of the checkout that `apex` was imported from."""
    return sorted(Path(apex.__file__).parents[3].glob("*/src"))


def is_importable(name):
    return "nccl_allocator" not in name or torch.__version__ >= "2.7"


def public_modules():
    for source in sources():
        for path in sorted(source.rglob("*.py")):
            name = ".".join(path.relative_to(source).with_suffix("").parts)
            if not is_importable(name):
                continue
            if name == "apex._autocast_utils" or not name.startswith("apex._"):  # One is Apex's.
                yield importlib.import_module(re.sub(r"\.__init__$", "", name))


def public_names(module):
    """Those in `__all__`, and else those that the module defines."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    return sorted(
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
        and (not name.startswith("_") or module.__name__ == "apex._autocast_utils")
    )


def is_ours(value):
    return getattr(value, "__module__", "").startswith("apex")


def members(value):
    """The public attributes of a class or an object, but for those that PyTorch gives it."""
    kinds = (value if inspect.isclass(value) else type(value)).__mro__
    names = {name for holder in (value, *filter(is_ours, kinds)) for name in vars(holder)}
    if isinstance(value, enum.EnumMeta):
        return sorted(value.__members__)
    return sorted(name for name in names if not name.startswith("_") or name in CALLED_IMPLICITLY)


def describe(value):
    """A signature such as `(x, eps=1e-05, *, bias=True)`, or a word for what has none."""
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value):
        return "class"
    if isinstance(value, enum.Enum):
        return f"= {value.value!r}"
    if isinstance(value, (bool, int, float, str)):
        return f"= {value!r}"
    is_function = inspect.isroutine(value) and callable(value)  # A cached property is not.
    if not is_function or getattr(value, "__module__", "").startswith("torch.nn.util"):
        return "attribute"
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=P.empty) for each in parameters]))


def bases(kind):
    """The paths of the ancestors that a program can name in `isinstance`."""
    paths = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__[1:-1])
    return [path for path in paths if "._" not in path.replace("._BatchNorm", "")]


def snapshot():
    """`{module: {name or Class.member: description}}`, with the operators under `torch.ops`."""
    found, seen = {}, set()
    for module in public_modules():
        entries = found[module.__name__] = {}
        for name in public_names(module):
            value = getattr(module, name)
            entries[name] = describe(value)
            if entries[name] in ("class", "attribute") and is_ours(value) and id(value) not in seen:
                seen.add(id(value))
                if inspect.isclass(value) and not isinstance(value, enum.EnumMeta):
                    entries[name] = " ".join(["class", *bases(value)])
                entries.update({f"{name}.{m}": describe(getattr(value, m)) for m in members(value)})
    operators = (name.split("::") for name in sorted(torch._C._dispatch_get_all_op_names()))
    found["torch.ops.apex"] = {name: schema(name) for space, name in operators if space == "apex"}
    return found


def schema(name):
    text = str(getattr(torch.ops.apex, name).default._schema)
    return text[text.index("(") :]


def _split(signature):
    """The parameters that go by position, those that go by name alone, and the result."""
    inside, _, result = signature.partition(" -> ")
    parts = re.findall(r"(?:[^,(\[]|\([^)]*\)|\[[^]]*\])+", inside[1:-1])
    parts = [part.strip() for part in parts]
    ends = (at + (part[:2] != "**") for at, part in enumerate(parts) if part.startswith("*"))
    end = next(ends, len(parts))
    return [part for part in parts[:end] if part != "*"], parts[end:], result


def serves(new, old):
    """Whether signature `new` is `old`, or `old` with optional parameters added at the end."""
    if not (new.startswith("(") and old.startswith("(")):
        return new == old
    (positional, named, result), (old_positional, old_named, old_result) = _split(new), _split(old)
    added = [part for part in (*positional[len(old_positional) :], *named) if part not in old_named]
    return (
        positional[: len(old_positional)] == old_positional
        and set(old_named) <= set(named)
        and all("=" in part for part in added)
        and result == old_result
    )
