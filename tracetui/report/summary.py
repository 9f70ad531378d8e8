"""A result in words. The UI and the exports render this and decide nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from tracetui.comparison.equivalence.result import Equivalence, Measurement
from tracetui.comparison.generation import Parting
from tracetui.comparison.result import RankRole, Status, TensorCoverage, TensorDifference, Verdict
from tracetui.comparison.sizes import Size
from tracetui.comparison.step.place import Place
from tracetui.comparison.verdict.result import Coverage
from tracetui.diagnose.intent import IntendedChange
from tracetui.diagnose.result import CauseKind, Confidence, Relevance
from tracetui.trace.metadata import Guarantee, Setting
from tracetui.trace.records import Level

from .prefixes import shared_prefix, without


@dataclass(frozen=True)
class Message:
    """A problem, a note or a piece of evidence: a stable code, its values, and its sentence."""

    code: str
    text: str
    data: Mapping[str, object]  # plain JSON values


@dataclass(frozen=True)
class Cell:
    """A value as text."""

    type: str  # "float32[16, 32] cpu", or "float"
    value: str  # the digest in hex, the value itself where it is known, or "not read"
    stats: str = ""  # with --stats: "norm 3.1, max 0.52, 2 NaN"
    is_digest: bool = False  # of a tensor whose values it does not give away


@dataclass(frozen=True)
class Row:
    """A tensor or value, A beside B. A side that lacks it is None."""

    name: str
    is_output: bool
    a: Cell | None
    b: Cell | None
    differs: bool
    difference: TensorDifference | None = None  # when both sides were kept
    size: Size | None = None  # when both were kept or sketched


@dataclass(frozen=True, kw_only=True)
class Finding(Place):
    """A place where the runs differ, with what was observed there."""

    explanation: str  # a sentence or two: what was equal, what was not, and any gap
    rows: tuple[Row, ...]
    sides: tuple[str, str] | None = None  # what the rows' two columns are, if not the runs
    # Under the `equivalent` guarantee, and relative to the tensor's norm.
    distance: float | None = None
    floor: float | None = None
    scale: float | None = None  # where B is this multiple of A

    @property
    def difference(self) -> TensorDifference | None:
        found = [row for row in self.rows if row.difference is not None]
        return min(found, key=lambda row: not row.is_output).difference if found else None


@dataclass(frozen=True)
class Unstable:
    """An op that disagreed with itself under --replay. A and B are the run and the replay."""

    side: str  # the trace that caught it: "A" or "B"
    finding: Finding  # the first time
    calls: int
    mismatches: int


@dataclass(frozen=True)
class Proof:
    """The changes with which `hunt` made the runs agree."""

    text: str
    changes: tuple[Message, ...]  # the runs differ without any one of them
    ruled_out: tuple[Message, ...]
    pairs: int  # of runs with the changes; all agreed
    steps: int  # of the longest
    traces: tuple[str, str]  # of that pair


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    confidence: Confidence
    evidence: str
    fix: str
    snippet: str = ""  # the fix as lines of Python or shell, to paste
    rule: str = ""  # the id of the rule that ranked first
    evidence_details: tuple[Message, ...] = ()
    other_rules: tuple[str, ...] = ()  # the ids of the others that apply, best first
    intended_change: IntendedChange | None = None  # one that must change the bits
    proof: Proof | None = None

    def without(self, prefix: str) -> "Cause":
        return replace(self, evidence=without(prefix, self.evidence), fix=without(prefix, self.fix))


@dataclass(frozen=True)
class SettingRow:
    """A setting in which the runs differ."""

    key: str
    a: Setting
    b: Setting
    relevance: Relevance = Relevance.MAY_CHANGE_BITS
    why: str = ""  # it matters, or does not


@dataclass(frozen=True)
class RankRow:
    """Ranks with the same finding."""

    ranks: tuple[int, ...]
    role: RankRole
    hosts: tuple[str, ...]
    text: str  # what they show, in a sentence


@dataclass(frozen=True)
class TrainingRow:
    """One of the trainings of a command that has several."""

    number: int
    program: str
    a: str | None  # the name that opens it alone; None if that run lacks it
    b: str | None
    verdict: Verdict | None  # None if it was not compared
    steps: int
    step: int | None  # where it diverges
    tensors: TensorCoverage | None  # None if it was not compared


@dataclass(frozen=True)
class CoverageSummary(Coverage):
    description: str = ""  # the steps, ranks and levels in a sentence
    tensors_description: str = ""  # the weights and outputs, and what was not compared


@dataclass(frozen=True)
class Setup:
    """What a run's first rank was made with. What its trace does not say is None."""

    torch: str | None = None
    python: str | None = None
    processor: str | None = None  # the GPU's model, or else the CPU's
    commit: str | None = None
    has_changes: bool | None = None  # in tracked files, and not committed


