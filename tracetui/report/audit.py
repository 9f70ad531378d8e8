"""An audit in words: a checklist for one run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracetui.diagnose.audit import audit, findings
from tracetui.diagnose.audit.findings import Audit, AuditFinding, Mitigation, Severity
from tracetui.diagnose.audit.survey import OpSite
from tracetui.job.traces import Trace
from tracetui.trace.metadata import Guarantee, Setting

from .causes.kernels import race_advice
from .causes.randomness import NAMES, SAVE_GENERATORS, SEEDING
from .causes.record_again import record_again
from .words import count, module_words

STEPS_TO_RECORD = 3
_GENERATORS = {key: name.replace("`", "") for key, name in NAMES.items()}
_MITIGATIONS = {
    Mitigation.NO_RACING_OP: ", but no op that is known to race was recorded.",
    Mitigation.CPU_ONLY: ". On the CPU that matters to a few indexing ops.",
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
    items = []
    for each in result.findings:
        item, ranks = ChecklistItem(each.severity, *_word(each, trace, result)), each.ranks
        more = f" and {len(ranks) - 4:,} more" if len(ranks) > 4 else ""
        where = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:4]))}{more}"
        items.append(item._replace(text=f"{item.text} (On {where}.)") if ranks else item)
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


def _word(finding: AuditFinding, trace: Trace, result: Audit) -> tuple[str, ...]:
    """The subject and the text, and then any fix and snippet."""
    name = finding.name
    match evidence := finding.evidence:
        case findings.SettingChecked(needs, value, since, mitigation):
            state = f"is {_spelled(value)}{'' if since is None else f' from step {since}'}"
            if finding.severity is Severity.OK:
                return name, f"{state}."
            if finding.severity is Severity.UNKNOWN:
                return name, f"is not in the trace, and should be {needs.wanted}."
            wanted = f", and should be {needs.wanted}. {needs.why}"
            return name, state + (_MITIGATIONS[mitigation] if mitigation else wanted), "", needs.fix
        case findings.SettingChanged(before, after, step):
            text = f"changed from {_spelled(before)} to {_spelled(after)} at step {step}."
            fix = "Every run must change it at that step, and a resumed run must set it again."
            return name, text, fix
        case findings.GeneratorUnseeded(is_certain):
            how = "was never" if is_certain else "the trace does not say whether it was"
            return (
                _GENERATORS[name],
                f"is drawn on in training, and {how} seeded.",
                "",
                SEEDING[name],
            )
        case findings.GeneratorsToSave(generators):
            names = ", ".join(_GENERATORS[each] for each in generators)
            text = f"must hold every generator that training draws on: {names}."
            return "The checkpoint", text, "", SAVE_GENERATORS
        case findings.OpRaced(site, calls, mismatches):
            share = f"{mismatches:,} of {count(calls, 'call')}"
            text = f"differed from its own replay in {share}, {_place([site])}."
            return name, text, *race_advice(name, evidence.hazard, evidence.mode)
        case findings.OpCanRace(sites, calls, hazard, mode):
            text = f"ran {count(calls, 'time')} {_place(sites)}. It {hazard.why}."
            return name, text, *race_advice(name, hazard, mode)
        case findings.NoOpCanRace():
            return "No op", "that is known to race was recorded."
        case findings.OpMadeDeterministic():
            return name, "ran under deterministic mode."
        case findings.ReplaysAgreed(calls):
            return "--replay", f"ran {count(calls, 'op call')} twice, with equal results."
        case findings.OpsNotReplayed(ops):
            names = ", ".join(ops[:5]) + (f" and {len(ops) - 5} more" if len(ops) > 5 else "")
            return "--replay", f"left some ops out. Not replayed in this run: {names}."
        case findings.OpsNotAudited(outside):
            which = f"outside {', '.join(outside)} " if outside else ""
            flags = [f"--level kernel --max-steps {STEPS_TO_RECORD}"]
            return (
                "The ops",
                f"{which}were not recorded, so one may race unseen.",
                "Record a few steps at kernel level, and audit those.",
                f"{record_again(trace.first_rank, 'ops.trace', flags)}\n"
                f"tracetui audit ops.trace --guarantee {result.guarantee.value}",
            )
        case findings.BlindSpot(caveat):
            return "Not seen:", f"{caveat}."
        case findings.RanksNotAudited(held, world_size):
            return "The trace", f"holds {held:,} of {world_size:,} ranks."
        case findings.TraceDamaged(damage):
            return "The trace", f"is not whole. {damage}"
    raise TypeError(f"The audit has no wording for {evidence.code}.")


def _spelled(value: Setting) -> str:
    return "unset" if value is None else str(value)


def _place(sites: Sequence[OpSite]) -> str:
    named = (module_words(each.model, each.module) for each in sites if each.module is not None)
    names, site = list(dict.fromkeys(named)), sites[0]
    more = f" and {count(len(names) - 2, 'more module')}" if len(names) > 2 else ""
    modules = f" of {', '.join(names[:2])}{more}" if names else ""
    return f"in the {site.phase.value} phase{modules}{f', at {site.source}' if site.source else ''}"
