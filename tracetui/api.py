"""The public Python API, which users import from `tracetui` itself.

The typed dicts describe the JSON summary, as docs/reference/interface.md does field by field.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, cast

from tracetui.comparison.equivalence.maps import checked_map
from tracetui.comparison.result import Verdict
from tracetui.job.traces import open_trace
from tracetui.report import export
from tracetui.report.comparison import Comparison
from tracetui.trace.metadata import checked_guarantee
from tracetui.trace.selections import window_of

GuaranteeName = Literal["rerun", "resume", "cluster", "reshard", "equivalent"]
Setting = str | int | float | bool | None


class MessageJson(TypedDict):
    code: str  # stable, unlike the text
    text: str
    data: dict[str, Any]


class CheckpointJson(TypedDict):
    name: Literal["guarantee", "fingerprint", "step", "layer", "kernel"]
    outcome: Literal["passed", "failed", "not examined"]
    detail: str


class DifferenceJson(TypedDict):
    tensor: str
    dtype: str
    shape: list[int]
    elements: int
    differing: int
    box: list[list[int]]
    first_index: list[int]
    most_ulps: int | None
    median_ulps: int | None
    values: list[str]
    bits: list[str]


class SideStatsJson(TypedDict):
    digest: str
    stats: str


class TensorStatsJson(TypedDict):
    tensor: str
    output: bool
    a: SideStatsJson | None
    b: SideStatsJson | None


class SizeJson(TypedDict):
    tensor: str
    relative_error: float | str  # "inf" beside a NaN
    largest_error: float | str
    least_largest_error: float | str
    exact: bool


class FindingJson(TypedDict):
    step: int
    rank: int | None
    phase: Literal["init", "data", "forward", "backward", "reduce", "optimizer"] | None
    model: str | None
    module: str | None
    tensor: str | None
    op: str | None
    kernels: list[str]
    source: str | None
    inputs_match: bool | None
    healed: bool
    earliest_step: int | None
    explanation: str
    distance: float | str | None  # "inf" beside a NaN
    floor: float | None
    scale: float | None
    difference: DifferenceJson | None
    size: SizeJson | None
    stats: list[TensorStatsJson]


class UnstableJson(FindingJson):
    side: Literal["A", "B"]
    calls: int
    mismatches: int


class ProofJson(TypedDict):
    text: str
    changes: list[MessageJson]
    ruled_out: list[MessageJson]
    pairs: int
    steps: int
    traces: list[str]


class CauseJson(TypedDict):
    kind: Literal[
        "data",
        "rng",
        "init",
        "state",
        "config",
        "nondeterministic-op",
        "corruption",
        "control-flow",
        "collective",
        "unknown",
    ]
    confidence: Literal["shown", "likely", "none"]
    evidence: str
    fix: str
    snippet: str | None
    rule: str
    evidence_details: list[MessageJson]
    other_rules: list[str]
    intended_change: Literal["world-size", "compile", "precision", "backend", "batch-split"] | None
    proof: ProofJson | None


class SettingDifferenceJson(TypedDict):
    key: str
    a: Setting
    b: Setting
    relevance: Literal["changes-bits", "may-change-bits", "harmless"]


class RanksJson(TypedDict):
    ranks: list[int]
    role: Literal["origin", "received", "equal", "lagging", "missing"]
    hosts: list[str]
    text: str


class TrainingJson(TypedDict):
    number: int
    program: str
    a: str | None
    b: str | None
    verdict: str | None  # as the summary's; None if this training was not compared
    steps: int
    step: int | None
    coverage: "CoverageJson | None"


class ComparedJson(TypedDict):
    steps: int
    ranks: int
    level: Literal["step", "layer", "kernel"]
    first_step: int | None
    last_step: int | None
    offset: int
    loss_only_steps: int


class RunJson(TypedDict):
    path: str
    torch: str | None
    python: str | None
    processor: str | None
    commit: str | None
    has_changes: bool | None


class LossJson(TypedDict):
    step: int
    rank: int | None
    a: float | str | None  # "nan", "inf" or "-inf"
    b: float | str | None


class NotComparedJson(TypedDict):
    reason: Literal["unread", "unpaired", "not-recorded", "no-output", "no-copy"]
    side: Literal["A", "B"] | None
    blocks_identical: bool
    count: int
    names: list[str]


class CoverageJson(TypedDict):
    weights: int
    elements: int
    trained_weights: int
    outputs: int
    output_elements: int
    complete: bool
    not_compared: list[NotComparedJson]


class MeasurementJson(TypedDict):
    step: int
    phase: str
    quantity: str
    model: str | None
    module: str | None
    tensor: str
    distance: float | str
    floor: float | None
    scale: float | None
    grade: Literal["within", "near", "beyond", "unjudged"]
    decides: bool
    dismissed: bool


class SensitivityJson(TypedDict):
    quantity: str
    typical: float
    worst: float
    worst_name: str


class NoiseJson(TypedDict):
    side: Literal["A", "B"]
    path: str


class EquivalenceJson(TypedDict):
    pattern: str | None
    deciding: MeasurementJson | None
    sensitivity: list[SensitivityJson]
    precision: str | None
    matched_parameters: int
    noise: list[NoiseJson]
    measurements: list[MeasurementJson]


class GenerationJson(TypedDict):
    call: int | None
    token: int | None
    equal_calls: int
    origin_call: int | None
    origin_pass: int | None


class Summary(TypedDict):
    schema: int
    verdict: Literal["identical", "equivalent", "diverged", "inconclusive"]
    headline: str
    guarantee: GuaranteeName
    checkpoints: list[CheckpointJson]
    first: FindingJson | None
    lasting: FindingJson | None
    cause: CauseJson | None
    unstable: list[UnstableJson]
    fingerprint: list[SettingDifferenceJson]
    ranks: list[RanksJson]
    spread: str | None
    compared: ComparedJson
    runs: list[RunJson]
    losses: list[LossJson]
    generation: GenerationJson | None
    training: int | None
    trainings: list[TrainingJson]
    equivalence: EquivalenceJson | None
    coverage: CoverageJson
    problems: list[str]
    notes: list[str]
    waived: list[str]
    problem_details: list[MessageJson]
    note_details: list[MessageJson]
    waived_details: list[MessageJson]


TracePath = str | os.PathLike[str]
Steps = str | int | range | tuple[int, int | None]
Noise = TracePath | Iterable[TracePath]
Maps = str | Iterable[str] | Mapping[str, str]


def compare(
    a: TracePath,
    b: TracePath,
    *,
    steps: Steps | None = None,
    ignore: str | Iterable[str] = (),
    guarantee: GuaranteeName | None = None,
    verify: bool = False,
    noise: Noise = (),
    map: Maps = (),
) -> Summary:
    """Compare two traces, and return what `tracetui A B --format json` prints, parsed.

    The keywords are that command's flags. Raises `tracetui.TraceError` if a trace cannot be
    opened. One that is damaged or cut short gives the verdict `inconclusive` instead.
    """
    comparison = _compare(a, b, steps, ignore, guarantee, verify, noise, map)
    return cast(Summary, export.json_summary(comparison.summary, comparison))


def assert_identical(
    a: TracePath,
    b: TracePath,
    *,
    steps: Steps | None = None,
    ignore: str | Iterable[str] = (),
    guarantee: GuaranteeName | None = None,
    verify: bool = False,
) -> None:
    """Raise AssertionError, with the text summary, unless the runs are proven identical."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    comparison = _compare(a, b, steps, ignore, guarantee, verify)
    if comparison.summary.verdict is not Verdict.IDENTICAL:
        raise AssertionError(export.render(comparison.summary, "text", comparison=comparison))


