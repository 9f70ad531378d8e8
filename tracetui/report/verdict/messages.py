"""The sentence and the meaning of every problem, note and waived difference."""

from dataclasses import asdict, fields, is_dataclass
from typing import NamedTuple

from tracetui.comparison.remarks import Remark, StepSpan
from tracetui.comparison.remarks import RemarkCode as Code
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.trace.metadata import Ending, LastPosition
from tracetui.trace.records import Kind, Record

from ..summary import Message
from ..words import after_step, count, ending_words, ranks_words, span_words, subject, type_words

MOST_NAMES_IN_DATA = 20


class _Wording(NamedTuple):
    meaning: str
    clause: str  # a template over `_fields`, which the headline can quote
    rest: str = ""


_WHAT_BOTH_HOLD = "; `--steps {window}` compares what both hold"
_AFTER_THE_LAST = "after the last step that both finished"
_NOT_COMPARED = "tensor {name}{like_others} could not be compared"
_SEEN = "{at} (seen at {steps})"

_PROBLEMS = {
    Code.UNUSABLE_FILE: _Wording("A file in the trace could not be opened.", "{side}: {detail}"),
    Code.RANK_MISSING: _Wording("Some ranks have no trace.", "{side} has no trace of {ranks}"),
    Code.DAMAGED: _Wording("A part of a file cannot be read.", "{run} is damaged", ": {damage}"),
    Code.CUT_SHORT: _Wording(
        "A file has no footer.",
        "{run} is cut short {after}",
        ": it was killed, or is still running",
    ),
    Code.RECORDING_FAILED: _Wording(
        "Training went on unrecorded.", "the recording of {run} stopped {after}", ": {detail}"
    ),
    Code.TENSORS_UNREAD: _Wording("Tensors that decide were not read.", "in {run}, {detail}"),
    Code.PERTURBED: _Wording(
        "Recording may have changed the run's bits.",
        "{run} may be perturbed by the recording: {detail}",
    ),
    Code.COLLECTIVE_MISMATCH: _Wording(
        "The ranks of one run launched different collectives.",
        "collectives do not match up in {side}, first at step {step}",
        ", at number {count} of ranks {detail}: {calls}",
    ),
    Code.WORLD_SIZES_DIFFER: _Wording(
        "The runs have different numbers of ranks.",
        "A ran on {a:rank} and B on {b}",
        "; `--guarantee reshard` compares the state that they start from",
    ),
    Code.NO_STEPS: _Wording("A run has no complete step.", "{run} {holds} no step{inside_window}"),
    Code.NO_SHARED_STEPS: _Wording(
        "The runs' steps do not overlap.", "no step is in both: {run_a} holds {a}, and {run_b} {b}"
    ),
    Code.LAST_STEPS_DIFFER: _Wording(
        "One run is longer.", "{run_a} ends at step {a} and {run_b} at step {b}", _WHAT_BOTH_HOLD
    ),
    Code.STEPS_NOT_COMPARED: _Wording(
        "Steps are missing or damaged.", "{count:step} of {run_a} or {run_b} could not be compared"
    ),
    Code.NO_SHARED_TENSORS: _Wording(
        "The runs share nothing that could have differed.", "{run} have no tensor in common"
    ),
    Code.FAILED_AFTER_LAST_STEP: _Wording(
        "A run raised or got a signal at its end.",
        "{run} {about} " + _AFTER_THE_LAST,
        _WHAT_BOTH_HOLD,
    ),
    Code.TRAINED_AFTER_LAST_STEP: _Wording(
        "One run ends with more backward passes.", "{run} went on training " + _AFTER_THE_LAST
    ),
    Code.CHANGED_AFTER_LAST_STEP: _Wording(
        "One run ends with a write to its state.", "{run} changed its state " + _AFTER_THE_LAST
    ),
    Code.UNREADABLE_BEFORE_ORIGIN: _Wording(
        "The runs may have diverged earlier.",
        "a step before this one could not be read, and may hold the origin",
    ),
    Code.MORE_PROBLEMS: _Wording("Further problems are not listed.", "{count:more problem}"),
    Code.START_UNREADABLE: _Wording(
        "Some ranks' starting state is lost.", "{side} has no readable starting state on {ranks}"
    ),
    Code.TENSOR_UNPAIRED: _Wording(
        "Only one run has a tensor.", _NOT_COMPARED, ": only {side} has a tensor of that name"
    ),
    Code.OPTIMIZER_STATE_UNPAIRED: _Wording(
        "Only one run has an optimizer's or a scaler's state.",
        _NOT_COMPARED,
        ": only one run has this state of an optimizer or a scaler",
    ),
    Code.SHARD_MISSING: _Wording(
        "A tensor's shards are not all there.",
        _NOT_COMPARED,
        ": a part of it is missing or was not read",
    ),
    Code.SHARDING_UNKNOWN: _Wording(
        "A tensor was sharded by hand.",
        _NOT_COMPARED,
        ": it differs between ranks, and is no DTensor that says how it is sharded",
    ),
}
_NOTES = {
    Code.NOT_REPLAYED: _Wording("--replay left out some ops.", "Not replayed in {side}: {names:5}"),
    Code.OTHER_ATTEMPTS: _Wording(
        "The job was restarted.", "{side} is attempt {attempt} of {count}; TRACE@N names another"
    ),
    Code.ENDING: _Wording(
        "A run ended by an exception, a signal or an exit code.", "{run} {about}"
    ),
    Code.LAST_POSITION: _Wording(
        "Where a run was when it broke off.", "{run} was last seen {about}"
    ),
    Code.FIRST_NAN: _Wording("Where a run's first NaN is.", "The first NaN of {run} is {about}"),
    Code.LASTING_NAN: _Wording(
        "A NaN that may not be the first.", "A NaN appears in {run} {about}"
    ),
    Code.NOT_SEEN: _Wording(
        "Only the results of something were seen.", "Not seen in {side}: {detail}"
    ),
    Code.UNUSED_STATE_DIFFERS: _Wording(
        "State differs that training does not depend on.",
        "State in {name}{like_other_tensors} differs, and training never read it" + _SEEN,
    ),
    Code.UNUSED_OP_DIFFERS: _Wording(
        "An op's result differs that training does not depend on.",
        "{name}{at} differs, and training did not depend on it (seen at {steps})",
    ),
    Code.KERNELS_DIFFER: _Wording(
        "An op gave equal results by different kernels.",
        "{name}{at} launched different kernels, with equal results (seen at {steps})",
    ),
    Code.BATCH_VALUE_DIFFERS: _Wording(
        "A Python value in a batch differs.",
        "{name}{at} differs, but is not a tensor (seen at {steps})",
    ),
    Code.EXTRA_OP: _Wording("Only one run ran an op.", "Only {side} ran {name}" + _SEEN),
    Code.EXTRA_CALL: _Wording(
        "Only one run called a module.", "Only {side} called {module}" + _SEEN
    ),
    Code.EXTRA_RECOMPUTATION: _Wording(
        "Only one run recomputed a module.", "Only {side} called {module} again in backward" + _SEEN
    ),
    Code.EXTRA_MODEL: _Wording(
        "Only one run has a model.",
        "Only {side} has the state of {name}, which was not compared" + _SEEN,
    ),
    Code.EXTRA_BATCH: _Wording("Only one run got a batch.", "Only {side} fetched a batch" + _SEEN),
    Code.EXTRA_BACKWARD: _Wording(
        "Only one run ran a backward pass.", "Only {side} ran a backward pass" + _SEEN
    ),
    Code.EXTRA_MARK: _Wording("Only one run set a mark.", "Only {side} marked {name}" + _SEEN),
    Code.EXTRA_COLLECTIVE: _Wording(
        "Only one run launched a collective.", "Only {side} launched {name}" + _SEEN
    ),
    Code.MORE_NOTES: _Wording("Further notes are not listed.", "{count:more note}: see the tree"),
    Code.WAIVED: _Wording("--ignore waived differences.", "{detail}: {names:3}, at {steps}"),
    Code.WAIVED_NOTHING: _Wording("--ignore matched nothing.", "{detail}: matched no difference"),
}
_WORDINGS = _PROBLEMS | _NOTES
MEANINGS = {code.value: wording.meaning for code, wording in _WORDINGS.items()}


