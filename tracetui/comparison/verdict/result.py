"""The result of a comparison: all that was decided, with no wording."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from tracetui.job.traces import Trace
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level
from tracetui.trace.selections import Window

from ..equivalence.result import Equivalence
from ..rank import RankDiff
from ..ranks.origin_rank import Divergence, RankGroup
from ..ranks.replicas import ReplicaMismatch
from ..recomputation import Recomputation
from ..replays import ReplayMismatch
from ..reshard import Resharding
from ..result import Remark, StepSpan, TensorCoverage, Verdict
from ..step.place import Place


@dataclass(frozen=True)
class Coverage:
    """What the verdict rests on."""

    steps: int  # complete steps compared
    ranks: int
    level: Level  # the closest level at which any step was compared
    first_step: int | None = None
    last_step: int | None = None  # inclusive
    offset: int = 0  # B's step number plus this is A's
    _: KW_ONLY
    tensors: TensorCoverage = field(default_factory=TensorCoverage)
    # Where `level` does not hold throughout, it holds for these.
    close_steps: StepSpan | None = None
    close_ranks: tuple[int, ...] = ()
    close_modules: tuple[str, ...] = ()
    loss_only_steps: int = 0  # of `steps`, those whose state --every left unread in a run
    ends_loss_only: bool = False  # the last is one, so `identical` rests on the state after it
    # Of a resumed run.
    resumed_at: int | None = None
    offset_is_guess: bool = False
    # Of one trace alone.
    replayed_calls: int = 0
    replica_steps: int = 0  # 0 if the ranks hold no replicas
    replica_steps_skipped: int = 0


@dataclass(frozen=True)
class ComparisonResult:
    verdict: Verdict
    a: Trace
    b: Trace | None
    coverage: Coverage
    problems: tuple[Remark, ...]
    notes: tuple[Remark, ...] = ()
    waived: tuple[Remark, ...] = ()
    place: Place | None = None  # of the first difference, whichever check found it
    guarantee: Guarantee = Guarantee.RERUN
    window: Window | None = None
    rank_groups: tuple[RankGroup, ...] = ()  # of a distributed run, origins first
    replay_mismatches: tuple[ReplayMismatch, ...] = ()
    # Of two runs, step by step.
    rank_diffs: Mapping[int, RankDiff] = field(default_factory=dict)
    first: Divergence | None = None
    lasting: Divergence | None = None  # if `first` healed: the first difference that did not
    # Of one trace alone, unless a replay disagreed earlier.
    replica_mismatch: ReplicaMismatch | None = None
    # Of one trace alone, unless another check failed in that step or earlier.
    recomputation: Recomputation | None = None
    # Under the `reshard` guarantee.
    resharding: Resharding | None = None
    # Under the `equivalent` guarantee, unless the bits are identical.
    equivalence: Equivalence | None = None

    @property
    def reason(self) -> Remark | None:
        """The first problem that makes the verdict `inconclusive`."""
        found = (problem for problem in self.problems if problem.blocks_identical)
        return next(found, None) if self.verdict is Verdict.INCONCLUSIVE else None

    @property
    def ranks(self) -> tuple[int, ...]:
        if self.resharding is not None:
            return (0,)
        return tuple(sorted({*self.a.ranks, *(self.b.ranks if self.b else ())}))


def verdict_of(problems: list[Remark], place: Place | None, *, has_proof: bool = True) -> Verdict:
    """A difference stands whatever else is wrong, and having found none is not enough."""
    if place is not None:
        return Verdict.DIVERGED
    if not has_proof or any(problem.blocks_identical for problem in problems):
        return Verdict.INCONCLUSIVE
    return Verdict.IDENTICAL
