"""Words what `--every` left unread: the window in which a difference began, and the coverage."""

from dataclasses import replace

from tracetui.comparison.ranks.origin_rank import Divergence
from tracetui.comparison.step.judgement import full_name
from tracetui.comparison.step.place import Place
from tracetui.comparison.verdict.result import Coverage
from tracetui.trace.records import Kind, Level

from ..summary import Finding
from ..words import count, module_words, ranks_words, span_words

_SEEN_IN = {
    Kind.LOSS: "the loss",
    Kind.INPUT: "an input of {module}",
    Kind.OUTPUT: "an output of {module}",
    Kind.STATE: "{tensor}",
    Kind.OPTIMIZER_STATE: "the optimizer's state for {tensor}",
    Kind.FINAL: "the final state of {tensor}",
    Kind.SAVE: "the saved {name}",
    Kind.MARK: "the mark {name}",
    Kind.GRADIENT: "the gradient of {tensor}",
    Kind.UPDATE: "the update of {tensor}",
}


def window_headline(place: Place) -> str:
    if place.earliest_step == place.step:
        return f"The runs diverge in step {place.step}."
    return f"The runs diverge between steps {place.earliest_step} and {place.step}."


def extent_words(coverage: Coverage, *, is_identical: bool) -> str:
    """What follows the span of steps in a sentence."""
    ranks = f" on {coverage.ranks:,} ranks" if coverage.ranks > 1 else ""
    read = coverage.steps - coverage.loss_only_steps
    moments = [f"in {read:,}"] if read else []
    moments += ["at the end"] if is_identical and coverage.ends_loss_only else []
    state = " and ".join(moments) or "in none"
    return f"{ranks}: the batch and the loss in each, and the state {state}"


def closer_words(coverage: Coverage) -> str:
    if coverage.level is Level.STEP or coverage.close_steps is None:
        return ""
    ranks = f" on {ranks_words(coverage.close_ranks)}" if coverage.close_ranks else ""
    modules = f" for {', '.join(coverage.close_modules)}" if coverage.close_modules else ""
    steps = count(coverage.close_steps.count, "step")
    return f" {coverage.level.label.capitalize()} level in {steps}{ranks}{modules}."


def with_window(finding: Finding, found: Divergence, world_size: int) -> Finding:
    if (earliest := found.earliest_step) is None:
        return finding
    step, record = found.diff.number, found.origin.pair.record
    unread = span_words(earliest, max(earliest, step - 1))
    if not found.is_unplaced:
        caveat = f"The state was not read in {unread}, where it may have differed already."
        return replace(finding, explanation=f"{finding.explanation} {caveat}")
    what = _SEEN_IN.get(record.kind, "{module}" if record.model else "{name}").format(
        tensor=full_name(record), name=record.name, module=module_words(record.model, record.module)
    )
    has_ranks = world_size > 1 and found.origin_ranks
    ranks = f" on {ranks_words(found.origin_ranks)}" if has_ranks else ""
    explanation = (
        f"It first shows in {what}{ranks}. Under --every, the gradients of {unread} were not "
        "compared, and the batches and the losses there are equal."
    )
    return replace(finding, explanation=explanation)