@dataclass(frozen=True)
class RunSummary:
    path: str
    steps: int
    ranks: int
    level: Level
    ending: str  # "finished", "cut short", "raised ValueError", ...
    command: str = ""  # as a shell would take it, with secrets masked
    recorded_with: str = ""  # the flags of `tracetui record` that give this trace
    setup: Setup = Setup()


@dataclass(frozen=True)
class EquivalenceSummary:
    found: Equivalence
    furthest: str  # with no difference beyond rounding: the tensor that comes nearest to one
    sensitivity: str  # of `equivalent`: how large a difference would have shown


@dataclass(frozen=True)
class ComparisonSummary:
    verdict: Verdict
    headline: str  # the verdict in one plain sentence
    first: Finding | None
    lasting: Finding | None  # when `first` healed: the first difference that did not
    cause: Cause | None
    fingerprint: tuple[SettingRow, ...]
    compared: CoverageSummary
    runs: tuple[RunSummary, ...]  # A and B, or A alone
    problems: tuple[str, ...]  # damage, missing ranks, a perturbed run: what limits the proof
    notes: tuple[str, ...]  # differences that decide nothing, and what was not seen
    waived: tuple[str, ...]  # what --ignore set aside
    unstable: tuple[Unstable, ...] = ()
    guarantee: Guarantee = Guarantee.RERUN
    ranks: tuple[RankRow, ...] = ()  # of a distributed run, origins first
    compared_with: str = ""  # the --steps and --ignore flags, as a shell would take them
    spread: str = ""  # whether one rank, one host or all show the origin, and what that suggests
    problem_details: tuple[Message, ...] = ()
    note_details: tuple[Message, ...] = ()
    waived_details: tuple[Message, ...] = ()
    generation: Parting | None = None  # where two runs of `generate` part
    problem_in_headline: str = ""  # the one of `problems` that the headline quotes whole
    equivalence: EquivalenceSummary | None = None
    trainings: tuple[TrainingRow, ...] = ()  # if a command trained more than once
    training: int | None = None  # the one of them that `first` and the step numbers are about

    @property
    def prefix(self) -> str:
        """What a narrow report leaves out of names, once it has given the origin's in full."""
        return shared_prefix([self.first.module or ""] if self.first else [])

    def with_notes(self, messages: Sequence[Message]) -> "ComparisonSummary":
        """With these before its own notes."""
        notes = (*(each.text for each in messages), *self.notes)
        return replace(self, notes=notes, note_details=(*messages, *self.note_details))


class NodeKind(str, Enum):
    STEP = "step"
    PHASE = "phase"
    LAYER = "layer"
    OP = "op"
    KERNEL = "kernel"  # a device kernel, under the op that launched it
    RECORD = "record"  # a batch, a tensor or a module's boundary


@dataclass(frozen=True, eq=False)
class Node:
    """A row of one step's tree. A parent has the most serious status among its children."""

    kind: NodeKind
    label: str
    status: Status
    children: tuple["Node", ...] = ()
    facts: tuple[tuple[str, str], ...] = ()  # ("module", "blocks.1.attn"), ("source", ...)
    rows: tuple[Row, ...] = ()
    # Under the `equivalent` guarantee: its own, or the one inside it that is furthest apart.
    measured: Measurement | None = None
