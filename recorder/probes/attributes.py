"""Records the plain numbers and tensors of modules, which no `state_dict()` holds.

They are read as a step's first forward pass begins, so a value that the loop assigns before that
pass is alike in a resumed run. A number is left out while it has the value that it first had.
"""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import RecordName, with_ordinal

from ..buffer.records import OpenRecord, OpenSlot
from ..buffer.step_buffer import StepBuffer
from ..core.listeners import Listener
from ..core.session import Session
from ..interruptions import ignoring_failure
from ..state.registry import class_name, named_modules
from ..tensors.digest.deferred import batched
from ..tensors.slots import describe, is_dense, read_dense, read_value

MOST_ROOTS = 32
MOST_TENSORS, MOST_ELEMENTS = 64, 1 << 20  # that one step reads

_NUMBERS = frozenset({int, float, bool, np.int32, np.int64, np.float32, np.float64, type(None)})
_CHANGED = object()


@dataclass(slots=True)
class _Module:
    reference: "weakref.ref[nn.Module]"
    prefix: str
    size: int = 0  # of its `__dict__`, when `keys` were listed
    keys: tuple[str, ...] = ()
    unchanged: dict[str, object] = field(default_factory=dict)


@dataclass(eq=False)
class _Root:
    reference: "weakref.ref[nn.Module]"
    modules: list[_Module]
    first_step: int
    name: str | None = None


class AttributeCapture(Listener):
    """Reads modules' plain attributes once a step."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._roots: list[_Root] = []
        self._readings: dict[int, dict[_Root, list[OpenSlot]]] = {}  # by step
        self._read_for: int | None = None
        self._has_read_with_grad = False
        # Weakly, as the class of a parametrized module holds that module.
        self._options = weakref.WeakKeyDictionary[type, frozenset[str]]()
        self._tensors_left = self._elements_left = 0

    def step_begins(self) -> None:
        if self._session.steps.in_setup:  # also where a trial pass is dropped
            self._roots, self._readings, self._read_for = [], {}, None

    def ends_are_given(self) -> None:
        number = self._session.steps.number
        self._readings = {step: each for step, each in self._readings.items() if step <= number}

    def update_begins(self) -> None:
        self._read_for = None  # a pass between two optimizers of one step began no step

    def forward_begins(self) -> None:
        steps, has_grad = self._session.steps, torch.is_grad_enabled()
        if steps.is_loss_only:
            self._read_for = None
            return
        step = steps.after_held + steps.has_updated
        # An evaluation may come first, which a resumed run does not repeat.
        if step == self._read_for and (self._has_read_with_grad or not has_grad):
            return
        self._read_for, self._has_read_with_grad = step, has_grad
        self._tensors_left, self._elements_left = MOST_TENSORS, MOST_ELEMENTS
        self._readings.pop(step, None)
        with ignoring_failure():  # it is only evidence
            self._find_roots(step)
            with batched():
                read = {root: list(self._read(root, step)) for root in self._roots}
            if any(read.values()):
                self._readings[step] = read

    def stateless_module_runs(self, module: nn.Module) -> None:
        step, roots = self._read_for, self._roots
        if step is None or type(module).__module__.startswith("torch.") or len(roots) >= MOST_ROOTS:
            return
        if not any(each.reference() is module for each in roots):
            with ignoring_failure(), batched():
                root = self._follow(module, step)
                self._readings.setdefault(step, {})[root] = list(self._read(root, step))

    def before_write(self, step: int, part: StepBuffer) -> None:
        count = len(part)
        for root, slots in self._readings.pop(step, {}).items():
            if slots and (name := self._name(root)):
                record = OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, RecordName.ATTRIBUTES)
                record.model, record.inputs = name, slots
                part.add(record)
        if len(part) > count:
            part.move_to_front(count)

    def _find_roots(self, step: int) -> None:
        models = self._session.models
        found = [model.root() for model in models.known]
        if not self._roots and not self._session.steps.written:
            found += models.unregistered(recount=True)  # no model is known before its first pass
        self._roots = [each for each in self._roots if each.reference() is not None]
        followed = {id(each.reference()) for each in self._roots}
        for root in found:
            if root is not None and id(root) not in followed and len(self._roots) < MOST_ROOTS:
                self._follow(root, step)

    def _follow(self, root: nn.Module, step: int) -> _Root:
        named = list(named_modules(root))
        if (wrapper := self._session.models.wrapper_of(root)) is not None:
            named.append(("", wrapper))
        modules = [_Module(weakref.ref(each), f"{path}." if path else "") for path, each in named]
        self._roots.append(_Root(weakref.ref(root), modules, step))
        return self._roots[-1]

    def _name(self, root: _Root) -> str | None:
        if root.name is None and (module := root.reference()) is not None:
            models = self._session.models
            if (place := models.get(module)) is not None:
                root.name = None if place.name else place.model.name
            else:
                taken = {each.name for each in self._roots} | {each.name for each in models.known}
                names = (with_ordinal(class_name(module), at + 1) for at in range(len(taken) + 1))
                root.name = next(name for name in names if name not in taken)
        return root.name

    def _read(self, root: _Root, step: int) -> Iterator[OpenSlot]:
        is_first = step <= root.first_step
        for each in root.modules:
            if (module := each.reference()) is None:
                continue
            held = vars(module)
            if len(held) != each.size:
                kind = type(module)
                options = self._options.get(kind) or self._options.setdefault(kind, _options(kind))
                each.size, each.keys = len(held), tuple(k for k in held if k not in options)
            for key in each.keys:
                value = held.get(key)
                if type(value) in _NUMBERS:
                    if is_first:
                        each.unchanged[key] = value
                        if value is None:
                            continue
                    elif each.unchanged.get(key) == value:
                        continue
                    else:
                        each.unchanged[key] = _CHANGED
                    yield read_value(each.prefix + key, value)
                elif type(value) is torch.Tensor and self._tensors_left:
                    each.unchanged[key] = _CHANGED
                    yield self._read_tensor(each.prefix + key, value)

    def _read_tensor(self, name: str, tensor: torch.Tensor) -> OpenSlot:
        self._tensors_left -= 1
        # One with a gradient is made anew from weights, or is a view that sharding frees.
        if tensor.requires_grad or not is_dense(tensor) or tensor.numel() > self._elements_left:
            return describe(name, tensor)
        self._elements_left -= tensor.numel()
        return read_dense(name, tensor, Role.TENSOR)


def _options(kind: type) -> frozenset[str]:
    """What PyTorch's own constructors set. The fingerprint's `structure` covers that."""
    names = {"training", "weight", "bias"} if kind.__module__.startswith("torch.") else {"training"}
    for base in kind.__mro__:
        if base.__module__.startswith("torch."):
            names.update(getattr(base, "__constants__", ()), inspect.get_annotations(base))
            if code := getattr(vars(base).get("__init__"), "__code__", None):
                names.update(code.co_varnames, code.co_names)
    return frozenset(names)