def assert_equivalent(
    a: TracePath,
    b: TracePath,
    *,
    noise: Noise = (),
    map: Maps = (),
    steps: Steps | None = None,
    ignore: str | Iterable[str] = (),
    verify: bool = False,
) -> None:
    """Raise AssertionError, with the text summary, unless the runs differ by rounding at most."""
    __tracebackhide__ = True
    comparison = _compare(a, b, steps, ignore, "equivalent", verify, noise, map)
    if comparison.summary.verdict not in (Verdict.IDENTICAL, Verdict.EQUIVALENT):
        raise AssertionError(export.render(comparison.summary, "text", comparison=comparison))


def _compare(
    a: TracePath,
    b: TracePath,
    steps: Steps | None,
    ignore: str | Iterable[str],
    guarantee: GuaranteeName | None,
    verify: bool,
    noise: Noise = (),
    maps: Maps = (),
) -> Comparison:
    window = window_of(steps)
    promised = None if guarantee is None else checked_guarantee(guarantee)
    globs = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(glob, str) and glob for glob in globs):
        raise ValueError(f"ignore takes names or globs, such as 'blocks.*.norm', not {globs!r}")
    if isinstance(maps, Mapping):
        maps = [f"{ours}={theirs}" for ours, theirs in maps.items()]
    texts = [checked_map(text) for text in ([maps] if isinstance(maps, str) else maps)]
    paths = [noise] if isinstance(noise, str | os.PathLike) else list(noise)
    ours, theirs, *noisy = (open_trace(os.fsdecode(path)) for path in (a, b, *paths))
    return Comparison(
        ours,
        theirs,
        steps=window,
        ignore=globs,
        guarantee=promised,
        verify=verify,
        noise=noisy,
        maps=texts,
    )
