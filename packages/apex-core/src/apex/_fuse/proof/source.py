"""Makes a copy of a `forward` in which a few statements are replaced.

The copy is compiled from the function's own source, and only if that source compiles to the very
code that is running. It has the same globals, line numbers and decorators. In the patterns and
templates here, a name in capitals is a hole.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
from types import CellType, CodeType, FunctionType
from typing import Any, Callable, Dict, Iterator, Sequence

Holes = Dict[str, Any]


@functools.lru_cache(maxsize=None)
def _parse(text: str) -> Any:
    statement = ast.parse(text).body[0]
    return statement.value if isinstance(statement, ast.Expr) else statement


def _hole(node: Any) -> str | None:
    name = node.id if isinstance(node, ast.Name) else node
    return name if isinstance(name, str) and name.isupper() else None


def match(pattern: str, node: Any, **holes: Any) -> Holes | None:
    """What stands in each hole of a statement or expression, if `node` has its form.

    `holes` are those that are known. A model's own names may be in capitals too, so they must come
    this way, and never as part of the pattern.
    """

    def same(wanted: Any, found: Any) -> bool:
        hole = _hole(wanted)
        if hole is not None:
            return _spelt(holes.setdefault(hole, found)) == _spelt(found)
        if type(wanted) is not type(found):
            return False
        if isinstance(wanted, list):
            return len(wanted) == len(found) and all(map(same, wanted, found))
        if isinstance(wanted, ast.AST):
            return all(same(value, getattr(found, name)) for name, value in ast.iter_fields(wanted))
        return bool(wanted == found)

    return holes if same(_parse(pattern), node) else None


def match_all(patterns: Sequence[str], block: Sequence[Any]) -> Holes | None:
    """The same for the first statements of a block, whose patterns share their holes."""
    holes: Holes | None = {} if len(block) >= len(patterns) else None
    for pattern, statement in zip(patterns, block):
        holes = None if holes is None else match(pattern, statement, **holes)
    return holes


def _spelt(node: Any) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return ast.dump(node) if isinstance(node, ast.AST) else str(node)


def fill(template: str, place: ast.AST, **holes: Any) -> Any:
    """A statement or expression at the line of `place`. A hole takes a node, or a name."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            value = holes.get(node.id, node)
            if isinstance(value, (str, ast.Name)):
                return ast.copy_location(ast.Name(_spelt(value), node.ctx), place)
            return value

    tree = copy.deepcopy(_parse(template))
    for node in ast.walk(tree):
        ast.copy_location(node, place)
        if isinstance(node, ast.Attribute):
            node.attr = holes.get(node.attr, node.attr)
    return Filler().visit(tree)


def replace(root: ast.AST, old: ast.AST, new: ast.AST) -> None:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return new if node is old else self.generic_visit(node)

    Replacer().visit(root)


def mentions(node: ast.AST, name: ast.Name) -> int:
    return sum(isinstance(part, ast.Name) and part.id == name.id for part in ast.walk(node))


def may_write(root: ast.AST) -> bool:
    """Whether it spells a change in place."""
    return any(
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Attribute) and node.attr.endswith("_"))
        for node in ast.walk(root)
    )


def _after(definition: ast.FunctionDef, statement: Any) -> list[Any]:
    steps = (node for node in ast.walk(definition) if isinstance(node, ast.stmt))
    return [step for step in steps if step.lineno > statement.end_lineno]


def may_write_later(definition: ast.FunctionDef, statement: Any, *values: ast.AST) -> bool:
    """Whether a later statement may write to a name in `values`, which a kernel would save."""
    names = [n for value in values for n in ast.walk(value) if isinstance(n, ast.Name)]
    simple = [step for step in _after(definition, statement) if not hasattr(step, "body")]
    writes = filter(may_write, simple)
    return any(mentions(step, name) for step in writes for name in names if name.id != "self")


def may_need_strides(definition: ast.FunctionDef, statement: Any) -> bool:
    """Whether later statements reorder and view, which may rest on a result's layout."""
    later = _after(definition, statement)
    used = {getattr(node, "attr", None) for step in later for node in ast.walk(step)}
    return "view" in used and bool(used & {"T", "mT", "movedim", "permute", "t", "transpose"})


