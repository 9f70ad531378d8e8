"""The command that records a run once more."""

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Guarantee


def record_again(trace: RankTrace, output: str, flags: list[str]) -> str:
    """Without the deterministic mode that it had, it would be another run."""
    mode = trace.fingerprint.get("deterministic_mode")
    if mode in [each.value for each in Guarantee]:
        flags = [*flags, "--deterministic"]
        flags += [f"--guarantee {mode}"] if mode != Guarantee.RERUN.value else []
    command = trace.fingerprint.get("command") or "COMMAND"
    return f"tracetui record -o {output} {' '.join(flags)} -- {command}"
