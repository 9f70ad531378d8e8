"""Sees updates that no optimizer reports, by the digests of what a backward pass reached.

Version counters would miss writes through `.data` and numpy.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import PLAIN_TENSORS, SlotName, with_ordinal

from ..buffer.records import OpenRecord, OpenSlot
from ..fingerprint.machine import is_capturing_graph, is_distributed
from ..state.registry import ModelRegistry
from ..state.state import StateTracker
from ..state.state_reader import Parameter, gradient_of
from ..state.updater import Updater
from ..tensors.cuda.streams import reading_state
from ..tensors.digest.deferred import batched, collect
from ..tensors.pieces import Piece
from ..tensors.reader import SlotReader
from ..tensors.slots import read_tensor
from ..torch_compat import eager as private
from .variables import RepeatedSearch, Variable, running_scopes

PASSES_KEPT = 16  # a plain tensor that no backward pass has reached for this long is let go

_Digests = Callable[[], list[list[int]]]  # by tensor; calling it waits for the device


@dataclass(eq=False)
class _Plain:
    """A leaf that no module holds. It may be a weight, or an input that requires a gradient."""

    tensor: torch.Tensor
    start: list[OpenSlot]
    last_pass: int = 0
    key: str = ""  # in the script's dictionary of weights
    name: str = ""  # given once it has changed, which makes it a weight
    is_replaced: bool = False  # updates make a new tensor in its place
    is_started: bool = False  # its starting state is recorded
    variables: list[Variable] = field(default_factory=list)
    gradient: list[OpenSlot] = field(default_factory=list)


class WeightWatch:
    """Digests the leaves of each backward pass, and tells when one has changed."""

    def __init__(self, models: ModelRegistry, state: StateTracker, reader: SlotReader) -> None:
        self._models = models
        self._state = state
        self._reader = reader
        self._names: set[str] = set()
        self._search = RepeatedSearch()
        self._passes = 0
        self._is_functional = False  # the last pass ran under torch.func
        self._roots: list[object] = []  # alive, for an update that gives them new parameters
        self._optimized: set[int] = set()
        self._is_final = False  # the plain tensors that change beside an optimizer are known
        self._held: list[Parameter] = []
        self._plain: list[_Plain] = []
        self._latest: list[_Plain] = []  # those of the last pass, if it reached no module
        self._held_before: _Digests = list
        self._plain_before: _Digests = list
        self._gradients: list[OpenRecord] = []

    @property
    def replaces_weights(self) -> bool:
        return any(each.is_replaced for each in self._latest)

    @property
    def has_replaced_a_weight(self) -> bool:
        # A constant that each pass makes anew has never changed, and so has no name.
        return any(each.is_replaced and each.name for each in self._latest)

    def watches_any(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether one of them is a model's weight that the next update may change."""
        watched = {id(each.tensor) for each in self._held}
        return any(id(each) in watched for each in parameters)

    def take_replacements(self, leaves: list[torch.Tensor]) -> bool:
        """Whether a backward pass reaches new tensors in the places of the last one's."""
        if [each.tensor.shape for each in self._latest] != [each.shape for each in leaves]:
            return False
        return self._replace(dict(zip(self._latest, leaves, strict=True)))

    def watch(self, leaves: list[torch.Tensor], *, modules: bool, is_functional: bool) -> None:
        """Remember the bits of a pass's leaves and, with `modules`, of every model's weights."""
        held, originals = self._state.held_parameters(), self._state.reader.originals()
        self._passes += 1
        self._is_functional = is_functional
        known = {id(each.tensor): each for each in self._plain}
        reached = [
            known.get(id(each)) or self._add(each) for each in leaves if id(each) not in held
        ]
        for each in reached:
            each.last_pass = self._passes
        self._plain = [each for each in self._plain if self._passes - each.last_pass < PASSES_KEPT]
        self._latest = reached if len(reached) == len(leaves) else []
        self._find_variables(reached)
        self._roots = [model.root() for model in self._models.known] if modules else []
        self._held = [
            each
            for key, each in held.items()
            if modules and each.tensor.requires_grad and key not in originals
        ]
        self._held_before = self._digests(each.tensor for each in self._held)
        self._plain_before = self._digests(each.tensor for each in self._plain)
        self._gradients = []

    def note_gradients(self) -> None:
        # Reentrant checkpointing hides a module's weights from the graph, and shows its input.
        held = self._state.held_parameters().values() if self._latest else ()
        if any(each.tensor.is_leaf and gradient_of(each.tensor) is not None for each in held):
            self._latest = []

    def read_gradients(self) -> None:
        """Read the gradients before the script's update, which may well zero them."""
        with batched():
            self._gradients = [
                _gradient_record(model, module, name, slots)
                for model, module, name, tensor in self._held
                if (slots := self._read_gradient(tensor))
            ]
            for each in self._plain:
                each.gradient = self._read_gradient(each.tensor)

    def has_changed(self) -> bool:
        """Whether a weight has other bits than it had as the last backward pass began."""
        if self.plain_has_changed():
            return True
        if not self._held:
            return False
        # A module may have been given a new parameter, or have been freed.
        current = {each[:3]: each.tensor for each in self._state.held_parameters().values()}
        tensors = (current.get(each[:3], each.tensor) for each in self._held)
        return self._digests(tensors)() != self._held_before()

    def plain_has_changed(self) -> bool:
        changed = self._name_changed()
        if (self.replaces_weights or not changed) and self._follow_variables():
            return self._name_changed()
        return changed

    def gradient_records(self) -> list[OpenRecord]:
        records, self._gradients = self._gradients, []
        for each in self._plain:
            if each.name and each.gradient:
                records.append(_gradient_record(PLAIN_TENSORS, None, each.name, each.gradient))
            each.gradient = []
        return records

    def state_records(self) -> list[OpenRecord]:
        """The plain tensors that are weights, with the starting state of those that are new."""
        records, weights = [], [each for each in self._plain if each.name]
        for each in weights:
            if not each.is_started:
                each.is_started = True
                start = OpenRecord(Kind.STATE, Phase.INIT, Level.STEP, each.name, PLAIN_TENSORS)
                start.outputs = [slot.copy() for slot in each.start]
                records.append(start)
        values = {each.name: each.tensor for each in weights}
        with reading_state(), batched():
            return records + self._state.reader.values(PLAIN_TENSORS, values, Phase.OPTIMIZER)

    def release_models(self) -> None:
        """Let go of the models: their update is read, and the script may be done with them."""
        self._held, self._roots = [], []

    def forget_records(self) -> None:
        """Record the starting states again: the steps that held them were withdrawn."""
        for each in self._plain:
            each.is_started = False

    def leave_to_optimizers(self) -> None:
        """Stop watching for updates.

        From here on plain tensors are read as the run ends. Until then the loss shows them.
        """
        self._held, self._roots, self._latest, self._gradients = [], [], [], []
        # A library's flat parameters and a pipeline's buffers are leaves too.
        self._plain = [] if is_distributed() else self._plain
        for each in self._plain:
            each.name, each.variables, each.gradient = "", [], []
        self._names.clear()

    def exclude(self, updater: Updater) -> None:
        if self._plain:
            self._optimized |= updater.parameter_ids()

    def keep_only_changing(self, *, is_final: bool) -> None:
        if not self._plain or is_capturing_graph():
            return
        known = self._optimized if self._is_final else {*self._optimized, *self._state.owners()}
        self._plain = [each for each in self._plain if id(each.tensor) not in known]
        if is_final and not self._is_final:
            self._is_final, self._plain = True, self._differing_from_start(self._plain)

    def name_last_changes(self) -> bool:
        """As the run ends, take for a weight whatever has changed, as nothing else will show it."""
        if self._optimized:
            self.keep_only_changing(is_final=False)
        unnamed = [each for each in self._plain if not (each.name or each in self._latest)]
        for each in unnamed:
            if each.last_pass == self._passes:
                each.tensor = self._successor(each, set())
        changed = self._differing_from_start(unnamed)
        for each in changed:
            each.name, each.is_started = self._new_name(each.key), True
        return bool(changed)

    def _differing_from_start(self, plain: list[_Plain]) -> list[_Plain]:
        now = self._digests(each.tensor for each in plain)()
        starts = (collect([slot.digest for slot in each.start])().tolist() for each in plain)
        return [each for each, ours, start in zip(plain, now, starts, strict=True) if ours != start]

    def _add(self, tensor: torch.Tensor) -> _Plain:
        self._plain.append(_Plain(tensor, self._reader.unlinked(SlotName.VALUE, tensor)))
        return self._plain[-1]

    def _read_gradient(self, tensor: torch.Tensor) -> list[OpenSlot]:
        gradient = gradient_of(tensor) if tensor.is_leaf else None
        return self._reader.read(SlotName.GRADIENT, gradient)

    def _name_changed(self) -> bool:
        """Name the plain tensors that have changed. Returns whether there are any."""
        now, before = self._digests(each.tensor for each in self._plain)(), self._plain_before()
        for each, ours, earlier in zip(self._plain, now, before, strict=True):
            if ours != earlier and not each.name:
                each.name = self._new_name(each.key)
                each.variables = each.variables if each.is_replaced else []
        return now != before

    def _new_name(self, key: str) -> str:
        name = key or f"tensor {len(self._names)}"
        if name in self._names:
            name = with_ordinal(name, len(self._names) + 1)
        self._names.add(name)
        return name

    def _find_variables(self, reached: list[_Plain]) -> None:
        replaceable = [each for each in reached if each.is_replaced or not each.name]
        running = set(map(id, running_scopes())) if replaceable else set()
        lost = {
            id(each.tensor): each
            for each in replaceable
            if not any(id(v.scope) in running and v.tensor() is each.tensor for v in each.variables)
        }
        weights = (key for key, each in lost.items() if each.is_replaced)
        found = self._search.find(lost, weights) if lost else {}
        for key, each in lost.items():
            each.variables = found.get(key, [])
            each.key = min(filter(None, (v.name for v in each.variables)), key=len, default="")

    def _follow_variables(self) -> bool:
        known = {id(each.tensor) for each in self._plain}
        return self._replace({each: self._successor(each, known) for each in self._latest})

    def _successor(self, plain: _Plain, known: set[int]) -> torch.Tensor:
        for tensor in (variable.tensor() for variable in plain.variables):
            is_new = tensor is not plain.tensor and id(tensor) not in known
            if tensor is not None and is_new and tensor.shape == plain.tensor.shape:
                return tensor
        return plain.tensor

    def _replace(self, successors: dict[_Plain, torch.Tensor]) -> bool:
        # Beside weights that stay, a new leaf is the next input and not an update.
        new = {each: tensor for each, tensor in successors.items() if tensor is not each.tensor}
        if not self._is_functional and len(new) < len(successors):
            new = {each: tensor for each, tensor in new.items() if each.is_replaced}
        for each, tensor in new.items():
            each.tensor, each.is_replaced = tensor, True
            each.variables = [v for v in each.variables if v.tensor() is tensor][:1]
        return bool(new)

    def _digests(self, tensors: Iterable[torch.Tensor]) -> _Digests:
        groups = []
        with reading_state(), batched():
            for weight in map(self._state.reader.weight, tensors):
                local = private.local_tensor(weight.tensor if isinstance(weight, Piece) else weight)
                groups.append(read_tensor("", local, Role.TENSOR, on_unread=lambda _: None))
        fetch = collect([slot.digest for group in groups for slot in group])

        def wait() -> list[list[int]]:
            digests = iter(fetch().tolist())
            return [[next(digests) for _ in group] for group in groups]

        return wait


def _gradient_record(
    model: str, module: str | None, name: str, slots: list[OpenSlot]
) -> OpenRecord:
    return OpenRecord(Kind.GRADIENT, Phase.BACKWARD, Level.STEP, name, model, module, outputs=slots)
