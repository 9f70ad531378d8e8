"""Judge one step: which differences count, where they began, and whether they last."""

from collections.abc import Callable, Container, Hashable, Sequence
from functools import cache

from tracetui.trace.records import STATE_KINDS, YIELD_KINDS, Kind, Level, Phase, Record, Role
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import RecordName, SlotName, StateType, split_name, state_type

from ..result import Status
from .align import TENSOR_KINDS, Pair, align, match_model_names
from .collectives import differing_collectives, is_part_of_training, is_small, site
from .events import Event, Value, is_end_state
from .idle import Idle, idle_keys
from .origin import Origin, OriginKind, Origins, earliest
from .renaming import Renamed
from .unwritten import never_used
from .yields import one_sided_results, pair_yields, split_yields

_COMPARED_WHOLE = STATE_KINDS | {Kind.MARK}  # a part that one side lacks is a difference
_RESULTS = YIELD_KINDS | {Kind.MARK}


def full_name(record: Record, value: Value | None = None) -> str:
    """The dotted name of a record's parameter or buffer, or else of its module."""
    own = record.name if record.kind in TENSOR_KINDS or record.kind in YIELD_KINDS else ""
    if value is not None and value.slot.role is Role.HELD:
        own = value.slot.name
    return ".".join(part for part in (record.module, own) if part)


def is_selected(module: str | None, only: Sequence[Sequence[str]]) -> bool:
    return all(module is not None and name_matches(module, globs) for globs in only)


