"""The Python module that Inductor generates for a graph: what each of its buffers holds.

Only what Inductor's cache keeps is used, so a run that compiles and one that loads agree.
"""

import ast
import contextlib
import enum
import re
from bisect import bisect_right
from dataclasses import dataclass

import torch

from ...sources import short_path
from ...tensors.op_facts import OpFacts, facts_about
from .kernel_source import PointerAccess, cpp_access

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ALLOCATORS = ("empty_strided", "alloc_from_pool")
_CHECKS = ("assert_", "copy_misaligned", "copy_if_misaligned")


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
