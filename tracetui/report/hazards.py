"""The ops that can race, in words: how each does, when, and what to do about it."""

from typing import NamedTuple

from tracetui.diagnose.hazards import DeterminismLevel, Hazard, Remedy, hazards_for

from .guarantees import STRICT_MODE


class HazardWords(NamedTuple):
    how: str  # follows the op's name in a sentence
    when: str = ""  # the hazard's `applies`, for the manual
    instead: str = ""  # a way out other than deterministic mode, as a clause
    snippet: str = ""  # for that way out


_ATOMICS = "adds with atomics, in no fixed order"
_MAYBE_ATOMICS = "may add with atomics, in no fixed order"
_LAST_WINS = "lets any writer win where indices repeat"
_UNIQUE = "make the indices unique"
_ON_CPU = "run this op on the CPU"
_ONE_ROW = "in floating point, over a tensor that is in effect 1-D"
_ONE_THREAD = "use one thread", "torch.set_num_threads(1)"

HAZARDS = {
    "cpu-indexed-add": HazardWords(
        "adds from several threads in no fixed order",
        "accumulating float32, from 32,768 elements, on 2 or more threads",
        *_ONE_THREAD,
    ),
    "cpu-index-put": HazardWords(_LAST_WINS, "over 3,000 elements, on 2 or more threads", _UNIQUE),
    "cpu-put": HazardWords(_LAST_WINS, "over 3,000 elements, on 2 or more threads", _UNIQUE),
    "cpu-index-copy": HazardWords(
        _LAST_WINS, "over 32,768 elements, on 2 or more threads", _UNIQUE
    ),
    "cpu-unpool": HazardWords(
        _LAST_WINS, "on 2 or more threads", "pool with windows that do not overlap"
    ),
    "cpu-lstsq": HazardWords(
        "varies from call to call, even on one thread",
        "with the default driver, gelsy",
        "choose another driver",
        'torch.linalg.lstsq(A, B, driver="gelsd")',
    ),
    "cpu-compiled": HazardWords(
        _MAYBE_ATOMICS, "compiled by Inductor, on 2 or more threads", *_ONE_THREAD
    ),
    "compiled": HazardWords(_MAYBE_ATOMICS, "compiled by Inductor"),
    "index-add": HazardWords(_ATOMICS, "in floating point"),
    "scatter-add": HazardWords(_ATOMICS, "in floating point"),
    "scatter-sum": HazardWords(_ATOMICS, "for a floating-point sum or mean"),
    "scatter-product": HazardWords(
        "reduces with atomics, in no fixed order", "for a floating-point product or mean", _ON_CPU
    ),
    "indexed-write": HazardWords(_LAST_WINS, "writing a tensor by index", _UNIQUE),
    "put": HazardWords("writes in no fixed order", instead="use index_put"),
    "embedding": HazardWords(_ATOMICS, "when it takes its atomic kernel"),
    "embedding-bag": HazardWords(_ATOMICS, "with mode='max'", "use another mode"),
    "attention": HazardWords(
        "splits the keys and adds their gradients in no fixed order",
        instead="use the math backend, with `sdpa_kernel(SDPBackend.MATH)`",
    ),
    "library-attention": HazardWords(
        _ATOMICS,
        "outside ATen, unless it is asked to be deterministic",
        "pass that library's `deterministic=True`",
    ),
    "convolution": HazardWords(
        "may take a cuDNN algorithm that adds with atomics",
        "unless cudnn.deterministic is set",
        "restrict cuDNN alone",
        "torch.backends.cudnn.deterministic = True",
    ),
    "pad-or-resize": HazardWords(_ATOMICS),
    "pooling": HazardWords(_ATOMICS, instead="use AvgPool2d, MaxPool2d or mean()"),
    "interpolation": HazardWords(_ATOMICS, instead="interpolate with mode='nearest'"),
    "reflection-pad": HazardWords(_ATOMICS, instead="pad with flip() and cat()"),
    "grid-or-ctc": HazardWords(_ATOMICS, instead=_ON_CPU),
    "nll-loss": HazardWords(
        _ATOMICS, "for a sum or mean", "pass reduction='none', and take the mean yourself"
    ),
    "histc": HazardWords("adds in no fixed order", "in floating point", _ON_CPU),
    "cumsum": HazardWords("adds in no fixed order", _ONE_ROW),
    "cumprod": HazardWords("combines its blocks in no fixed order", _ONE_ROW, _ON_CPU),
    "topk": HazardWords(
        "picks any of equal values",
        "from torch 2.13 with CuTeDSL, in float32, for k a power of two from 64 to 1,024",
    ),
    "sparse-bmm": HazardWords(
        "takes a cuSPARSE algorithm that adds in no fixed order", "with a sparse operand"
    ),
    "bincount": HazardWords(_ATOMICS, "with weights", "use index_add under deterministic mode"),
    "median": HazardWords(
        "returns the index of any one of equal values", "along a dimension", "use a stable sort"
    ),
}


def race_advice(op: str, row: Hazard | None, mode: DeterminismLevel) -> tuple[str, str]:
    """The fix for an op that races, in words and as code."""
    repro = "tracetui repro TRACE -o repro"
    if row is None:
        if mode is DeterminismLevel.ON:
            return "It ran under deterministic mode: replace the op, or suspect the device.", repro
        if not op.startswith("aten.") and not hazards_for(op):
            return "Deterministic mode may not reach this kernel: look for atomics in it.", repro
        return "Turn on deterministic mode before training.", STRICT_MODE
    _, _, instead, code = HAZARDS[row.id]
    if row.remedy in (Remedy.RAISES, Remedy.NONE):
        reach = "only raises here" if row.remedy is Remedy.RAISES else "does not reach this op"
        return (f"Deterministic mode {reach}: {instead}.", code or f"# {instead}")
    other = f" Or {instead}." if instead else ""
    how = "without `warn_only`" if mode is DeterminismLevel.WARN_ONLY else "before training"
    snippet = f"{STRICT_MODE}\n# or: {code}" if code else STRICT_MODE
    return f"Turn on deterministic mode {how}.{other}", snippet
