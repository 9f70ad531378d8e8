"""The sentence of every problem, note and waived difference."""

from dataclasses import asdict, replace

from tracetui.comparison.result import Remark, StepSpan
from tracetui.comparison.result import RemarkCode as Code
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.trace.metadata import Ending, LastPosition
from tracetui.trace.records import Kind, Record

from ..prefixes import shared_prefix, without
from ..summary import Message
from ..words import (
    after_step,
    count,
    ending_words,
    first_names,
    ranks_words,
    span_words,
    subject,
    type_words,
)

MOST_NAMES_IN_DATA = 20

# Templates over `_fields`. A headline can quote a problem, and leaves out its `_ELABORATIONS`.
_NOT_COMPARED = "tensor {name}{like_others} could not be compared"
_WHAT_BOTH_HOLD = "; `--steps {window}` compares what both hold"
_MARK_IT = "; record what they yield with `run.mark()`"
_RECORD_AGAIN = "; record {side} again with this one"
_PROBLEMS = {
    Code.UNUSABLE_FILE: "{side}: {detail}",
    Code.RANK_MISSING: "{side} has no trace of {ranks}",
    Code.DAMAGED: "{run} is damaged",
    Code.CUT_SHORT: "{run} is cut short {after}",
    Code.RECORDING_FAILED: "the recording of {run} stopped {after}",
    Code.TENSORS_UNREAD: "in {run}, {detail}",
    Code.PERTURBED: "{run} may be perturbed by the recording: {detail}",
    Code.COLLECTIVE_MISMATCH: "collectives do not match up in {side}, first at step {step}",
    Code.WORLD_SIZES_DIFFER: "A ran on {a:rank} and B on {b}",
    Code.TRAININGS_DIFFER: "A holds {a:training} and B {b}",
    Code.NO_STEPS: "{run} {holds} no step{inside_window}",
    Code.NO_SHARED_STEPS: "no step is in both: {run_a} holds {a}, and {run_b} {b}",
    Code.LAST_STEPS_DIFFER: "{run_a} ends at step {a} and {run_b} at step {b}",
    Code.STEPS_NOT_COMPARED: "{count:step} of {run_a} or {run_b} could not be compared",
    Code.STATE_NOT_COMPARED: "--every left no state to compare from step {step} on",
    Code.NO_SHARED_TENSORS: "{run} have no tensor in common",
    Code.WEIGHTS_UNREAD: "trained weights were not read in {run} ({three_names})",
    Code.WEIGHTS_UNPAIRED: "only {side} has the trained {weights} {three_names}",
    Code.NO_TRAINED_WEIGHTS: "the runs compute gradients, and no weight was seen to be trained",
    Code.OUTPUTS_NOT_COMPARED: "the outputs of {three_names} were not compared",
    Code.WEIGHTS_NOT_RECORDED: (
        "the release that recorded {side} did not read the {weights} {three_names} at each update"
    ),
    Code.OUTPUTS_NOT_RECORDED: (
        "the release that recorded {side} did not read the outputs of {three_names}"
    ),
    Code.LAST_SAVES_DIFFER: (
        "{detail} was last saved{at} after {a:update} in A, and after {b} in B"
    ),
    Code.FINAL_NUMBERS_DIFFER: "the runs end with other values in {three_names}",
    Code.NOTHING_COMPARED: "no trained weight and no output was compared",
    Code.FAILED_AFTER_LAST_STEP: "{run} {about} {after_last}",
    Code.TRAINED_AFTER_LAST_STEP: "{run} went on training {after_last}",
    Code.CHANGED_AFTER_LAST_STEP: "{run} changed its state {after_last}",
    Code.UNREADABLE_BEFORE_ORIGIN: (
        "a step before this one could not be read, and may hold the origin"
    ),
    Code.MORE_PROBLEMS: "{count:more problem}",
    Code.START_UNREADABLE: "{side} has no readable starting state on {ranks}",
    Code.TENSOR_UNPAIRED: _NOT_COMPARED,
    Code.OPTIMIZER_STATE_UNPAIRED: _NOT_COMPARED,
    Code.SHARD_MISSING: _NOT_COMPARED,
    Code.SHARDING_UNKNOWN: _NOT_COMPARED,
}
_ELABORATIONS = {
    Code.DAMAGED: ": {damage}",
    Code.CUT_SHORT: ": it was killed, or is still running",
    Code.RECORDING_FAILED: ": {detail}",
    Code.COLLECTIVE_MISMATCH: ", at number {count} of ranks {detail}: {calls}",
    Code.WORLD_SIZES_DIFFER: "; `--guarantee reshard` compares the state that they start from",
    Code.TRAININGS_DIFFER: "; TRACE@N names one of them alone",
    Code.LAST_STEPS_DIFFER: _WHAT_BOTH_HOLD,
    Code.STATE_NOT_COMPARED: "; end `--steps` just after a step whose state both runs read",
    Code.FAILED_AFTER_LAST_STEP: _WHAT_BOTH_HOLD,
    Code.WEIGHTS_UNREAD: ": their memory was freed, or an empty tensor stands in for each",
    Code.WEIGHTS_NOT_RECORDED: _RECORD_AGAIN,
    Code.OUTPUTS_NOT_RECORDED: _RECORD_AGAIN,
    Code.LAST_SAVES_DIFFER: (
        ", so the runs leave other files. If it is saved by the clock, pass its name to `--ignore`"
    ),
    Code.FINAL_NUMBERS_DIFFER: (
        ", of a module that is never called. If that is a timer, pass its name to `--ignore`"
    ),
    Code.NO_TRAINED_WEIGHTS: _MARK_IT,
    Code.NOTHING_COMPARED: _MARK_IT,
    Code.TENSOR_UNPAIRED: ": only {side} has a tensor of that name",
    Code.OPTIMIZER_STATE_UNPAIRED: ": only one run has this state of an optimizer or a scaler",
    Code.SHARD_MISSING: ": a part of it is missing or was not read",
    Code.SHARDING_UNKNOWN: (
        ": it differs between ranks, and is no DTensor that says how it is sharded"
    ),
}
_NOTES = {
    Code.NOT_REPLAYED: "Not replayed in {side}: {five_names}",
    Code.OTHER_ATTEMPTS: (
        "{side} is attempt or training {attempt} of {count}; TRACE@N names another"
    ),
    Code.SAME_TRACE: "A and B are the same trace, or copies of it: it was compared with itself",
    Code.TRAINING_NOT_RECORDED: (
        "Training {count} was not compared: the release that recorded {side} left such runs out"
    ),
    Code.TRAINING_LEFT_OUT: (
        "Training {count} was not compared: --steps or the guarantee leaves it out"
    ),
    Code.ENDING: "{run} {about}",
    Code.LAST_POSITION: "{run} was last seen {about}",
    Code.FIRST_NAN: "The first NaN of {run} is {about}",
    Code.LASTING_NAN: "A NaN appears in {run} {about}",
    Code.CHANGED_BY_EXPERIMENT: "{side} is an experiment of `hunt`, changed by {detail}",
    Code.NOT_SEEN: "Not seen in {side}: {detail}",
    Code.UNUSED_STATE_DIFFERS: (
        "State in {name}{like_other_tensors} differs, and nothing compared depends on it{at}{seen}"
    ),
    Code.UNUSED_OP_DIFFERS: "{name}{at} differs, and training did not depend on it{seen}",
    Code.KERNELS_DIFFER: "{name}{at} launched different kernels, with equal results{seen}",
    Code.BATCH_VALUE_DIFFERS: "{name}{at} differs, but is not a tensor{seen}",
    Code.UNUSED_FIELD_DIFFERS: "{name}{at} differs, and was not seen to feed the result{seen}",
    Code.UNUSED_CALL_DIFFERS: (
        "The call of {module}{at} differs in {detail}, which was not seen to feed the result{seen}"
    ),
    Code.RENAMED: "B's {detail} is A's {name}, by its weights{and_more_modules}",
    Code.RENAMED_BY_PLACE: (
        "B's {detail} is taken for A's {name}, a guess from its place and shapes{and_more_modules}"
    ),
    Code.EXTRA_OP: "Only {side} ran {name}{at}{seen}",
    Code.EXTRA_CALL: "Only {side} called {module}{at}{seen}",
    Code.EXTRA_RECOMPUTATION: "Only {side} called {module} again in backward{at}{seen}",
    Code.EXTRA_MODEL: "Only {side} has the state of {name}, which was not compared{at}{seen}",
    Code.EXTRA_BATCH: "Only {side} fetched a batch{at}{seen}",
    Code.EXTRA_BACKWARD: "Only {side} ran a backward pass{at}{seen}",
    Code.EXTRA_MARK: "Only {side} marked {name}{at}{seen}",
    Code.EXTRA_FINAL_STATE: "Only {side} has the final state of {name}, which was not compared",
    Code.EXTRA_SAVE: "Only {side} saved some tensors{at}, which were not compared{seen}",
    Code.SAVED_VALUE_DIFFERS: "The saved {name}{at} differs, but is not a tensor{seen}",
    Code.YIELDS_NOT_RECORDED: (
        "{side} was recorded without final states and saves, so those were not compared"
    ),
    Code.GRADIENTS_NOT_COMPARED: (
        "The release that recorded {side} read shards without their places, so the weights' "
        "gradients and the optimizer's state were not compared"
    ),
    Code.EXTRA_COLLECTIVE: "Only {side} launched {name}{at}{seen}",
    Code.WAIVED: "{detail}: {three_names}, at {steps}",
    Code.WAIVED_NOTHING: "{detail}: matched no difference",
}


