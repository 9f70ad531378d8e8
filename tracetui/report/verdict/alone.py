"""One trace alone is judged by its self-checks: replayed ops, and the ranks' copies of a weight."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from tracetui.comparison.ranks.rank_progress import first_mismatch, lagging
from tracetui.comparison.ranks.replicas import Disagreement, ReplicaCheck
from tracetui.comparison.result import RankRole, Verdict
from tracetui.comparison.shared_steps import held_by
from tracetui.comparison.step.judgement import full_name
from tracetui.diagnose.result import CauseKind, Confidence
from tracetui.job.traces import Trace
from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Phase
from tracetui.trace.window import Window

from ..summary import Cause, Coverage, Finding, RankRow, Summary
from ..value_rows import row
from ..words import count
from . import headline, proof
from .rank_rows import hosts_of
from .rank_words import folded, ranks_words
from .replays import proven_race, replayed_calls, skipped_note, unstable_ops
from .runs import capped, remarks, run_of


def summarise_alone(trace: Trace, window: Window | None) -> Summary:
    run = run_of(trace)
    problems = [
        *first_mismatch("A", trace),
        *proof.missing_ranks("A", trace),
        *folded("A", trace.ranks, trace.world_size, proof.losses),
    ]
    unread, perturbed = (
        folded("A", trace.ranks, trace.world_size, partial(proof.caveats, kind=kind))
        for kind in (CaveatKind.UNREAD, CaveatKind.PERTURBED)
    )
    steps = held_by(trace.first_rank, window).complete_steps
    holds = f"{count(len(steps), 'step')} at {run.level.label} level"
    first, last = (int(steps[0]), int(steps[-1])) if len(steps) else (None, None)
    unstable = tuple(unstable_ops("A", trace))
    calls, replicas = replayed_calls(trace), ReplicaCheck(trace, window)
    split = replicas.disagreement
    in_steps = count(replicas.steps, "step")
    if replicas.checked < replicas.steps and split is None:
        in_steps = f"{replicas.checked:,} of {in_steps}, the last among them"
    checked = [f"{count(calls, 'op call')}, each with its replay"] if calls else []
    checked += [f"replicated weights across ranks, in {in_steps}"] if replicas.has_replicas else []
    description = f"{', and '.join(checked) or 'nothing'}; the trace holds {holds}."
    summary = Summary(
        verdict=Verdict.INCONCLUSIVE,
        headline=f"One trace alone is inconclusive. This one holds {holds}.",
        first=None,
        lasting=None,
        cause=None,
        fingerprint=(),
        compared=Coverage(
            len(steps),
            run.ranks,
            run.level,
            first,
            last,
            0,
            description[0].upper() + description[1:],
        ),
        runs=(run,),
        problems=capped(problems + unread + perturbed),
        notes=remarks("A", trace),
        waived=(),
        unstable=unstable,
        ranks=_rows(trace, split),
    )
    if split is not None and not (unstable and unstable[0].finding.step < split.step):
        return _with_split(summary, split)
    if unstable:
        return replace(
            summary,
            verdict=Verdict.DIVERGED,
            headline=headline.self_disagreement(unstable),
            first=unstable[0].finding,
            cause=proven_race(unstable[0]),
        )
    # What was not read may be the very weight in which the ranks differ.
    if not (checked and len(steps)) or problems or (unread and replicas.has_replicas):
        return summary
    sentences = []
    if calls:
        rest = "; some ops were not replayed" if skipped_note("A", trace) else ""
        sentences.append(
            f"All {count(calls, 'replayed op call')} gave identical results twice{rest}."
        )
    if replicas.has_replicas:
        sentences.append(f"The ranks' replicated weights are identical in {in_steps}.")
    return replace(summary, verdict=Verdict.IDENTICAL, headline=" ".join(sentences))


def _with_split(summary: Summary, split: Disagreement) -> Summary:
    odd, copies = split.odd_ranks, split.copies
    ours = odd[0] if odd else next(iter(copies))
    theirs = next(r for r, v in copies.items() if v.differs_from(copies[ours]) and r not in odd)
    record, slot = copies[ours].event.record, copies[ours].slot.name
    tensor = f"{record.name} {slot}" if record.kind is Kind.OPTIMIZER_STATE else record.name
    name = full_name(record) + tensor.removeprefix(record.name)
    who = f"on {ranks_words(odd)} differs from the other ranks' copies"
    who = who if odd else f"differs between {ranks_words(copies)}"
    when = f"{'before' if split.at_start else 'after'} step {split.step}"
    also = f", like {count(split.tensors - 1, 'other tensor')}" if split.tensors > 1 else ""
    guess = (
        ""
        if split.is_declared
        else " They are taken for copies, as the first update left them equal."
    )
    first = Finding(
        step=split.step,
        rank=odd[0] if odd else None,
        phase=Phase.INIT if split.at_start else Phase.OPTIMIZER,
        model=record.model,
        module=record.module,
        tensor=tensor,
        op=None,
        kernels=(),
        source=None,
        inputs_match=None,
        healed=False,
        explanation=f"{name} {who} {when}{also}.{guess}",
        rows=(row((copies[ours], copies[theirs]), tensor),),
        sides=(f"rank {ours}", f"rank {theirs}"),
    )
    sentence = (
        f"{'Replicas' if split.is_declared else 'Likely replicas'} disagree {when}: {name} {who}."
    )
    return replace(
        summary, verdict=Verdict.DIVERGED, headline=sentence, first=first, cause=_cause(split)
    )


def _cause(split: Disagreement) -> Cause:
    if split.at_start:
        return Cause(
            CauseKind.INIT,
            Confidence.SHOWN,
            "The ranks start from different copies.",
            "Load the checkpoint on every rank, and change no weight on one rank alone.",
        )
    if split.tensors == 1 and split.odd_ranks:
        return Cause(
            CauseKind.CORRUPTION,
            Confidence.LIKELY,
            f"One tensor changed on {ranks_words(split.odd_ranks)}, and the other ranks agree.",
            "Look for a write that only this rank makes. If there is none, swap its device.",
        )
    if split.may_be_swapped:
        return Cause(
            CauseKind.UNKNOWN,
            Confidence.NONE,
            "Only some ranks ran an eval pass next. They may have loaded other weights for it, "
            "such as an EMA's or the best checkpoint's.",
            "If they did, evaluate a copy of the model, or leave this step out with --steps.",
        )
    return Cause(
        CauseKind.UNKNOWN,
        Confidence.NONE,
        "The ranks updated their copies differently: a failing device, a gradient that was not "
        "reduced, or a learning rate or clipping factor that depends on the rank.",
        f"Compare with a second run at step {split.step}; a failing device will not repeat itself.",
    )


def _rows(trace: Trace, split: Disagreement | None) -> tuple[RankRow, ...]:
    if trace.world_size == 1:
        return ()
    behind = lagging(trace)
    odd = set((split.odd_ranks or split.copies) if split else ())
    groups: dict[tuple[RankRole, str], list[int]] = defaultdict(list)
    for rank in range(trace.world_size):
        if rank not in trace.ranks:
            groups[RankRole.MISSING, "There is no trace."].append(rank)
        elif split is not None and rank in odd:
            groups[RankRole.ORIGIN, f"Copies disagree from step {split.step}."].append(rank)
        elif rank in behind:
            groups[RankRole.LAGGING, f"I{behind[rank][1:]}."].append(rank)
        else:
            groups[RankRole.EQUAL, "Nothing sets it apart."].append(rank)
    rows = (RankRow(tuple(r), role, hosts_of(r, trace), text) for (role, text), r in groups.items())
    return tuple(sorted(rows, key=lambda each: list(RankRole).index(each.role)))