def assigned(statement: Any) -> ast.Name | None:
    """The one name that a statement assigns to, if it is such a statement."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return targets[0] if len(targets) == 1 and isinstance(targets[0], ast.Name) else None


def reads(node: ast.AST, name: ast.Name) -> list[Any]:
    found = [part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id == name.id]
    updates = [part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    return [part for part in found if not isinstance(part.ctx, ast.Store) or part in updates]


def rebinds(statement: Any, name: ast.Name) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    return any(getattr(part, "id", None) == name.id for part in parts)


def is_dead(definition: ast.FunctionDef, block: list[Any], place: int, name: ast.Name) -> bool:
    """Whether nothing reads, after `block[place]`, the value that `name` had before it."""
    inner = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp)  # These may read it at any time.
    scopes = [node for node in ast.walk(definition) if isinstance(node, inner)][1:]
    if any(mentions(scope, name) for scope in scopes):
        return False
    for statement in block[place:]:
        if statement is not block[place] and reads(statement, name):
            return False
        if rebinds(statement, name):
            return True
    end = block[place].end_lineno
    return all(part.lineno <= end for part in reads(definition, name))


def inlined(definition: ast.FunctionDef, block: list[Any], place: int) -> Any:
    """The value of `block[place]`, with that of the statement before in the place of its name.

    None unless that name serves for this alone. The block stays as it is, and shares its nodes.
    """
    name, value = assigned(block[place - 1]), block[place].value
    uses = reads(value, name) if name and value else []
    if not (name and len(uses) == 1 and is_dead(definition, block, place, name)):
        return None
    result = copy.deepcopy(value, {id(uses[0]): block[place - 1].value})
    return result if uses[0] is not value else None


def blocks(node: Any) -> Iterator[list[Any]]:
    """The body of a function, and those of the `if` statements in it."""
    for block in (node.body, getattr(node, "orelse", [])):
        yield block
        for statement in block:
            if isinstance(statement, ast.If):
                yield from blocks(statement)


@functools.lru_cache(maxsize=8)
def _file(name: str) -> tuple[ast.Module, CodeType]:
    text = "".join(linecache.getlines(name))
    return ast.parse(text), compile(text, name, "exec", dont_inherit=True)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def definition_of(function: FunctionType, is_method: bool = True) -> ast.FunctionDef | None:
    """None if the source is missing or has changed, or if the function needs its surroundings."""
    code = function.__code__
    if code.co_freevars or (is_method and code.co_varnames[:1] != ("self",)):
        return None
    try:
        tree, compiled = _file(code.co_filename)
    except SyntaxError:
        return None
    if code not in _codes(compiled) or any("__" in name[1:-2] for name in code.co_names):
        return None  # A name with `__` inside may have been mangled by its class.
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            if first_line == code.co_firstlineno:
                return copy.deepcopy(node)
    return None


def _with(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(closure))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def home(function: Any) -> str:
    """The Python module in which the code of a function, a method or a partial was written."""
    function = getattr(function, "func", None) or getattr(function, "__func__", function)
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def is_from(function: Any, module: str) -> bool:
    """Whether a function was written in `module`, and has no other wrappers than its library's.

    `__module__` cannot tell, because a wrapper copies it.
    """
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return home(function) == module
    library = home(function).partition(".")[0]
    return library == module.partition(".")[0] and is_from(inner, module)


def _holds(cell: Any, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


def rewritten(
    function: Any,
    edit: Callable[[ast.FunctionDef, dict[str, Any]], bool],
    helpers: dict[str, Any],
    is_method: bool = True,
) -> FunctionType | None:
    """A copy of `function` with the changes that `edit` makes, or None if there are none.

    `edit` gets the definition and its globals. The new statements may use the names of `helpers`.
    """
    if not isinstance(function, FunctionType):
        return None
    inner = getattr(function, "__wrapped__", None)
    if inner is not None:  # A decorator's wrapper, which has what it calls in its closure.
        cells = function.__closure__ or ()
        if not any(_holds(cell, inner) for cell in cells):
            return None
        twin = rewritten(inner, edit, helpers, is_method)
        if twin is None:
            return None
        functools.update_wrapper(twin, inner)
        closure = [CellType(twin) if _holds(cell, inner) else cell for cell in cells]
        return _with(function, function.__code__, closure)
    definition = definition_of(function, is_method)
    if definition is None or not edit(definition, function.__globals__):
        return None
    definition.decorator_list = []
    outer: Any = ast.parse(f"def outer({', '.join(helpers)}): pass")
    outer.body[0].body = [definition]
    flags = function.__code__.co_flags & __future__.annotations.compiler_flag
    compiled = compile(outer, function.__code__.co_filename, "exec", flags, dont_inherit=True)
    code = next(code for code in _codes(compiled) if code.co_name == definition.name)
    return _with(function, code, [CellType(helpers[name]) for name in code.co_freevars])
