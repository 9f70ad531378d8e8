"""Words how many weights and outputs a verdict rests on, and what it leaves out."""

from tracetui.comparison.result import Omission, OmissionReason, TensorCoverage

from ..words import count, first_names

_OMISSIONS = {
    OmissionReason.UNREAD: "{weights} not read{in_side}",
    OmissionReason.UNPAIRED: "{weights} that only {side} has",
    OmissionReason.NOT_RECORDED: "{weights} that {side}'s older format cannot hold",
    OmissionReason.NO_OUTPUT: "the outputs of {modules}",
    OmissionReason.NO_COPY: "{weights} with no copy on another rank",
}


def tensors_words(coverage: TensorCoverage, *, with_outputs: bool = False) -> str:
    """Sentences. By default the outputs are named only where no training stands for them."""
    parts = []
    if coverage.weights:
        parts.append(f"{count(coverage.weights, 'weight')} ({count(coverage.elements, 'element')})")
    if coverage.outputs and (with_outputs or not coverage.trained_weights):
        elements = count(coverage.output_elements, "element")
        parts.append(f"{count(coverage.outputs, 'output')} ({elements})")
    compared = " and ".join(parts) or "No weight and no output"
    omitted = "; ".join(map(_omission_words, coverage.not_compared))
    return f"{compared}." + (f" Not compared: {omitted}." if omitted else "")


def _omission_words(omission: Omission) -> str:
    number, side = len(omission.names), omission.side
    what = _OMISSIONS[omission.reason].format(
        weights=count(number, "weight"),
        modules=count(number, "module"),
        side=side,
        in_side=f" in {side}" if side else "",
    )
    return f"{what} ({first_names(omission.names, 3)})"