def message(remark: Remark, result: ComparisonResult) -> Message:
    _, clause, rest = _WORDINGS[remark.code]
    is_problem = remark.code in _PROBLEMS
    template = clause[0].upper() + clause[1:] if is_problem else clause
    text = (template + rest).format_map(_fields(remark, result))
    # These are the reader's own sentences.
    stop = "" if remark.code is Code.UNUSABLE_FILE else "."
    return Message(remark.code.value, text + stop, _data(remark, is_problem=is_problem))


def short_form(problem: Remark, result: ComparisonResult) -> str:
    """The problem as a part of another sentence."""
    return _WORDINGS[problem.code].clause.format_map(_fields(problem, result)).rstrip(".")


def _data(remark: Remark, *, is_problem: bool) -> dict[str, object]:
    data: dict[str, object] = {}
    for name in (each.name for each in fields(remark) if each.name != "code"):
        value = getattr(remark, name)
        if isinstance(value, Record):
            value = {k: getattr(value, k) for k in ("kind", "phase", "name", "model", "module")}
        elif is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        if value not in (None, ()):
            data[name] = value
    if remark.names:
        data |= {"names": remark.names[:MOST_NAMES_IN_DATA]}
        data.setdefault("count", len(remark.names))
    if remark.calls:
        data["calls"] = [asdict(call) for call in remark.calls]
    if not is_problem:
        del data["blocks_identical"]
    return data


