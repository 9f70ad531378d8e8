"""Words a result: the headline, what the verdict rests on, the ranks and the runs."""

import shlex
from collections.abc import Iterator

import numpy as np

from tracetui.comparison.ranks.origin_rank import Divergence, Lag, RankGroup, hosts_of
from tracetui.comparison.reshard import Resharding, first_step
from tracetui.comparison.result import RankRole, RemarkCode, Verdict
from tracetui.comparison.step.origin import OriginKind
from tracetui.comparison.step.place import Place
from tracetui.comparison.verdict.result import ComparisonResult, Coverage
from tracetui.diagnose.result import SettingDifference
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import EndKind, Fingerprint
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.selections import format_ranks, format_window

from ..settings import setting_row
from ..summary import (
    Cause,
    ComparisonSummary,
    CoverageSummary,
    Finding,
    RankRow,
    RunSummary,
    Setup,
)
from ..words import after_step, count, ending_words, module_words, ranks_words, span_words
from .coverage import tensors_words
from .finding import (
    divergence_finding,
    origin_finding,
    recomputation_finding,
    replica_finding,
    replica_words,
    unstable_op,
)
from .messages import message, short_form
from .unread_steps import closer_words, extent_words, window_headline, with_window

_PHASES = {Phase.REDUCE: "the gradients' reduce", Phase.OPTIMIZER: "the optimizer phase"}


def summarise(
    result: ComparisonResult,
    cause: Cause | None,
    settings: tuple[SettingDifference, ...],
    compared_with: str,
) -> ComparisonSummary:
    problems, notes, waived = (
        tuple(message(remark, result) for remark in remarks)
        for remarks in (result.problems, result.notes, result.waived)
    )
    reason = result.reason if result.b else None
    quoted = message(reason, result).text if reason else ""
    return ComparisonSummary(
        verdict=result.verdict,
        headline=_headline(result),
        first=_first_finding(result),
        lasting=_finding(result.lasting, result) if result.lasting else None,
        cause=cause,
        fingerprint=tuple(map(setting_row, settings)),
        compared=CoverageSummary(
            **vars(result.coverage),
            description=_coverage_words(result),
            tensors_description=tensors_words(result.coverage.tensors),
        ),
        runs=tuple(_run(trace) for trace in (result.a, result.b) if trace),
        problems=tuple(each.text for each in problems),
        notes=tuple(each.text for each in notes),
        waived=tuple(each.text for each in waived),
        unstable=tuple(map(unstable_op, result.replay_mismatches)),
        guarantee=result.guarantee,
        ranks=tuple(_rank_row(group, result) for group in result.rank_groups),
        compared_with=compared_with,
        spread=_spread_words(result),
        problem_details=problems,
        note_details=notes,
        waived_details=waived,
        problem_in_headline=quoted if reason and quoted == f"{short_form(reason, result)}." else "",
    )


def _finding(found: Divergence, result: ComparisonResult) -> Finding:
    return with_window(divergence_finding(found), found, result.a.world_size)


def _first_finding(result: ComparisonResult) -> Finding | None:
    if result.place is None:
        return None
    if result.first is not None:
        return _finding(result.first, result)
    if result.resharding is not None and (origin := result.resharding.diff.first):
        return origin_finding(result.resharding.diff, origin, result.place)
    if result.replica_mismatch is not None:
        return replica_finding(result.replica_mismatch)
    if result.recomputation is not None:
        return recomputation_finding(result.recomputation)
    return unstable_op(result.replay_mismatches[0]).finding


def _run(trace: Trace) -> RunSummary:
    ranks = list(trace.ranks.values())
    worst = next((each for each in ranks if each.ending is None), ranks[0])
    closest = max(ranks, key=lambda each: each.header.level)
    return RunSummary(
        trace.path,
        min(int(np.count_nonzero(each.index["complete"])) for each in ranks),
        len(ranks),
        max(each.level for each in ranks),
        ending_words(worst.ending),
        command=str(ranks[0].fingerprint.get("command") or ""),
        recorded_with=shlex.join(_flags(trace, closest)),
        setup=_setup(ranks[0].fingerprint),
    )


def _setup(fingerprint: Fingerprint) -> Setup:
    text = {key: str(value) for key, value in fingerprint.items() if value}.get
    changes = text("git.changes", "unknown")
    return Setup(
        torch=text("version.torch"),
        python=text("version.python"),
        processor=text("gpu.model") or text("cpu.model"),
        commit=text("git.commit"),
        has_changes=None if changes == "unknown" else changes != "none",
    )


