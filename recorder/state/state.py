"""Tracks what a checkpoint would hold, and reads it as the run starts and as each step ends."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from tracetui.trace.records import Phase
from tracetui.trace.vocabulary import unowned_parameter_name, with_ordinal, without_ordinal

from ..buffer.records import OpenRecord
from ..tensors.cuda.streams import reading_state
from ..tensors.digest.deferred import batched
from ..tensors.reader import SlotReader
from . import unplaced
from .idle import IdleModels
from .registry import Model, ModelRegistry, parameters_of
from .state_reader import ModuleTensors, Parameter, PlaceOf, StandIns, StateReader, module_tensors
from .updater import Updater

# It holds an object's tensors but not the object, so it still works while that is collected.
ReadState = Callable[[Phase], list[OpenRecord]]

# A step names each parameter five times. Its own constructor would add 1.4% to `step` level's cost.
_parameter = partial(tuple.__new__, Parameter)


@dataclass(eq=False)
class _Tracked:
    """A model, optimizer or scaler, which may be freed before its last state is asked for."""

    subject: "weakref.ref[Any]"
    prepare: Callable[[Any], ReadState]
    updater: Callable[[], Updater | None] = lambda: None
    on_collected: "weakref.ref[Any] | None" = None
    last_state: list[OpenRecord] = field(default_factory=list)
    failure: Exception | None = None

    def read_when_collected(self, subject: object) -> None:
        read = self.prepare(subject)

        def callback(_: object) -> None:
            self.on_collected = None
            try:
                with reading_state():
                    self.last_state = read(Phase.OPTIMIZER)
            except Exception as error:  # raised by the next snapshot, where it stops the recording
                self.failure = error

        self.on_collected = weakref.ref(subject, callback)


class StateTracker:
    """The models, optimizers and scalers whose state each step records.

    Each `start_` method begins to track an object, and returns its starting state.
    """

    def __init__(self, models: ModelRegistry, slots: SlotReader) -> None:
        self.reader = StateReader(slots)
        self.idle = IdleModels(models, self._read_idle)
        # Given an optimizer, and those of its parameters that no module holds.
        self.on_plain_weights: Callable[[object, list[Parameter]], None] = lambda *_: None
        self._models = models
        self._slots = slots
        self._tracked: list[_Tracked] = []
        self._by_id: dict[int, _Tracked] = {}
        # There may be an optimizer for each parameter, so an update must not walk the models.
        self._names: dict[int, tuple[str, str | None, str]] | None = None  # by parameter's id
        self._expected = 0  # the leading tracked objects that will be read if they are freed
        self._label_counts: Counter[str] = Counter()
        self._labels: dict[int, tuple[weakref.ref[object], str]] = {}  # by id, as some have no hash
        self._after_snapshot: Callable[[], list[OpenRecord]] = list
        self._has_skipped = False
        self._walked: dict[int, list[ModuleTensors]] | None = None

    def use_sharding(self, stand_ins: StandIns, place: PlaceOf) -> None:
        self.reader.stand_ins, self.reader.place = stand_ins, place

    def follow_snapshots_with(self, records: Callable[[], list[OpenRecord]]) -> None:
        """Put these records after each snapshot: they have no other place in their step."""
        self._after_snapshot = records

    def label(self, subject: object, name: str | None = None) -> str:
        """The name of an optimizer or a scaler."""
        key, labels = id(subject), self._labels
        if key not in labels:
            stem = name or type(subject).__name__
            counts = self._label_counts

            def forget(_: object) -> None:
                counts[without_ordinal(labels.pop(key)[1])] -= 1

            labels[key] = weakref.ref(subject, forget), with_ordinal(stem, counts[stem] + 1)
            counts[without_ordinal(stem)] += 1
        return labels[key][1]

    def start_model(self, model: Model) -> list[OpenRecord]:
        tracked = self._track_model(model)
        return [] if tracked is None else self._read_start(tracked)

    def start_optimizer(self, updater: Updater) -> list[OpenRecord]:
        """Track an optimizer and its models. Returns nothing if it is tracked already."""
        if self._find(updater.optimizer):
            return []
        records: list[OpenRecord] = []
        # Its models may run without being called: through a method, or inside compiled code.
        unowned = {id(each.tensor) for each in self.parameters(updater) if each.module is None}
        for root in self._models.unregistered(recount=True) if unowned else ():
            if any(id(parameter) in unowned for parameter in parameters_of(root)):
                records += self.start_model(self._models.add(root))
        own = self.parameters(updater) if unowned else []
        if plain := [each for each in own if each.module is None]:
            self.on_plain_weights(updater.optimizer, plain)
        view = type(updater)

        def prepare(optimizer: object) -> ReadState:
            current = view(optimizer)
            read = partial(self.reader.optimizer, self.parameters(current), current.state())
            masters = unplaced.master_weights(current)
            return lambda phase: [*read(phase), *unplaced.records(self._slots, masters, phase)]

        tracked = self._track(updater.optimizer, prepare)
        tracked.updater = updater.weak()
        return records + self._read_start(tracked)

    def start_values(
        self, subject: object, values_of: Callable[[Any], Mapping[str, object]]
    ) -> list[OpenRecord]:
        """Track another object with state, such as a scaler. Nothing if it is tracked already."""
        if self._find(subject):
            return []
        read = partial(self.reader.values, self.label(subject))
        return self._read_start(self._track(subject, lambda each: partial(read, values_of(each))))

    def models_may_change(self) -> None:
        """A pass begins or a step ends, so what was learnt of the models may be out of date."""
        self._names, self._expected = None, 0

    def expect_snapshot(self, optimizer: object = None) -> None:
        """After an update: read whatever is freed before the snapshot, as `main()` returns.

        Given the optimizer, it passes over what an earlier update since the last pass has covered.
        """
        due = self._tracked
        if optimizer is not None and (own := self._find(optimizer)) is not None:
            due, self._expected = [*dict.fromkeys([*due[self._expected :], own])], len(due)
        with self._walking_once():
            for tracked in due:
                if (subject := tracked.subject()) is not None:
                    tracked.read_when_collected(subject)

    @property
    def has_freed(self) -> bool:
        """Whether the last state of something that was freed is waiting for a snapshot."""
        return any(each.last_state or each.failure for each in self._tracked)

    def skip_snapshot(self) -> list[OpenRecord]:
        """Skip a snapshot. What is freed is still read, as this step may be the last."""
        self._has_skipped = True
        if any(each.on_collected is None and each.subject() is not None for each in self._tracked):
            self.expect_snapshot()  # no update that the recorder knows has done it
        self.models_may_change()
        return self._after_snapshot()

    @reading_state()
    def snapshot(self) -> list[OpenRecord]:
        """The state at the end of a step."""
        records: list[OpenRecord] = []
        self.models_may_change()
        for root, starting_state in self.idle.changed():
            model = self._models.add(root)
            self._track_model(model)
            for record in starting_state:
                record.model = model.name
            # After unread steps, it is no longer the state that this step began with.
            records += [] if self._has_skipped else starting_state
        self._has_skipped = False
        with batched(), self._walking_once():
            for tracked in self._tracked:
                if tracked.failure is not None:
                    raise tracked.failure
                if (subject := tracked.subject()) is None:
                    records += tracked.last_state
                else:
                    records += tracked.prepare(subject)(Phase.OPTIMIZER)
                tracked.on_collected, tracked.last_state = None, []
        self._keep([each for each in self._tracked if each.subject() is not None])
        return records + self._after_snapshot()

    def forget_models(self) -> None:
        self._keep([t for t in self._tracked if not isinstance(t.subject(), nn.Module)])
        self.idle.restart()

    def trainable(self) -> set[int]:
        """The ids of the parameters that some optimizer may be about to update."""
        found: set[int] = set()
        for tracked in self._tracked:
            if (updater := tracked.updater()) is not None:
                found |= updater.parameter_ids()
            elif isinstance(root := tracked.subject(), nn.Module):
                found.update(id(each) for each in parameters_of(root) if each.requires_grad)
        return found

    def has_weights_beside(self, updated: Set[int]) -> bool:
        """Whether there are weights other than the parameters with these ids."""
        return not self.held_parameters().keys() <= updated

    def owners(self) -> dict[int, tuple[str, str, str]]:
        """The model, module and name of every parameter, by its id."""
        held = self.held_parameters().items()
        return {key: (model, module or "", name) for key, (model, module, name, _) in held}

    def held_parameters(self) -> dict[int, Parameter]:
        """Every model's parameters and their stand-ins, by id."""
        originals = self.reader.originals()
        found: dict[int, Parameter] = {}
        for model in self._models.known:
            root = model.root()
            for own in self._tensors_of(root) if root is not None else ():
                for name, tensor in own.parameters.items():
                    tensor = originals.get(id(tensor), tensor)
                    if tensor is not None and id(tensor) not in found:
                        found[id(tensor)] = _parameter((model.name, own.module, name, tensor))
        for stand_in, original in self.reader.stand_ins():
            if id(original) in found:
                found[id(stand_in)] = found[id(original)]._replace(tensor=stand_in)
        return found

    def parameters(self, updater: Updater) -> list[Parameter]:
        """The updater's parameters with their names."""
        if self._names is None:
            self._names = {key: each[:3] for key, each in self.held_parameters().items()}
        names, label = self._names, self.label(updater.optimizer)
        return [
            _parameter(known + (each,))  # noqa: RUF005, as unpacking is slower
            if (known := names.get(id(each)))
            else Parameter(label, None, unowned_parameter_name(number, at), each)
            for number, group in enumerate(updater.groups())
            for at, each in enumerate(group.parameters)
        ]

    def _find(self, subject: object) -> _Tracked | None:
        found = self._by_id.get(id(subject))
        return found if found is not None and found.subject() is subject else None

    def _keep(self, tracked: list[_Tracked]) -> None:
        self._tracked, self._by_id = tracked, {id(each.subject()): each for each in tracked}
        self.models_may_change()

    def _track(self, subject: object, prepare: Callable[[Any], ReadState]) -> _Tracked:
        self._tracked.append(_Tracked(weakref.ref(subject), prepare))
        self._by_id[id(subject)] = self._tracked[-1]
        return self._tracked[-1]

    def _track_model(self, model: Model) -> _Tracked | None:
        model.started, self._names = True, None
        if (root := model.root()) is None:
            return None
        return self._find(root) or self._track(
            root, lambda each: partial(self._read_model, model, self._tensors_of(each))
        )

    def _read_model(
        self, model: Model, modules: list[ModuleTensors], phase: Phase
    ) -> list[OpenRecord]:
        model.last_state = self.reader.model(model.name, modules, phase)
        cut = unplaced.cut_weights(self.reader, model.name, modules, model.last_state)
        return [*model.last_state, *unplaced.records(self._slots, cut, phase)]

    @reading_state()
    def _read_start(self, tracked: _Tracked) -> list[OpenRecord]:
        with self._slots.forgetting_writers(), batched():
            return tracked.prepare(tracked.subject())(Phase.INIT)

    @reading_state()
    def _read_idle(self, root: nn.Module) -> list[OpenRecord]:
        with batched():
            records = self.reader.model("", self._tensors_of(root), Phase.INIT)
        for slot in (each for record in records for each in record.outputs):
            slot.tensor, slot.writer = None, 0
        return records

    def _tensors_of(self, root: nn.Module) -> list[ModuleTensors]:
        walked = {} if self._walked is None else self._walked
        if id(root) not in walked:
            walked[id(root)] = module_tensors(root, self._models.wrapper_of(root))
        return walked[id(root)]

    @contextlib.contextmanager
    def _walking_once(self) -> Iterator[None]:
        # No code of the user's runs inside, so a model and its optimizer share one walk.
        self._walked = {}
        try:
            yield
        finally:
            self._walked = None
