"""Runs the experiments that test a hunt's suspects, and says what they showed."""

from tracetui.comparison.result import Verdict
from tracetui.report.changes import changes_words, proof_of
from tracetui.report.hunt import agreed_by_luck, not_proven
from tracetui.report.summary import ComparisonSummary, Message, Proof
from tracetui.report.words import count
from tracetui.trace.changes import EXPERIMENT_KEY, Change, ChangeKind
from tracetui.trace.records import Phase

from .elimination import Changes, Elimination, PairTrial, Position, Result
from .process import remark
from .runs import CheckpointReused, PairRunner, RunFailed, RunPair
from .suspects import MAY_BE_A_RACE, suspects

FEW_STEPS = 5  # past the difference, in a change's first pair of runs


def try_suspects(
    pairs: PairRunner,
    plain: RunPair,
    closest: ComparisonSummary,
    step: int,
    *,
    is_rare: bool = False,
    mode_helps: bool = False,
) -> tuple[Proof | None, list[Message]]:
    """`step` is the latest at which unchanged runs diverged. With no proof, a note says why."""
    if not (budget := pairs.request.experiments):
        return None, []
    if is_rare:
        return None, [agreed_by_luck(is_later=False)]
    runner = _Experiments(pairs, step)
    found = Elimination(runner.run, budget, runner.look_closer)
    first = tuple(suspects(plain.comparison, closest))
    remark(f"testing {count(len(first), 'suspect')}, in at most {count(2 * budget, 'run')}")
    start = PairTrial(Result.DIFFERED, _position(plain.summary), first)
    found.search(start, (Change(ChangeKind.DETERMINISTIC_MODE),) * mode_helps)
    if not found.proven:
        return None, [_why_no_proof(found)]
    steps, traces = runner.longest[frozenset(found.proven)]
    agreeing = len(found.results_of(found.proven))
    return proof_of(found.proven, found.ruled_out(), pairs=agreeing, steps=steps, traces=traces), []


class _Experiments:
    def __init__(self, pairs: PairRunner, step: int) -> None:
        self._pairs, self._step = pairs, step
        self._long = pairs.well_past(step)
        self._latest: tuple[Changes, RunPair] | None = None
        # By the changes: the most steps in which a pair agreed, and its traces.
        self.longest: dict[frozenset[Change], tuple[int, tuple[str, str]]] = {}

    def run(self, changes: Changes, is_long: bool) -> PairTrial:
        remark(f"experiment: {changes_words(changes)}")
        until = self._long if is_long else self._step + 1 + FEW_STEPS
        try:
            pair = self._pairs.run(until=until, changes=changes)
        except (RunFailed, CheckpointReused) as error:
            return _not_judged(str(error))
        summary, compared = pair.summary, pair.summary.compared
        if not _took_effect(changes, pair):
            return _not_judged("the change did not take effect")
        if pair.first is not None:
            remark(f"the runs differ at step {pair.first.step}")
            self._latest = changes, pair
            return PairTrial(
                Result.DIFFERED, _position(summary), tuple(suspects(pair.comparison, summary))
            )
        if summary.verdict is not Verdict.IDENTICAL:
            return _not_judged(summary.headline)
        if not summary.trainings and (compared.last_step or 0) < self._step:
            return _not_judged(f"the runs ended before step {self._step}")
        remark(f"the runs agree in {count(compared.steps, 'step')}")
        agreed, key = (compared.steps, (str(pair.a.path), str(pair.b.path))), frozenset(changes)
        self.longest[key] = max(agreed, self.longest.get(key, agreed))
        return PairTrial(Result.AGREED)

    def look_closer(self) -> Changes | None:
        """Goes on to the latest pair's difference. Only the kernel level can name a racing op."""
        assert self._latest is not None
        changes, pair = self._latest
        first, cause = pair.first, pair.summary.cause
        assert first is not None
        self._step = max(self._step, first.step)
        self._long = self._pairs.well_past(self._step)
        remark("that is later than before: keeping the change, and going on to the next cause")
        # The kernel level needs the place of the dispatch mode that makes an op deterministic.
        has_mode = any(each.kind is ChangeKind.DETERMINISTIC_OP for each in changes)
        if has_mode or cause is None or cause.kind not in MAY_BE_A_RACE:
            return None
        window = range(max(first.step - 1, 0), first.step + 2)
        try:
            closer = self._pairs.run(
                window=window, until=window.stop, stop_early=False, changes=changes
            )
        except (RunFailed, CheckpointReused):
            return ()
        return tuple(suspects(pair.comparison, closer.summary))


def _not_judged(why: str) -> PairTrial:
    remark(f"not judged: {why}")
    return PairTrial(Result.NOT_JUDGED)


def _position(summary: ComparisonSummary) -> Position:
    assert summary.first is not None
    phase = list(Phase).index(summary.first.phase or Phase.INIT)
    return summary.training or 0, summary.first.step, phase


def _took_effect(changes: Changes, pair: RunPair) -> bool:
    """A script can set a variable again, and another installation may know no experiments."""
    ranks = pair.a.first_rank, pair.b.first_rank
    if changes and not all(rank and EXPERIMENT_KEY in rank.fingerprint for rank in ranks):
        return False
    keys = {each.target for each in changes if each.kind is ChangeKind.COPY_SETTING}
    keys |= {f"env.{each.target}" for each in changes if each.kind is ChangeKind.SET_VARIABLE}
    return not any(each.key in keys for each in pair.summary.fingerprint)


def _why_no_proof(found: Elimination) -> Message:
    if found.is_by_luck:
        return agreed_by_luck(is_later=True)
    groups: dict[str, list[Change]] = {"moved": [], "failed": [], "not_judged": [], "untried": []}
    groups["moved"] += found.kept
    for change in found.suspects:
        results = {trial.result for each, trial in found.trials if each[-1:] == (change,)}
        if change in found.kept:
            continue
        if Result.DIFFERED in results:
            groups["failed"].append(change)
        else:
            groups["not_judged" if results else "untried"].append(change)
    return not_proven(groups, found.spent, is_out_of_budget=found.is_out_of_budget)