def _flags(trace: Trace, closest: RankTrace) -> Iterator[str]:
    header = closest.header
    close_ranks = [rank for rank, each in trace.ranks.items() if each.header.level == header.level]
    stopped = closest.ending is not None and closest.ending.kind is EndKind.MAX_STEPS
    valued = [
        ("--level", header.level.label),
        ("--steps", header.steps and format_window(header.steps)),
        ("--every", header.every),
        ("--first-step", header.first_step),
        ("--max-steps", np.count_nonzero(closest.index["complete"]) if stopped else None),
        ("--ranks", format_ranks(close_ranks) if len(close_ranks) < len(trace.ranks) else None),
        ("--guarantee", header.guarantee and header.guarantee.value),
        *(("--only", glob) for glob in header.only),
        *(("--keep", glob) for glob in header.keep),
    ]
    for flag, value in valued:
        yield from () if value is None else (flag, str(value))
    yield from (flag for flag, on in (("--stats", header.stats), ("--replay", header.replay)) if on)


def _headline(result: ComparisonResult) -> str:
    if result.b is None:
        return _self_checks(result)
    coverage = result.coverage
    if (place := result.place) is not None:
        if place.is_window:
            return window_headline(place)
        is_distributed = result.a.world_size > 1 and place.rank is not None
        on_rank = f" on rank {place.rank}" if is_distributed else ""
        is_gap = result.first is not None and result.first.origin.kind is OriginKind.GAP
        where = place_words(place, is_gap=is_gap)
        if result.first is not None and result.first.origin.pair.record.kind is Kind.FINAL:
            name = ".".join(filter(None, (place.module, place.tensor)))
            return f"The runs diverge{on_rank} in the final state of {place.model}, at {name}."
        if result.first is not None and result.first.origin.pair.record.kind is Kind.SAVE:
            where = f", in what they save ({place.tensor})"
        healed = ", but the difference healed" if place.healed else ""
        return f"The runs diverge at step {place.step}{on_rank}{where}{healed}."
    if result.reason is not None:
        reason = short_form(result.reason, result)
        if not (steps := coverage.steps):
            return f"The comparison is inconclusive: {reason}."
        return f"The runs agree in {count(steps, 'step')}, but that is inconclusive: {reason}."
    has_waived = any(each.code is RemarkCode.WAIVED for each in result.waived)
    apart = ", apart from what --ignore waived" if has_waived else ""
    if result.resharding is not None:
        return f"The starting state is identical in {_states(result.resharding)}{apart}."
    traces = (each for trace in (result.a, result.b) for each in trace.ranks.values())
    only = dict.fromkeys(glob for each in traces for glob in each.header.only)
    narrowed = f" for {', '.join(only)}" if only and coverage.level > Level.STEP else ""
    span = span_words(coverage.first_step or 0, coverage.last_step or 0)
    if coverage.loss_only_steps:
        extent = extent_words(coverage, is_identical=True)
        return f"The runs are identical in {span}{extent}{apart}."
    return f"The runs are identical in {span}{_ranks_and_level(coverage)}{narrowed}{apart}."


def place_words(place: Place, *, is_gap: bool = False) -> str:
    """What follows "at step N" in a sentence."""
    module = module_words(place.model, place.module) if place.module is not None else None
    op = f" ({'just after ' if is_gap else ''}{place.op})" if place.op else ""
    if place.phase is Phase.INIT:
        joint = "'s " if place.module is None else "."
        tensor = joint.join(part for part in (place.module or place.model, place.tensor) if part)
        return f", starting from different state in {tensor}{op}"
    if place.phase is None or place.phase is Phase.DATA:
        return f", in the data{op}" if place.phase else op
    if place.phase in _PHASES:
        return f", in {_PHASES[place.phase]}{f', at {module}' if module else ''}{op}"
    return f", in the {place.phase.value} pass{f' of {module}' if module else ''}{op}"


def _self_checks(result: ComparisonResult) -> str:
    coverage, place = result.coverage, result.place
    if (replicas := result.replica_mismatch) is not None:
        what, when = replica_words(replicas)
        who = "Replicas" if replicas.is_declared else "Likely replicas"
        return f"{who} disagree {when}: {what}."
    if place is not None and result.recomputation is not None:
        name = place.op if place.module is None else module_words(place.model, place.module)
        return f"The recomputation of {name} disagrees with its forward pass at step {place.step}."
    if place is not None:
        module = "" if place.module is None else f" in {module_words(place.model, place.module)}"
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


def _coverage_words(result: ComparisonResult) -> str:
    coverage = result.coverage
    if result.resharding is not None:
        return f"The starting state alone: {_states(result.resharding)}."
    if result.b is None:
        calls = coverage.replayed_calls
        checks = [f"{count(calls, 'op call')}, each with its replay"] if calls else []
        if coverage.replica_steps:
            checks.append(f"replicated weights across ranks, in {_replica_steps(coverage)}")
        checks += ["recomputations, each with its forward pass"] if result.recomputation else []
        checked = ", and ".join(checks) or "nothing was checked"
        return f"{checked.capitalize()}; the trace holds {_held(coverage)}."
    if coverage.first_step is None or coverage.last_step is None:
        return "No complete step."
    steps = span_words(coverage.first_step, coverage.last_step, coverage.steps)
    text = steps.capitalize() + _ranks_and_level(coverage)
    if close := coverage.close_steps:
        text += f" in {span_words(close.first, close.last, close.count)}"
    text += f" on {ranks_words(coverage.close_ranks)}" if coverage.close_ranks else ""
    text += f" for {', '.join(coverage.close_modules)}" if coverage.close_modules else ""
    is_narrowed = close or coverage.close_ranks or coverage.close_modules
    text += ", and at step level elsewhere." if is_narrowed else "."
    if coverage.loss_only_steps:
        extent = extent_words(coverage, is_identical=result.verdict is Verdict.IDENTICAL)
        text = f"{steps.capitalize()}{extent}.{closer_words(coverage)}"
    if (start := coverage.resumed_at) is not None:
        by = "a guess from its batches" if coverage.offset_is_guess else "matched by their weights"
        text += f" B's step {start - coverage.offset} is A's step {start} ({by})."
    return text


