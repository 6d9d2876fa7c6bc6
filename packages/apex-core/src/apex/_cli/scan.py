"""Finds the imported names that Python source uses, without running it."""

from __future__ import annotations

import ast
import json
import os
import re
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Callable, Iterator

_SUFFIXES = (".py", ".pyw", ".ipynb")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
# The magics that IPython runs without their `%`, and that people write so.
_BARE = "pip|conda|mamba|uv|cd|ls|ll|pwd|mkdir|rmdir|rm|cp|mv|cat|env|run|load_ext|matplotlib"
# `!ls`, `x = !ls`, `%magic`, `mkdir out` and `name?`, with their continuation lines.
_IPYTHON = re.compile(
    rf"(?m)^([ \t]*)(?:(?:[\w, ]+= *)?(?:!(?!=)|%+[a-z])|\?|[\w.]+\?"
    rf"|(?:{_BARE}) +(?![-+*/|&]?=|[,(])\S)(?:\\\n|.)*"
)
# Cell magics whose cell holds another language. That of any other may be Python.
_FOREIGN = re.compile(
    r"\s*%%(?:bash|sh|shell|cmd|sx|system|!|script(?! +\S*python)|html|HTML|js|javascript|latex"
    r"|markdown|svg|perl|ruby|R|sql|bigquery"
    r"|(?:writefile|file)(?!.*\.py\w?['\"]?[ \t]*$))(?!\w)",
    re.MULTILINE,
)


def source_files(path: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """`path` itself, or the sources under it, outside hidden folders and installed packages."""
    if not path.is_dir():
        yield path
        return
    for folder, inner, files in os.walk(path, onerror=on_error):
        inner[:] = sorted(n for n in inner if not n.startswith(".") and n != "site-packages")
        # macOS keeps the attributes of `train.py` in `._train.py`.
        names = [n for n in files if n.lower().endswith(_SUFFIXES) and not n.startswith("._")]
        yield from (Path(folder, name) for name in sorted(names))


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def parse(path: Path, on_error: Callable[[str], None]) -> ast.AST:
    """Raises `OSError`, `SyntaxError` or `ValueError`. Python itself decodes the bytes.

    In a notebook, the number of a cell stands for its lines, and a broken cell goes to `on_error`.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as those for the escapes in old code.
        if not is_notebook(path):
            return ast.parse(path.read_bytes())
        tree = ast.parse("")
        for number, code in _code_cells(path.read_bytes()):
            code = re.sub(r"\r\n?", "\n", code)
            try:
                cell = _parse_cell(code)
            except SyntaxError as error:
                if not _FOREIGN.match(code):
                    on_error(f"{path}, cell {number}: {error.msg} (line {error.lineno})")
                continue
            for node in ast.walk(cell):
                vars(node)["lineno"] = number
            tree.body += cell.body
        return tree


def used_names(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Each name that is imported, or reached as an attribute of one, and its line."""
    meanings: dict[str, set[str]] = defaultdict(set)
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
            imported = _imported_by_call(node.value, "import_module")
            if imported or isinstance(node.value, ast.Constant):
                stubs.update(node.targets)
            for target in node.targets:
                if imported and isinstance(target, ast.Name):
                    meanings[target.id].add(imported)
        elif isinstance(node, ast.Call):
            imported = _imported_by_call(node, "import_module", "__import__")
            if imported:
                yield imported, node.lineno

    for name, line in _attributes(tree, set(), stubs):
        first, _, rest = name.partition(".")
        if len(meanings[first]) == 1:  # A name that two imports bind is not judged.
            (meaning,) = meanings[first]
            yield f"{meaning}.{rest}", line


def _attributes(scope: ast.AST, outer: set[str], stubs: set[ast.AST]) -> Iterator[tuple[str, int]]:
    """The dotted names that `scope` reads, but for those of its variables and the `outer` ones."""
    nodes, variables = list(ast.iter_child_nodes(scope)), set(outer)
    for node in nodes:
        if isinstance(node, ast.arg):
            variables.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in stubs:
            variables.add(node.id)
        if not isinstance(node, _SCOPES):
            nodes.extend(ast.iter_child_nodes(node))
    for node in nodes:
        if isinstance(node, _SCOPES):
            yield from _attributes(node, outer if type(scope) is ast.ClassDef else variables, stubs)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            name = _dotted(node)
            if name.partition(".")[0] not in variables:
                yield name, node.lineno


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _imported_by_call(node: ast.AST, *functions: str) -> str:
    """The "x" of `importlib.import_module("x")`."""
    if not (isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant)):
        return ""
    imports = _dotted(node.func).rpartition(".")[2] in functions
    return str(node.args[0].value) if imports else ""


def _code_cells(notebook: bytes) -> list[tuple[int, str]]:
    try:
        cells = enumerate(json.loads(notebook)["cells"], 1)
        prose = ("markdown", "raw")
        return [(n, "".join(cell["source"])) for n, cell in cells if cell["cell_type"] not in prose]
    except (KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4") from None


def _parse_cell(code: str) -> ast.Module:
    try:
        return ast.parse(code)
    except SyntaxError:
        code = re.sub(
            r"(?<!%)%(?:time|timeit|prun)(?: +-\w+(?: +\d+)?)* +", "", textwrap.dedent(code)
        )
        return ast.parse(_IPYTHON.sub(r"\1pass", code))
