"""Rules of the source's layout that no behaviour would show."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(source).with_suffix("").parts).replace(".__init__", ""): path
    for source in ROOT.glob("packages/*/src")
    for path in source.rglob("*.py")
}
PRIVATE = re.compile(r"torch(\.\w+)*\._(?!_)\w")
# Private attributes of PyTorch's tensors and modules.
ATTRIBUTES = re.compile(r"_version|_is_view|_is_zerotensor|_base|_(for|back)ward(_pre)?_hooks")
MODE_QUERIES = re.compile(
    r"is_compiling|is_exporting|is_tracing|tracing_state|in_(function_transform|forward_ad|dispatch_mode)"
)


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def dotted(node):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_private_pytorch_names_stand_in_compat_alone():
    found = [
        f"{module}: {name}"
        for module, path in SOURCES.items()
        if not module.startswith("apex._core.compat")
        for node in nodes(path)
        for name in [dotted(node), *imported(node)]
        if PRIVATE.match(name)
        or (ATTRIBUTES.fullmatch(getattr(node, "attr", "")) and not name.startswith("self._"))
    ]
    assert not sorted(set(found))


def test_only_core_asks_which_mode_pytorch_is_in():
    found = [
        f"{module}: {name}"
        for module, path in SOURCES.items()
        if "apex-core" not in path.parts
        for node in nodes(path)
        for name in [dotted(node), *imported(node)]
        if MODE_QUERIES.fullmatch(name.rpartition(".")[2])
    ]
    assert not sorted(set(found))


def test_no_family_imports_the_private_package_of_another():
    found = [
        f"{module}: {name}"
        for module, path in SOURCES.items()
        for node in nodes(path)
        for name in imported(node)
        for owner in [SOURCES.get(".".join(name.split(".")[:2]))]
        if name.startswith("apex._") and owner is not None
        if owner.relative_to(ROOT).parts[1] not in ("apex-core", path.relative_to(ROOT).parts[1])
    ]
    assert not found


def running(node):
    """The nodes inside, those of functions too, but for what only a type checker reads."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and dotted(child.test) == "TYPE_CHECKING"):
            yield child
            yield from running(child)


def test_there_are_no_import_cycles():
    graphlib = pytest.importorskip("graphlib")
    graph = {
        module: {
            name if name in SOURCES else name.rpartition(".")[0]
            for node in running(ast.parse(path.read_text("utf-8")))
            for name in imported(node)
        }
        - {module}
        for module, path in SOURCES.items()
    }
    graph["apex"] = set()  # Its public functions load the rest when they are called.
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(SOURCES)


def test_the_runtime_and_the_kernel_families_know_nothing_of_fusing():
    found = [
        f"{module}: {name}"
        for module, path in SOURCES.items()
        if module != "apex" and not module.startswith(("apex._fuse", "apex._models", "apex._cli"))
        for node in nodes(path)
        for name in imported(node)
        if name.startswith("apex._fuse.")
    ]
    assert not found