class StepDiff:
    """One step of A against one of B: their records in pairs, and the origin of each difference.

    `first` is the earliest origin that counts. If it healed and another one reached the state,
    that one is `lasting`.
    """

    def __init__(
        self,
        number: int,
        level: Level,
        a: list[Event],
        b: list[Event],
        *,
        whole: bool,
        only: Sequence[Sequence[str]] = (),
        ignore: Sequence[str] = (),
        renamed: Renamed | None = None,
        idle_before: Callable[[], Container[Hashable] | None] = tuple,
        offset: int = 0,  # B's step numbers plus this are A's
    ) -> None:
        self.number, self.level = number, level
        self._only, self._ignore = only, ignore
        self.whole = whole  # both runs completed the step
        self.suspect_collective: Pair | None = None  # a collective that may have brought `first`
        (a, yields_a), (b, yields_b) = split_yields(a), split_yields(b)
        self.sides, self.renamed = (a, b), renamed or Renamed()
        match_model_names(a, b)
        self.pairs = align(a, b)
        is_renamed = bool(self.renamed.modules)
        self.pairs += pair_yields(yields_a, yields_b, offset, len(self.pairs), is_renamed)
        self.counted: dict[Pair, Origin] = {}
        self.waived: dict[Pair, str] = {}  # and by which glob
        self.unused: list[Pair] = []  # state that differs and that nothing depended on
        self.idle: dict[Value, tuple[Pair, Origin]] = {}  # differs, and was not seen to feed it
        self._idle_before = cache(idle_before)
        self._idle = Idle(self.pairs, self.renamed.wrapped, self._idle_before)
        self._origins = Origins(self.pairs)
        self._judge()
        ends = any(pair.is_shared and is_end_state(pair.record) for pair in self.pairs)
        is_in_start = all(pair.record.phase is Phase.INIT for pair in self.counted)
        if whole and ends and is_in_start and not self._updates_from_other_bits():
            self.discount()  # it was all overwritten before anything read it
        self.first = earliest(self.counted.values())
        self._blame_buffer_if_read()
        if self.first is not None and self.idle and self.may_be_fed_from_outside:
            self._count_idle(self._newly_idle(before=self.first.pair.position))

        results = (p for p in self.counted if is_end_state(p.record) or p.record.kind in _RESULTS)
        in_result = [self.counted[pair] for pair in results]
        updated = any(pair.is_shared and pair.record.kind is Kind.GRADIENT for pair in self.pairs)
        # A batch may be fetched in one step and used in a later one.
        fetched = any(pair.record.kind is Kind.BATCH for pair in self.counted)
        self.healed = self.first is not None and updated and whole and not (in_result or fetched)
        self.lasting = self._other_lasting(earliest(in_result))

    def _updates_from_other_bits(self) -> bool:
        """Whether the optimizer was given starting state that differs, and rounded that away."""
        starting = {(pair.record.model, full_name(pair.record)) for pair in self.counted}
        updates = (pair for pair in self.pairs if starting and pair.record.kind is Kind.UPDATE)
        return any(
            (pair.record.model, full_name(pair.record)) in starting
            for pair in updates
            if pair.differing_tensors(outputs=False)
        )

    @property
    def may_be_fed_from_outside(self) -> bool:
        return self.first is not None and self._idle.may_have_fed(self.first)

    def _newly_idle(self, before: int) -> list[Value]:
        """What differed a step earlier too, to no effect, is not the cause here."""
        found = [value for value, (pair, _) in self.idle.items() if pair.position < before]
        return [each for each in found if idle_keys(each)[0] not in (self._idle_before() or ())]

    def _count_idle(self, values: list[Value]) -> None:
        for value in values:
            pair, origin = self.idle.pop(value)
            self.counted.setdefault(pair, origin)
            self.first = earliest([self.first, origin])

    def fetched_ahead(self, *, is_first: bool) -> list[Value]:
        """The idle fields of the step's last batch, if a later step may be the one to use it."""
        batches = [pair for pair in self.pairs if pair.record.kind is Kind.BATCH]
        if len(batches) <= is_first or not self.idle:
            return []
        later = (p for p in self.pairs[batches[-1].position :] if p.record.kind is Kind.INPUT)
        given = {v.digest for pair in later for v in pair.event.values if v.is_tensor}
        if any(value.digest in given for value in batches[-1].event.values):
            return []
        found = self._newly_idle(before=batches[-1].position + 1)
        return [value for value in found if self.idle[value][0] is batches[-1]]

    def count_batch_fetched_ahead(self) -> None:
        self._count_idle(self.fetched_ahead(is_first=False))

    def follow_collectives(self, harmless: Callable[[], Container[Hashable]]) -> None:
        """Move `first` to an earlier collective: below kernel level, only order links the two."""
        first = self.first
        if first is None or first.kind is OriginKind.COMPUTED:
            return
        if (phase := first.pair.record.phase) is Phase.INIT:
            return
        candidates = list(differing_collectives(self.pairs[: first.pair.position]))
        known = harmless() if candidates else ()
        for pair in candidates:
            record, sends = pair.record, pair.differing_tensors(outputs=False)
            # A reduce runs beside the backward pass, which never reads its result.
            overlaps = record.phase is Phase.REDUCE and phase is Phase.BACKWARD
            if site(record) in known or (is_small(record) if sends else overlaps):
                continue
            if is_part_of_training(record):
                self.start_at_collective(pair)
                return
            if sends:
                return
            self.suspect_collective = self.suspect_collective or pair

    def start_at_collective(self, collective: Pair) -> Origin:
        """Take a collective that differs for where this rank's difference starts."""
        origin = self._origins.of_op[collective]
        assert origin is not None
        self.first = self.counted[collective] = origin
        return origin

    def discount(self) -> None:
        """Turn the differences in state into notes: training never read them."""
        self.unused += self.counted
        self.counted, self.first, self.lasting = {}, None, None

    @property
    def only_ends_differently(self) -> bool:
        return all(is_end_state(pair.record) and pair.is_shared for pair in self.counted)

    @property
    def has_proof(self) -> bool:
        """Whether the sides share anything that could have differed."""
        return any(a and b and a.decides for pair in self.pairs for a, b in pair.values)

    def covers(self, module: str | None) -> bool:
        """Whether this module's boundaries were recorded on both sides."""
        return self.level > Level.STEP and is_selected(module, self._only)

    def context(self, name: str) -> Pair | None:
        named = (p for p in self.pairs if p.record.kind is Kind.CONTEXT and p.record.name == name)
        return next((pair for pair in named if pair.is_shared), None)

    def hyperparameter_changes(self) -> list[tuple[Value, Value]]:
        groups = (pair for pair in self.pairs if pair.record.kind is Kind.CONTEXT)
        return [each for p in groups if p.record.phase is Phase.OPTIMIZER for each in p.differing]

    def entry_of(self, exit_pair: Pair) -> Pair | None:
        """The INPUT of the call that an OUTPUT ends."""
        place = exit_pair.record.model, exit_pair.record.module
        before = reversed(self.pairs[: exit_pair.position])
        entries = (p for p in before if p.record.kind is Kind.INPUT)
        return next((p for p in entries if (p.record.model, p.record.module) == place), None)

    def status_of(self, pair: Pair, *, step: Status) -> Status:
        """A `step` that is downstream starts from different state, so it holds no origin."""
        is_downstream = step is Status.DOWNSTREAM
        if not is_downstream and any(o and o.pair is pair for o in (self.first, self.lasting)):
            return step if step in (Status.RECEIVED, Status.FIRST_SEEN) else Status.ORIGIN
        if pair in self.counted:
            return Status.DOWNSTREAM
        if pair in self.waived:
            return Status.WAIVED
        if not pair.is_shared:
            return Status.ONLY_A if pair.a else Status.ONLY_B
        start = self.first.pair.position if self.first else len(self.pairs)
        is_later = pair.position > (0 if is_downstream else start)
        differing = [a for a, _ in pair.differing]
        if is_later and pair.record.live and any(value.is_tensor for value in differing):
            return Status.DOWNSTREAM
        # Generators' states differ between identical runs, so they are not even a note.
        is_rng = pair.record.kind is Kind.CONTEXT and pair.record.name == RecordName.RNG
        matters = any(value is not value.event.added(SlotName.RNG) for value in differing)
        return Status.NOTE if (matters and not is_rng) or pair.ran_other_kernels else Status.EQUAL

    def _judge(self) -> None:
        states = (p.record for p in self.pairs if p.is_shared and p.record.kind is Kind.STATE)
        shared_models = {(record.model, record.phase is Phase.INIT) for record in states}
        unused_names = self._unused_buffer_names()
        lost_results = one_sided_results(self.pairs)
        unwritten = never_used(self.pairs, self._origins)
        for pair in self.pairs:
            record = pair.record
            if record.kind is Kind.OP and (not pair.differing or pair.a in self._idle.ops):
                continue
            if pair in lost_results:
                found = [
                    (v, Origin(pair, OriginKind.ONE_SIDED, v)) for v in pair.unshared if v.decides
                ]
            elif not pair.is_shared:
                # A gradient of zeros and a missing one are the same until they move a weight.
                has_gradient = record.kind is Kind.GRADIENT and any(v.digest for v in pair.unshared)
                is_lost = record.kind is Kind.STATE or (has_gradient and self.whole)
                if not is_lost or (record.model, record.phase is Phase.INIT) not in shared_models:
                    continue
                found = [(v, Origin(pair, OriginKind.ONE_SIDED, v)) for v in pair.unshared]
            elif record.kind is Kind.OP:
                found = self._between_ops(pair)
            else:
                deciding = (a for a, b in pair.differing if a.decides or b.decides)
                found = [(a, self._origins.of_value[a]) for a in deciding]
                if record.kind in (Kind.INPUT, Kind.OUTPUT):  # garbage, unless it goes further
                    found = [(a, origin) for a, origin in found if not origin.is_garbage]
                if record.kind in _COMPARED_WHOLE:
                    found += [(v, Origin(pair, OriginKind.OBSERVED, v)) for v in pair.unshared]

            counted = []
            for value, origin in found:
                if origin.pair in unwritten:
                    continue
                glob = self._waiver(record, value)
                if glob is None and record.kind is Kind.OP:
                    glob = self._waiver(origin.pair.record, origin.value)
                is_buffer = record.kind is Kind.STATE or value.slot.role is Role.HELD
                if glob is not None:
                    self.waived[pair] = glob
                elif is_buffer and (record.model, full_name(record, value)) in unused_names:
                    self.unused.append(pair)
                elif value in self._idle.values:
                    self.idle[value] = pair, origin
                else:
                    counted.append(origin)
            if (first := earliest(counted)) is not None:
                self.counted[pair] = first

    def _between_ops(self, pair: Pair) -> list[tuple[Value, Origin]]:
        """The op's differing inputs that count even if they heal: those that the model computed.

        A dataset that differs elsewhere, garbage in a buffer, or another way to the same result
        does not count.
        """
        found = []
        for a, b in pair.differing_tensors(outputs=False):
            origin = self._origins.of_input(a, b) if a.decides and b.decides else None
            if (
                origin is not None
                and origin.kind in (OriginKind.COMPUTED, OriginKind.GAP)
                and origin.pair.record.phase is not Phase.DATA
                and not origin.pair.event.is_view
                and a.slot.shape == b.slot.shape
            ):
                found.append((a, origin))
        return found

    def _unused_buffer_names(self) -> set[tuple[str | None, str]]:
        """Buffers that no checkpoint holds, and those overwritten before the first step's end."""
        names = set()
        for pair in self.pairs:
            record = pair.record
            if record.kind is not Kind.STATE or not record.outputs:
                continue
            held = state_type(record, record.outputs[0])
            agrees = is_end_state(record) and pair.is_shared and not pair.differing
            if held is StateType.UNSAVED_BUFFER or (agrees and held is StateType.BUFFER):
                names.add((record.model, full_name(record)))
        return names

    def _blame_buffer_if_read(self) -> None:
        """A buffer that started out different is the origin after all, if something read it."""
        first = self.first
        starting = [pair for pair in self.unused if pair.record.phase is Phase.INIT]
        if first is None or not starting or first.pair.record.phase in (Phase.INIT, Phase.DATA):
            return
        entry = self.entry_of(first.pair) if first.pair.record.kind is Kind.OUTPUT else None
        read_it = (
            first.kind is OriginKind.INHERITED
            or self.level is Level.STEP
            or (first.kind is OriginKind.OBSERVED and first.pair.record.kind is Kind.INPUT)
            or (entry is not None and bool(entry.differing_tensors(outputs=False)))
            or bool(first.pair.differing_arguments())
        )
        if read_it:
            pair = starting[0]
            kind = OriginKind.OBSERVED if pair.is_shared else OriginKind.ONE_SIDED
            self.unused.remove(pair)
            self.first = self.counted[pair] = Origin(pair, kind, pair.event.values[0])

    def _other_lasting(self, lasting: Origin | None) -> Origin | None:
        """The origin that reached the state, where the ops prove that the first one did not."""
        if lasting is None or self.first is None or lasting.pair is self.first.pair or self._only:
            return None
        traced = all(origin.pair.record.kind is Kind.OP for origin in self.counted.values())
        is_independent = lasting.kind in (OriginKind.COMPUTED, OriginKind.GAP)
        is_proven = traced and is_independent and not lasting.pair.differing_arguments()
        return lasting if is_proven else None

    def _waiver(self, record: Record, value: Value | None) -> str | None:
        if not self._ignore:
            return None
        name = full_name(record, value)
        names = [name, f"{record.model}.{name}" if record.model else ""]
        if record.kind in (Kind.OP, Kind.MARK, Kind.LOSS, Kind.BATCH):
            names.append(record.name)
        if value is not None and record.kind is Kind.BATCH:
            names.append(value.slot.name)
        if value is not None and record.kind in (Kind.OPTIMIZER_STATE, Kind.UPDATE):
            names.append(f"{name}.{value.slot.name}")
        if value is not None and record.kind is Kind.MARK:
            names.append(record.name + split_name(value.slot.name).path)
        matches = (g for g in self._ignore if any(n and name_matches(n, [g]) for n in names))
        return next(matches, None)
