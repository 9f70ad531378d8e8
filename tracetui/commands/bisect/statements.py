"""The statements of a source file, with the names that each sets and reads."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

_KEY = re.compile(r"""[\s{,-]*["']?([A-Za-z_][\w-]*)["']?\s*[:=]""")
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef
_UNSPECIFIC = {"self", "cls", "torch", "nn", "F", "np", "_"}


@dataclass(frozen=True)
class Statement:
    lines: range  # of a compound statement, its head alone
    sets: frozenset[str]  # a statement in a function also counts for that function's name
    reads: frozenset[str]


def statements(file: str, text: str) -> list[Statement]:
    """Any file but Python is read as settings, with a key at the start of a line."""
    if not file.endswith(".py"):
        keys = ((at, _KEY.match(line)) for at, line in enumerate(text.split("\n"), 1))
        return [
            Statement(range(at, at + 1), frozenset({key[1].replace("-", "_")}), frozenset())
            for at, key in keys
            if key
        ]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(_inside(ast.parse(text), frozenset(), None))
    except (SyntaxError, ValueError, RecursionError):  # of a newer Python, perhaps
        return []


def _inside(node: ast.AST, owners: frozenset[str], in_class: str | None) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield from _inside(child, frozenset(), child.name)
        elif isinstance(child, _DEFINITIONS):
            name = in_class if in_class and child.name == "__init__" else child.name
            yield _statement(child, frozenset({name}))
            yield from _inside(child, frozenset({name}), None)
        elif isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            if isinstance(child, ast.stmt) and not is_docstring:
                yield _statement(child, owners)
            yield from _inside(child, owners, in_class)


def _statement(node: ast.stmt, owners: frozenset[str]) -> Statement:
    blocks = ast.stmt | ast.ExceptHandler | ast.match_case
    head = [each for each in ast.iter_child_nodes(node) if not isinstance(each, blocks)]
    parts = [part for each in head for part in ast.walk(each)]
    sets, reads = set(owners), set()
    for part in parts:
        match part:
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()):
                sets.add(name)
            case ast.Name(name) | ast.Attribute(_, name):
                reads.add(name)
            case ast.Constant(str(text)) if text.startswith("--"):  # an option of argparse
                sets.add(text[2:].replace("-", "_"))
            case ast.Constant(str(text)) if text.isidentifier():  # a key of the settings
                reads.add(text)
            case ast.alias(name, alias):
                sets.add(alias or name)
                reads.add(name)
    is_compound = hasattr(node, "body") or isinstance(node, ast.Match)
    ends = (getattr(each, "end_lineno", None) or 0 for each in (parts if is_compound else [node]))
    lines = range(node.lineno, max([node.lineno, *ends]) + 1)
    return Statement(lines, frozenset(sets - _UNSPECIFIC), frozenset(reads - _UNSPECIFIC))