def _ranks_and_level(coverage: Coverage) -> str:
    ranks = f" on {coverage.ranks:,} ranks" if coverage.ranks > 1 else ""
    return f"{ranks}, at {coverage.level.label} level"


def _held(coverage: Coverage) -> str:
    return f"{count(coverage.steps, 'step')} at {coverage.level.label} level"


def _replica_steps(coverage: Coverage) -> str:
    steps, skipped = coverage.replica_steps, coverage.replica_steps_skipped
    total = count(steps, "step")
    return f"{steps - skipped:,} of {total}, the last among them" if skipped else total


def _states(found: Resharding) -> str:
    a, b = (
        f"{side} on {count(state.trace.world_size, 'rank')}"
        + (f" before step {state.step}" if state.step != first_step(state.trace) else "")
        for side, state in (("A", found.a), ("B", found.b))
    )
    return f"{count(found.compared, 'tensor')} of {a} and of {b}"


def _spread_words(result: ComparisonResult) -> str:
    """Which ranks show the origin, and what that suggests."""
    a, b, first = result.a, result.b, result.first
    if first is None or b is None or first.unread_ranks or a.world_size == b.world_size == 1:
        return ""
    if first.is_unplaced:
        return ""
    ranks, world_size = first.origin_ranks, max(a.world_size, b.world_size)
    if not ranks:
        return "No rank shows the origin by itself, which points to the communication between them."
    if len(ranks) == len(result.rank_diffs):
        compared = "" if len(ranks) == world_size else " that was compared"
        return (
            f"Every rank{compared} shows the origin, which suggests something that they share: "
            "the code, a setting, a seed or the checkpoint."
        )
    hosts = hosts_of(ranks, a, b)
    who = ranks_words(ranks) + (f" on {' and '.join(hosts)}" if 0 < len(hosts) <= 2 else "")
    its = "a setting or code that only it has, its device, or a rare race"
    theirs = "their seeds or settings, a layer or data that only they hold, or a race"
    if first.place.phase in (Phase.INIT, Phase.DATA):
        its = "its part of the data or the checkpoint, or its seed"
        theirs = "their part of the data or the checkpoint, or their seeds"
    if len(ranks) == 1:
        return f"Only {who} shows the origin, which suggests {its}."
    if any(len(hosts_of(ranks, t)) == 1 < len(hosts_of(t.ranks, t)) for t in (a, b)):
        return (
            f"Only {who} show the origin. They share one host, which suggests "
            "that machine: its hardware, driver or environment."
        )
    if len(ranks) == world_size - 1 and 0 not in ranks:
        return (
            "Every rank but rank 0 shows the origin, which suggests a checkpoint that holds only "
            "rank 0's state, or code that only rank 0 runs."
        )
    share = f"{len(ranks):,} of {count(world_size, 'rank')}"
    return f"{share} show the origin, which suggests {theirs}."


def _rank_row(group: RankGroup, result: ComparisonResult) -> RankRow:
    text = _group_words(group, result)
    return RankRow(group.ranks, group.role, group.hosts, f"{text[0].upper()}{text[1:]}.")


def _group_words(group: RankGroup, result: ComparisonResult) -> str:
    if group.role is RankRole.MISSING:
        return "there is no trace" + (f" in {' or '.join(group.missing_in)}" if result.b else "")
    if result.b is None:
        if group.role is RankRole.ORIGIN:
            return f"copies disagree from step {group.step}"
        return _lag(group.lags[0]) if group.lags else "no difference from the other ranks was found"
    if group.role is RankRole.ORIGIN:
        place = group.place
        where = f"at step {place.step}{place_words(place)}" if place else "here too"
        return f"the difference starts {where}"
    if group.role is RankRole.RECEIVED:
        if result.place and (group.step or 0) > result.place.step:
            return f"first differs at step {group.step}, after the origin"
        guess = "most likely " if group.is_guess else ""
        return f"it arrives at step {group.step}, {guess}through a collective"
    lags = "; ".join(f"in {lag.side} {_lag(lag)}" for lag in group.lags)
    return lags or "no difference in the steps compared"


def _lag(lag: Lag) -> str:
    if lag.last_step == lag.furthest_step:
        return f"it is cut short {after_step(lag.last_step)}"
    return f"it ends {after_step(lag.last_step)}, and others reach step {lag.furthest_step}"
