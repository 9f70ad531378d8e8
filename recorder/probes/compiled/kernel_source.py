"""Which arguments a C++ or Triton kernel reads and writes, by its source."""

import ast
import functools
import re
from dataclasses import dataclass, field
from typing import Any

from ...torch_compat import inductor as private

MOST_DEPTH = 8

_CPP_SIGNATURE = re.compile(r'extern "C"[^(;]*?\bvoid\s+\w+\s*\(([^)]*)\)')


@dataclass
class PointerAccess:
    """The names of a kernel's arguments, and which of them it loads from and stores to."""

    names: list[str] = field(default_factory=list)
    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    stores_first: set[str] = field(default_factory=set)  # what they held before does not matter

    def store(self, names: set[str]) -> None:
        self.stores_first |= names - self.loads
        self.stores |= names

    def writes(self, name: str) -> bool:
        # A pointer that the source does not explain may be used in any way.
        return name in self.stores or name not in self.loads

    def reads(self, name: str) -> bool:
        return name not in self.stores_first


def cpp_access(source: str) -> PointerAccess:
    access = PointerAccess()
    signature = _CPP_SIGNATURE.search(source)
    if signature is None:
        return access
    body = source[signature.end() :]
    for parameter in filter(str.strip, signature[1].split(",")):
        name = parameter.replace("*", " ").split()[-1]
        access.names.append(name)
        if "const" in parameter.split() or _is_loaded_first(name, body):
            access.loads.add(name)
        if "const" not in parameter.split():
            access.store({name})
    return access


def _is_loaded_first(name: str, body: str) -> bool:
    alias = re.compile(rf"auto (\w+) = {name};")
    names = "|".join([name, *alias.findall(body)])
    first = re.search(rf"^.*\b({names})\b.*$", alias.sub("", body), re.MULTILINE)
    if first is None:
        return False
    is_store = re.search(rf"\.store\(({names})\b|^\s*({names})\[.*\] = ", first[0])
    # An output's first use may be a library call, such as a transpose into it.
    return not is_store and (name.startswith("in_out_ptr") or "atomic_add" in first[0])


def triton_access(kernel: Any) -> PointerAccess:
    access = PointerAccess(list(kernel.arg_names))
    _PointerFlow(access, kernel, {name: {name} for name in access.names}).follow()
    return access


@functools.lru_cache(maxsize=1024)
def _body(source: str) -> list[ast.stmt]:
    try:
        parsed = ast.parse(source).body
    except SyntaxError:
        return []
    return parsed[0].body if parsed and isinstance(parsed[0], ast.FunctionDef) else []


@dataclass
class _PointerFlow:
    """Follows each argument through pointer arithmetic and calls, in the order of the text."""

    access: PointerAccess
    kernel: Any
    derived: dict[str, set[str]]  # the arguments that each variable may point into
    depth: int = 0
    returned: set[str] = field(default_factory=set)

    def follow(self) -> set[str]:
        for statement in _body(private.triton_source(self.kernel)):
            self._visit(statement)
        return self.returned

    def _visit(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set(self.derived.get(node.id, ()))
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape"):
            return set()
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value)
            return set()
        found = set().union(*map(self._visit, ast.iter_child_nodes(node)))
        if isinstance(node, ast.Return):
            self.returned |= found
        return set() if isinstance(node, ast.Compare) else found

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
            return
        found = self._visit(value)
        for name in ast.walk(target):
            if isinstance(name, ast.Name):
                self.derived[name.id] = self.derived.get(name.id, set()) | found

    def _call(self, node: ast.Call) -> set[str]:
        function = node.func
        owner = self._visit(function.value) if isinstance(function, ast.Attribute) else set()
        arguments = [self._visit(argument) for argument in node.args]
        keywords = {each.arg or "": self._visit(each.value) for each in node.keywords}
        name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
        if name in private.TRITON_LOADS | private.TRITON_STORES or name.startswith("atomic_"):
            pointer = owner or (arguments[0] if arguments else keywords.get("pointer", set()))
            if name not in private.TRITON_STORES:
                self.access.loads |= pointer
            if name not in private.TRITON_LOADS:
                self.access.store(pointer)
            return set()
        callee = self._resolve(function)
        if private.is_triton_function(callee) and self.depth < MOST_DEPTH:
            passed = dict(zip(callee.arg_names, arguments, strict=False)) | keywords
            return _PointerFlow(self.access, callee, passed, self.depth + 1).follow()
        return owner.union(*arguments, *keywords.values())

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return private.triton_globals(self.kernel).get(getattr(node, "id", ""))
