"""The verdict in one sentence, and what it rests on in another."""

from tracetui.comparison.remarks import RemarkCode, StepSpan
from tracetui.comparison.reshard import Resharding, first_step
from tracetui.comparison.result import Verdict
from tracetui.comparison.step.origin import OriginKind
from tracetui.comparison.step.place import Place
from tracetui.comparison.verdict.result import ComparisonResult, Coverage
from tracetui.trace.records import Level, Phase

from ..words import count, module_words, ranks_words, span_words
from .finding import replica_words
from .messages import short_form

_PHASES = {Phase.REDUCE: "the gradients' reduce", Phase.OPTIMIZER: "the optimizer phase"}


def headline(result: ComparisonResult) -> str:
    if result.b is None:
        return _self_checks(result)
    coverage = result.coverage
    if (place := result.place) is not None:
        is_distributed = result.a.world_size > 1 and place.rank is not None
        on_rank = f" on rank {place.rank}" if is_distributed else ""
        is_gap = result.first is not None and result.first.origin.kind is OriginKind.GAP
        where = place_words(place, is_gap=is_gap)
        healed = ", but the difference healed" if place.healed else ""
        return f"The runs diverge at step {place.step}{on_rank}{where}{healed}."
    if result.reason is not None:
        reason = short_form(result.reason, result)
        if not (steps := coverage.step_count):
            return f"The comparison is inconclusive: {reason}."
        return f"The runs agree in {count(steps, 'step')}, but that is inconclusive: {reason}."
    has_waived = any(each.code is RemarkCode.WAIVED for each in result.waived)
    apart = ", apart from what --ignore waived" if has_waived else ""
    if result.resharding is not None:
        return f"The starting state is identical in {_states(result.resharding)}{apart}."
    span = coverage.steps or StepSpan(0, 0, 0)
    traces = (each for trace in (result.a, result.b) for each in trace.ranks.values())
    only = dict.fromkeys(glob for each in traces for glob in each.header.only)
    narrowed = f" for {', '.join(only)}" if only and coverage.level > Level.STEP else ""
    where = f"{span_words(span.first, span.last)}{_ranks_and_level(coverage)}"
    return f"The runs are identical in {where}{narrowed}{apart}."


def place_words(place: Place, *, is_gap: bool = False) -> str:
    """What follows "at step N" in a sentence."""
    module = module_words(place.model, place.module) if place.module is not None else None
    if place.phase is Phase.INIT:
        tensor = ".".join(part for part in (place.module or place.model, place.tensor) if part)
        where = f", starting from different state in {tensor}"
    elif place.phase is Phase.DATA:
        where = ", in the data"
    elif place.phase is None:
        where = ""
    elif place.phase in _PHASES:
        where = f", in {_PHASES[place.phase]}{f', at {module}' if module else ''}"
    else:
        where = f", in the {place.phase.value} pass{f' of {module}' if module else ''}"
    return where + (f" ({'just after ' if is_gap else ''}{place.op})" if place.op else "")


def _self_checks(result: ComparisonResult) -> str:
    coverage, place = result.coverage, result.place
    if (replicas := result.replica_mismatch) is not None:
        what, when = replica_words(replicas)
        return (
            f"{'Replicas' if replicas.is_declared else 'Likely replicas'} disagree {when}: {what}."
        )
    if place is not None:
        module = (
            f" in {module_words(place.model, place.module)}" if place.module is not None else ""
        )
        more = len(result.replay_mismatches) - 1
        others = f", as {'does' if more == 1 else 'do'} {count(more, 'other op')}" if more else ""
        return f"{place.op}{module} disagrees with itself, first at step {place.step}{others}."
    if result.verdict is Verdict.INCONCLUSIVE:
        return f"One trace alone is inconclusive. This one holds {_held(coverage)}."
    sentences = []
    if coverage.replayed_calls:
        skipped = any(note.code is RemarkCode.NOT_REPLAYED for note in result.notes)
        rest = "; some ops were not replayed" if skipped else ""
        calls = count(coverage.replayed_calls, "replayed op call")
        sentences.append(f"All {calls} gave identical results twice{rest}.")
    if coverage.replica_steps:
        steps = _replica_steps(coverage)
        sentences.append(f"The ranks' replicated weights are identical in {steps}.")
    return " ".join(sentences)


def coverage_words(result: ComparisonResult) -> str:
    coverage = result.coverage
    if result.resharding is not None:
        return f"The starting state alone: {_states(result.resharding)}."
    if result.b is None:
        calls = coverage.replayed_calls
        checks = [f"{count(calls, 'op call')}, each with its replay"] if calls else []
        if coverage.replica_steps:
            checks.append(f"replicated weights across ranks, in {_replica_steps(coverage)}")
        checked = ", and ".join(checks) or "nothing"
        return f"{checked.capitalize()}; the trace holds {_held(coverage)}."
    if (steps := coverage.steps) is None:
        return "No complete step."
    text = span_words(steps.first, steps.last, steps.count).capitalize() + _ranks_and_level(
        coverage
    )
    if close := coverage.close_steps:
        text += f" in {span_words(close.first, close.last, close.count)}"
    if coverage.close_ranks:
        text += f" on {ranks_words(coverage.close_ranks)}"
    if coverage.close_modules:
        text += f" for {', '.join(coverage.close_modules)}"
    is_narrowed = close or coverage.close_ranks or coverage.close_modules
    text += ", and at step level elsewhere." if is_narrowed else "."
    if (start := coverage.resumed_at) is not None:
        by = "a guess from its batches" if coverage.offset_is_guess else "found by its state"
        text += f" B's step {start - coverage.offset} is A's step {start} ({by})."
    return text


def _ranks_and_level(coverage: Coverage) -> str:
    ranks = f" on {coverage.ranks:,} ranks" if coverage.ranks > 1 else ""
    return f"{ranks}, at {coverage.level.label} level"


def _held(coverage: Coverage) -> str:
    return f"{count(coverage.step_count, 'step')} at {coverage.level.label} level"


def _replica_steps(coverage: Coverage) -> str:
    steps, skipped = coverage.replica_steps, coverage.replica_steps_skipped
    if not skipped:
        return count(steps, "step")
    return f"{steps - skipped:,} of {count(steps, 'step')}, the last among them"


def _states(found: Resharding) -> str:
    a, b = (
        f"{side} on {count(state.trace.world_size, 'rank')}"
        + (f" before step {state.step}" if state.step != first_step(state.trace) else "")
        for side, state in (("A", found.a), ("B", found.b))
    )
    return f"{count(found.compared, 'tensor')} of {a} and of {b}"
