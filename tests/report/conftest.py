from dataclasses import replace
from pathlib import Path

import pytest

from tracetui.comparison.result import RankRole, Verdict
from tracetui.diagnose.result import CauseKind, Confidence, Relevance
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import (
    Cause,
    Cell,
    ComparisonSummary,
    CoverageSummary,
    Finding,
    RankRow,
    Row,
    RunSummary,
    SettingRow,
)
from tracetui.trace.records import Level, Phase


@pytest.fixture(scope="session")
def diverged() -> ComparisonSummary:
    def tensor(digest: str) -> Cell:
        return Cell("float32[16, 32] cpu", digest)

    same = tensor("95fee1747a568000")
    return ComparisonSummary(
        verdict=Verdict.DIVERGED,
        headline="The runs part at step 3, in the backward pass of blocks.1.attn.",
        first=Finding(
            step=3,
            rank=0,
            phase=Phase.BACKWARD,
            model="GPT",
            module="blocks.1.attn",
            tensor="output 0",
            op="aten.index_put",
            kernels=(),
            source="train.py:41",
            inputs_match=True,
            healed=False,
            explanation="Its inputs are equal and its output is not.",
            rows=(
                Row("self", False, same, same, False),
                Row("accumulate", False, Cell("bool", "True"), Cell("bool", "True"), False),
                Row("output 0", True, tensor("0123456789abcdef"), tensor("fedcba9876543210"), True),
            ),
        ),
        lasting=None,
        cause=Cause(
            CauseKind.NONDETERMINISTIC_OP,
            Confidence.LIKELY,
            "On CPU, threads race in index_put.",
            "Before the first step, in both runs, call `torch.use_deterministic_algorithms(True)`.",
        ),
        fingerprint=(SettingRow("torch.num_threads", 1, 2),),
        compared=CoverageSummary(12, 1, Level.KERNEL, 0, 11, 0, "Steps 0 to 11 at kernel level."),
        runs=(
            RunSummary("a.trace", 12, 1, Level.KERNEL, "finished"),
            RunSummary("b.trace", 12, 1, Level.KERNEL, "finished"),
        ),
        problems=(),
        notes=(),
        waived=(),
    )


@pytest.fixture(scope="session")
def full(diverged) -> ComparisonSummary:
    """With everything that a distributed run adds."""
    command = "python train.py --name 'x y'"
    known = {"ranks": 1024, "command": command, "recorded_with": "--level kernel"}
    others = tuple(rank for rank in range(1024) if rank != 5)
    return replace(
        diverged,
        cause=replace(diverged.cause, snippet='if x:\n    print("```")'),
        runs=tuple(replace(run, **known) for run in diverged.runs),
        fingerprint=(
            SettingRow("host", "n0", "n1", Relevance.HARMLESS),
            SettingRow("driver", 550, 560),
            SettingRow("threads", 1, 2, Relevance.CHANGES_BITS, "Sums are split."),
        ),
        ranks=(
            RankRow((5,), RankRole.ORIGIN, ("n0",), "Born."),
            RankRow(others, RankRole.RECEIVED, tuple(f"n{at}" for at in range(128)), "It came in."),
        ),
        spread="One rank shows the origin.",
    )


@pytest.fixture(scope="session")
def bit_flip() -> Comparison:
    pair = Path(__file__).parents[2] / "samples" / "traces" / "bit-flip"
    return Comparison(open_trace(pair / "a.trace"), open_trace(pair / "b.trace"))