def message(remark: Remark, result: ComparisonResult) -> Message:
    clause = _PROBLEMS.get(remark.code, "")
    template = clause[:1].upper() + clause[1:] + _ELABORATIONS.get(remark.code, "")
    text = (template or _NOTES[remark.code]).format_map(_fields(remark, result))
    # These are the reader's own sentences.
    stop = "" if remark.code is Code.UNUSABLE_FILE else "."
    return Message(remark.code.value, text + _alike(remark) + stop, _data(remark))


def _alike(note: Remark) -> str:
    """The notes that were folded into this one."""
    if not note.alike:
        return ""
    if others := note.names[1:]:
        return f"; likewise {without(shared_prefix(note.names), first_names(others, 2))}"
    return f"; likewise in {count(note.alike, 'more place')}"


def short_form(problem: Remark, result: ComparisonResult) -> str:
    """The problem as a part of another sentence."""
    return _PROBLEMS[problem.code].format_map(_fields(problem, result)).rstrip(".")


def _data(remark: Remark) -> dict[str, object]:
    """The fields that are set, as plain values."""
    about, names = remark.about, remark.names
    data = asdict(replace(remark, names=names[:MOST_NAMES_IN_DATA]))
    if isinstance(about, Record):
        data["about"] = {k: getattr(about, k) for k in ("kind", "phase", "name", "model", "module")}
    if names and remark.count is None:
        data["count"] = len(names)
    left_out = ("code",) if remark.code in _PROBLEMS else ("code", "blocks_identical")
    return {k: value for k, value in data.items() if k not in left_out and value not in (None, ())}


