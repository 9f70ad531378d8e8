"""An audit in words: a checklist for one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracetui.diagnose.audit import Audit, Severity, audit
from tracetui.diagnose.audit.survey import OpSite
from tracetui.job.traces import Trace
from tracetui.trace.metadata import Guarantee

from .causes import record_again
from .causes.inputs import SAVE_GENERATORS
from .causes.templates import Wording, WordingTable, fill, first_few
from .export import model
from .export.model import Field, Phrase, Section, paragraph
from .guarantees import PROMISES
from .lines import Tone
from .words import count, module_words

STEPS_TO_RECORD = 3
_GENERATORS = {"torch": "torch's generator", "python": "Python's random", "numpy": "numpy.random"}
# A text follows its subject, which is the finding's name unless it is here.
_SUBJECTS = {
    "generators-to-save": "The checkpoint",
    "no-op-can-race": "No op",
    "replays-agreed": "--replay",
    "ops-not-replayed": "--replay",
    "ops-not-audited": "The ops",
    "blind-spot": "Not seen:",
    "ranks-not-audited": "The trace",
    "trace-damaged": "The trace",
}
WORDING: WordingTable = {
    "setting-checked": Wording("is {value:setting}", snippet="{requirement:fix}"),
    ("setting-checked", "is_late"): Wording("is set too late, as {value}"),
    ("setting-checked", "since"): Wording("{text} from step {since}"),
    ("setting-checked", "is_met"): Wording("{text}.", snippet=""),
    ("setting-checked", "is_unmet"): Wording(
        "{text}, and should be {requirement:wanted}. {requirement:why}"
    ),
    ("setting-checked", "is_no_op_racing"): Wording(
        "{text}, but no op that is known to race was recorded."
    ),
    ("setting-checked", "is_on_cpu"): Wording(
        "{text}. On the CPU that matters to a few indexing ops."
    ),
    "setting-unknown": Wording("is not in the trace, and should be {requirement:wanted}."),
    "setting-changed": Wording(
        "changed from {before:setting} to {after:setting} at step {step}.",
        "Every run must change it at that step, and a resumed run must set it again.",
    ),
    "generator-unseeded": Wording(
        "is drawn on in training, and was never seeded.", snippet="{generator:seeding}"
    ),
    "seeding-unknown": Wording(
        "is drawn on in training, and the trace does not say whether it was seeded.",
        snippet="{generator:seeding}",
    ),
    "generators-to-save": Wording(
        "must hold every generator that training draws on: {names}.", snippet=SAVE_GENERATORS
    ),
    "op-raced": Wording(
        "differed from its own replay in {mismatches:,} of {calls:calls}, {place}.",
        "{race[0]}",
        "{race[1]}",
    ),
    "op-can-race": Wording(
        "ran {calls:times} {place}. It {hazard:races}.", "{race[0]}", "{race[1]}"
    ),
    "no-op-can-race": Wording("that is known to race was recorded."),
    "op-made-deterministic": Wording("ran under deterministic mode."),
    "replays-agreed": Wording("ran {calls:op_calls} twice, with equal results."),
    "ops-not-replayed": Wording("left some ops out. Not replayed in this run: {ops:five}."),
    "ops-not-audited": Wording(
        "were not recorded, so one may race unseen.",
        "Record a few steps at kernel level, and audit those.",
        "{record_ops}\ntracetui audit ops.trace --guarantee {guarantee}",
    ),
    ("ops-not-audited", "outside"): Wording("outside {outside} {text}"),
    "blind-spot": Wording("{caveat}."),
    "ranks-not-audited": Wording("holds {held:,} of {world_size:,} ranks."),
    "trace-damaged": Wording("is not whole. {damage}"),
}


class ChecklistItem(NamedTuple):
    mark: Severity
    subject: str  # a setting's key, or an op
    text: str  # follows the subject in a sentence
    fix: str = ""
    snippet: str = ""


@dataclass(frozen=True)
class Checklist:
    guarantee: Guarantee
    headline: str
    items: tuple[ChecklistItem, ...]
    covered: str  # what was read, in a sentence

    @property
    def risks(self) -> tuple[ChecklistItem, ...]:
        return tuple(item for item in self.items if item.mark is Severity.RISK)

    @property
    def at_risk(self) -> bool:
        return bool(self.risks)


def audit_checklist(trace: Trace, guarantee: Guarantee | None = None) -> Checklist:
    result = audit(trace, guarantee)
    flags = [f"--level kernel --max-steps {STEPS_TO_RECORD}"]
    items = []
    for each in result.findings:
        data: Mapping[str, Any] = each.evidence.data
        text, fix, snippet = fill(
            WORDING,
            each.evidence,
            guarantee=result.guarantee.value,
            record_ops=record_again(trace.first_rank, "ops.trace", flags),
            names=tuple(_GENERATORS[name] for name in data.get("generators", ())),
            place=_place(data["sites"]) if "sites" in data else None,
        )
        if each.ranks:
            text += f" (On rank{'s' * (len(each.ranks) > 1)} {first_few(each.ranks, 4)}.)"
        subject = _SUBJECTS.get(each.evidence.code) or _GENERATORS.get(each.name, each.name)
        items.append(ChecklistItem(each.severity, subject, text, fix, snippet))
    return Checklist(result.guarantee, _headline(result), tuple(items), _covered(result, trace))


def _headline(result: Audit) -> str:
    risks = sum(each.severity is Severity.RISK for each in result.findings)
    name = f"the {result.guarantee.value} guarantee"
    if risks:
        return f"{count(risks, 'finding')} put{'s' * (risks == 1)} {name} at risk."
    if result.lacks_ops:
        return f"No setting breaks {name}, but the ops were not recorded. This is no proof."
    return f"Nothing found breaks {name}. Only comparing two runs proves it."


def _covered(result: Audit, trace: Trace) -> str:
    read, with_ops, skipped = result.steps_read, result.steps_with_ops, result.steps_skipped
    some = f"{read:,} evenly spaced steps of {read + skipped:,}"
    steps = some if skipped else count(read, "step")
    ranks = f" on {len(trace.ranks):,} ranks" if len(trace.ranks) > 1 else ""
    return f"{steps}{ranks}, {f'{with_ops:,}' if with_ops else 'none'} of them with ops."


def _place(sites: Sequence[OpSite]) -> str:
    named = (module_words(each.model, each.module) for each in sites if each.module is not None)
    names, site = list(dict.fromkeys(named)), sites[0]
    more = f" and {count(len(names) - 2, 'more module')}" if len(names) > 2 else ""
    modules = f" of {', '.join(names[:2])}{more}" if names else ""
    return f"in the {site.phase.value} phase{modules}{f', at {site.source}' if site.source else ''}"


def audit_document(result: Checklist) -> model.Document:
    promise = PROMISES[result.guarantee]
    with_fix = [_item(item) for item in result.items if item.fix or item.snippet]
    others = [_item(item) for item in result.items if not (item.fix or item.snippet)]
    scope = [
        Field("Promise", [paragraph(promise.claim)]),
        Field("Up to you", [paragraph(f"It also needs {'; '.join(promise.needs)}.")]),
        Field("Read", [paragraph(result.covered)]),
    ]
    verdict, tone = ("at risk", Tone.BAD) if result.at_risk else ("clear", Tone.GOOD)
    blocks: list[model.Block] = [*with_fix, Section("", others), Section("", scope)]
    return model.Document(verdict, tone, Phrase(result.headline), blocks)


def _item(item: ChecklistItem) -> Field:
    sentence = paragraph(f"{item.subject} {item.text} {item.fix}")
    return Field(item.mark.value, [sentence, model.CodeBlock(item.snippet.splitlines())])
