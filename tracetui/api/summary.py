"""The types of the JSON summary, which docs/interface.md describes field by field."""

from typing import Any, Literal, TypedDict

GuaranteeName = Literal["rerun", "resume", "cluster", "reshard"]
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
    explanation: str
    difference: DifferenceJson | None
    stats: list[TensorStatsJson]


class UnstableJson(FindingJson):
    side: Literal["A", "B"]
    calls: int
    mismatches: int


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


class ComparedJson(TypedDict):
    steps: int
    ranks: int
    level: Literal["step", "layer", "kernel"]
    first_step: int | None
    last_step: int | None
    offset: int


class Summary(TypedDict):
    schema: int
    verdict: Literal["identical", "diverged", "inconclusive"]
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
    problems: list[str]
    notes: list[str]
    waived: list[str]
    problem_details: list[MessageJson]
    note_details: list[MessageJson]
    waived_details: list[MessageJson]