class _Number(int):
    """In a template, "{count:step}" gives "3 steps"."""

    def __format__(self, noun: str) -> str:
        return count(int(self), noun) if noun else str(int(self))


class _Names(tuple[str, ...]):
    """In a template, "{names:3}" gives "a, b, c and 2 more"."""

    def __format__(self, most: str) -> str:
        rest = len(self) - int(most)
        return ", ".join(self[: int(most)]) + (f" and {rest} more" if rest > 0 else "")


def _fields(remark: Remark, result: ComparisonResult) -> dict[str, object]:
    traces = {"A": result.a, "B": result.b or result.a}
    runs = {side: _run(side, trace.world_size, remark.ranks) for side, trace in traces.items()}
    name, detail, steps = next(iter(remark.names), None), remark.detail or "", remark.steps
    others, other_tensors = len(remark.names) - 1, (remark.count or 1) - 1
    return {
        "side": remark.side,
        "run": runs[remark.side] if remark.side else " and ".join(runs.values()),
        "holds": "holds" if remark.side else "hold",
        "run_a": runs["A"],
        "run_b": runs["B"],
        "attempt": traces[remark.side or "A"].attempt,
        "ranks": ranks_words(remark.ranks),
        "step": remark.step,
        "after": after_step(remark.step),
        "steps": _value(steps),
        "window": steps and f"{steps.first}:{steps.last + 1}",
        "inside_window": "" if result.window is None else " inside --steps",
        "count": _value(remark.count),
        "a": _value(remark.a),
        "b": _value(remark.b),
        "name": name,
        "module": name or "the model",
        "names": _Names(remark.names),
        "like_others": f", like {count(others, 'other')}," if others else "",
        "like_other_tensors": f", like {count(other_tensors, 'other tensor')},"
        if other_tensors
        else "",
        "at": f" at {remark.source}" if remark.source else "",
        "detail": detail,
        "damage": detail[:1].lower() + detail[1:].rstrip("."),
        "about": _about(remark),
        "calls": _calls(remark),
    }


def _run(side: str, world_size: int, ranks: tuple[int, ...]) -> str:
    if world_size == 1 or not ranks:
        return side
    return f"{side} ({'every rank' if len(ranks) == world_size else ranks_words(ranks)})"


def _value(value: int | StepSpan | None) -> object:
    if isinstance(value, StepSpan):
        return span_words(value.first, value.last, value.count)
    return None if value is None else _Number(value)


def _about(remark: Remark) -> str:
    about = remark.about
    if isinstance(about, Ending):
        return ending_words(about)
    if isinstance(about, LastPosition):
        inside = f", in {about.module}" if about.module else ""
        launched = f"; its last collective was {about.collective}" if about.collective else ""
        launched += f" {about.number}" if launched and about.number is not None else ""
        launched += f" of ranks {about.group}" if launched and about.group else ""
        return f"in step {about.step}, {about.phase.value}{inside}{launched}"
    if about is None:
        return ""
    inside = f" in {about.module}" if about.kind is Kind.OP and about.module else ""
    at = f", at {about.source}" if about.source else ""
    tensor = f"{remark.names[0]} of {subject(about)}"
    return f"at step {remark.step}, {about.phase.value}: {tensor}{inside}{at}"


def _calls(remark: Remark) -> str:
    parts = []
    for call in remark.calls[:4]:
        tensors = ", ".join(type_words(*tensor) for tensor in call.tensors)
        of, at = f" of {tensors}" if tensors else "", f" at {call.source}" if call.source else ""
        parts.append(f"{ranks_words(call.ranks)} launched {call.name}{of}{at}")
    return "; ".join(parts + ([f"{ranks_words(remark.ranks)} never did"] if remark.ranks else []))