class _Number(int):
    """In a template, "{count:step}" gives "3 steps"."""

    def __format__(self, noun: str) -> str:
        return count(int(self), noun) if noun else str(int(self))


def _fields(remark: Remark, result: ComparisonResult) -> dict[str, object]:
    traces = {"A": result.a, "B": result.b or result.a}
    runs = {side: side for side in traces}
    for side, trace in traces.items():
        if remark.ranks and trace.world_size > 1:
            is_all = len(remark.ranks) == trace.world_size
            runs[side] += f" ({'every rank' if is_all else ranks_words(remark.ranks)})"
    name, detail, steps = next(iter(remark.names), None), remark.detail or "", remark.steps
    others, more = len(remark.names) - 1, (remark.count or 1) - 1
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
        "weights": "weights" if others else "weight",
        "module": name or "the model",
        "three_names": first_names(remark.names, 3),
        "five_names": first_names(remark.names, 5),
        "seen": f" (seen at {_value(steps)})",
        "after_last": "after the last step that both finished",
        "like_others": f", like {count(others, 'other')}," if others else "",
        "like_other_tensors": f", like {count(more, 'other tensor')}," if more else "",
        "and_more_modules": f"; so for {count(more, 'more module')}" if more else "",
        "at": f" at {remark.source}" if remark.source else "",
        "detail": detail,
        "damage": detail[:1].lower() + detail[1:].rstrip("."),
        "about": _about(remark),
        "calls": _calls(remark),
    }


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
