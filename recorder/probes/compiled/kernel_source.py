"""What the source of a kernel, or of a graph's generated module, says that it reads and writes.

Only what Inductor's cache keeps is used, so a run that compiles and one that loads agree.
"""

import ast
import contextlib
import enum
import functools
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import torch

from ...sources import short_path
from ...tensors.op_facts import OpFacts, facts_about
from ...torch_compat import inductor as private

MOST_DEPTH = 8

_CPP_SIGNATURE = re.compile(r'extern "C"[^(;]*?\bvoid\s+\w+\s*\(([^)]*)\)')
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ALLOCATORS = ("empty_strided", "alloc_from_pool")
_CHECKS = ("assert_", "copy_misaligned", "copy_if_misaligned")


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
        """A pointer that the source does not explain may be used in any way."""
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


class BufferContent(enum.Enum):
    """What a buffer holds as a kernel gets it."""

    VALUE = enum.auto()
    UNINITIALISED = enum.auto()  # just allocated
    REUSED = enum.auto()  # another buffer's memory: stale, unless the kernel works in place
    SCRATCH = enum.auto()  # an op's workspace or padding
    FROM_CUSTOM_OP = enum.auto()  # from a custom op, which may keep workspace for its backward pass
    INPUT = enum.auto()


@dataclass(frozen=True)
class CallLine:
    """A line that launches a kernel or calls an op."""

    arguments: tuple[BufferContent, ...] = ()
    inputs: tuple[int, ...] = ()  # those of the graph's inputs that it uses
    source: str | None = None


class GeneratedModule:
    """The Python module that Inductor generated for a graph: its kernels, calls and buffers."""

    def __init__(self, source: str, stack_traces: list[tuple[int, str]]) -> None:
        self.cpp_kernels: dict[str, PointerAccess] = {}
        self.call_lines: dict[int, CallLine] = {}
        self.returned: list[BufferContent] = []
        self.is_random = False
        self._lines = source.split("\n")
        self._starts = [line for line, _ in stack_traces]
        self._sources = [_user_line(trace) for _, trace in stack_traces]
        self._contents: dict[str, BufferContent] = {}
        self._inputs: dict[str, int] = {}
        self._bases: dict[str, str] = {}
        self._producers: dict[str, OpFacts] = {}
        self._last_launch = 0
        self._read(ast.parse(source))

    def _read(self, module: ast.Module) -> None:
        for statement in module.body:
            match statement:
                case ast.Assign(
                    [ast.Name(name)],
                    ast.Call(ast.Attribute(attr="cpp_pybinding"), [_, ast.Constant(str(code))]),
                ):
                    self.cpp_kernels[name] = cpp_access(code)
        functions = [each for each in ast.walk(module) if isinstance(each, ast.FunctionDef)]
        functions.sort(key=lambda function: function.lineno)
        main = next((each for each in functions if each.name == "call"), None)
        if main is None:
            return
        match main.body[0]:
            case ast.Assign([ast.Tuple(names)], ast.Name("args")):
                self._inputs = {_buffer(name): at for at, name in enumerate(names)}
        self._contents = dict.fromkeys(self._inputs, BufferContent.INPUT)
        for function in functions[: functions.index(main) + 1]:  # partitions and branches first
            statements = [each for each in ast.walk(function) if isinstance(each, ast.stmt)]
            for statement in sorted(statements, key=lambda each: each.lineno):
                match statement:
                    case ast.Assign([ast.Name(name)], value):
                        self._assign(name, value)
                    case ast.Expr(ast.Call() as call):
                        self._launch(call)
                    case ast.Return(ast.Tuple(results)) if function is main:
                        self.returned = [self._content_of(each) for each in results]

    def _content_of(self, node: ast.expr) -> BufferContent:
        return self._contents.get(_buffer(node), BufferContent.VALUE)

    def _assign(self, name: str, value: ast.expr) -> None:
        line = self._lines[value.lineno - 1]
        content = self._content_of(value)
        if line.endswith(("# reuse", "# alias")):
            if content is not BufferContent.UNINITIALISED:
                content = BufferContent.REUSED
            if line.endswith("# alias"):
                self._bases[name] = _buffer(value)
        elif isinstance(value, ast.Call) and not _buffer(value):
            callee = ast.unparse(value.func)
            if callee.startswith(_ALLOCATORS):
                content = BufferContent.UNINITIALISED
            elif callee.startswith(_CHECKS):
                content = self._contents.get(name, content)
            else:
                self._launch(value)
                if (facts := _facts(callee)) is not None:
                    self._producers[name] = facts
                    content = _result_of(facts, 0)
        elif isinstance(value, ast.Subscript) and _buffer(value.value) in self._producers:
            position = getattr(value.slice, "value", None)
            content = _result_of(self._producers[_buffer(value.value)], position)
        self._contents[name] = content

    def _launch(self, call: ast.Call) -> None:
        callee = ast.unparse(call.func)
        if callee.startswith(_CHECKS):
            return
        facts = _facts(callee)
        self.is_random |= facts is not None and facts.is_random
        names = [node.id for node in ast.walk(call) if isinstance(node, ast.Name)]
        self.call_lines[call.lineno] = CallLine(
            tuple(map(self._content_of, call.args)),
            tuple(self._inputs[name] for name in names if name in self._inputs),
            self._source_of(call.lineno, is_cpp=callee in self.cpp_kernels),
        )
        self._last_launch = call.lineno
        for name in names:
            while name:  # a buffer is filled through its aliases
                if self._contents.get(name) in (BufferContent.UNINITIALISED, BufferContent.REUSED):
                    self._contents[name] = BufferContent.VALUE
                name = self._bases.get(name, "")

    def _source_of(self, line: int, *, is_cpp: bool) -> str | None:
        at = bisect_right(self._starts, line) - 1
        if is_cpp:  # written out only once the op after it has started
            at = min(at, bisect_right(self._starts, self._last_launch))
        return self._sources[at] if at >= 0 else None


def _buffer(node: ast.expr) -> str:
    """The variable that an expression is, or is a view of; otherwise empty."""
    match node:
        case ast.Name(name):
            return name
        case ast.Call(ast.Name("reinterpret_tensor"), [first, *_]):
            return _buffer(first)
    return ""


def _facts(callee: str) -> OpFacts | None:
    parts = callee.removeprefix("torch.ops.").split(".")
    if len(parts) == 3:
        with contextlib.suppress(AttributeError):
            return facts_about(getattr(getattr(getattr(torch.ops, parts[0]), parts[1]), parts[2]))
    return None


def _result_of(facts: OpFacts, position: object) -> BufferContent:
    if position in facts.scratch_outputs:
        return BufferContent.SCRATCH
    if facts.reads_nothing and not facts.is_view:
        return BufferContent.UNINITIALISED
    return BufferContent.VALUE if facts.name.startswith("aten.") else BufferContent.FROM_CUSTOM_OP


def _user_line(stack_trace: str) -> str | None:
    frames = reversed(_FRAME.findall(stack_trace))
    return next((f"{shown}:{line}" for path, line in frames if (shown := short_path(path))), None)
