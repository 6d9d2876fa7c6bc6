"""Finds the imported names that Python source uses, without running it."""

from __future__ import annotations

import ast
import json
import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Callable, Iterator

_SUFFIXES = (".py", ".pyw", ".ipynb")


def source_files(path: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """`path` itself, or the sources under it, outside hidden folders and installed packages."""
    if not path.is_dir():
        yield path
        return
    for folder, inner, files in os.walk(path, onerror=on_error):
        inner[:] = sorted(n for n in inner if not n.startswith(".") and n != "site-packages")
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(_SUFFIXES))


def parse(path: Path) -> ast.AST:
    """Raises `OSError`, `SyntaxError` or `ValueError`. Python itself decodes the bytes."""
    source: str | bytes = path.read_bytes()
    if path.suffix == ".ipynb":
        source = _code_cells(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as those for the escapes in old code.
        return ast.parse(source)


def used_names(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Each name that is imported, or reached as an attribute of one, and its line."""
    meanings: dict[str, set[str | None]] = defaultdict(set)  # None stands for a variable.
    stubs: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                meanings[alias.asname or top].add(alias.name if alias.asname else top)
                yield alias.name, node.lineno
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                name = module if alias.name == "*" else f"{module}.{alias.name}"
                meanings[alias.asname or alias.name].add(name)
                yield name, node.lineno
        elif isinstance(node, ast.Assign):
            # `amp = None` after a failed import leaves the meaning of `amp` as it is.
            imported = _imported_by_call(node.value)
            if imported or isinstance(node.value, ast.Constant):
                stubs.update(node.targets)
            for target in node.targets:
                if imported and isinstance(target, ast.Name):
                    meanings[target.id].add(imported)
        elif isinstance(node, ast.Call) and _imported_by_call(node):
            yield _imported_by_call(node), node.lineno
        elif isinstance(node, ast.arg):
            meanings[node.arg].add(None)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in stubs:
            meanings[node.id].add(None)

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            first, _, rest = _dotted(node).partition(".")
            # Scopes are not followed, so a name with two meanings in the file is not judged.
            if len(meanings[first]) == 1 and None not in meanings[first]:
                (meaning,) = meanings[first]
                yield f"{meaning}.{rest}", node.lineno


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _imported_by_call(node: ast.AST) -> str:
    """The "x" of `importlib.import_module("x")`."""
    if not (isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant)):
        return ""
    imports = _dotted(node.func).rpartition(".")[2] in ("import_module", "__import__")
    return str(node.args[0].value) if imports else ""


def _code_cells(notebook: str | bytes) -> str:
    try:
        cells = [cell for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "code"]
        code = "\n".join("".join(cell["source"]) for cell in cells)
    except (KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4") from None
    return re.sub(r"(?m)^([ \t]*)(?:![^=]|%+[a-z]).*", r"\1pass", code)  # IPython's own lines.
