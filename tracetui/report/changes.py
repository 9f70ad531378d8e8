"""The changes of an experiment in words, and the proof that they amount to."""

from collections.abc import Iterable, Sequence

from tracetui.trace.changes import Change, ChangeKind

from .summary import Message, Proof
from .words import count

_GENERATORS = {"torch": "torch's", "python": "Python's", "numpy": "NumPy's"}
_WORDS = {
    ChangeKind.SORT_LISTING: "sorting the directory listing at {target}",
    ChangeKind.SEED_GENERATOR: "seeding {generator}",
    ChangeKind.SEED_GLOBAL: "seeding {generator}",
    ChangeKind.COPY_SETTING: "giving B the {target} of A ({value})",
    ChangeKind.SET_VARIABLE: "starting both runs with {target}={value}",
    ChangeKind.RESTORE_GENERATOR: (
        "restoring {generator} in B to the state that A has at step {value}"
    ),
    ChangeKind.FOLLOW_GENERATOR: (
        "giving B the state of {generator} in A at each step from {value} on"
    ),
    ChangeKind.DETERMINISTIC_OP: "running {target} with its deterministic algorithm",
    ChangeKind.DETERMINISTIC_ALGORITHMS: "turning on torch.use_deterministic_algorithms",
    ChangeKind.DETERMINISTIC_MODE: "turning on all of deterministic mode",
}


def change_words(change: Change) -> str:
    if change.kind is ChangeKind.SET_VARIABLE and change.value is None:
        return f"starting both runs without {change.target}"
    whose = _GENERATORS.get(change.target)
    generator = f"{whose} global generator" if whose else f"the generator made at {change.target}"
    return _WORDS[change.kind].format(generator=generator, **change._asdict())


def changes_words(changes: Iterable[Change], joint: str = " and ") -> str:
    return joint.join(map(change_words, changes)) or "no change"


def change_message(change: Change) -> Message:
    data = {"target": change.target or None, "value": change.value}
    return Message(change.kind.value, change_words(change), data)


def proof_of(
    changes: Sequence[Change],
    ruled_out: Sequence[Change],
    *,
    pairs: int,
    steps: int,
    traces: tuple[str, str],
) -> Proof:
    without = "it" if len(changes) == 1 else "any one of these"
    text = (
        f"The runs agree after {changes_words(changes)}: {count(pairs, 'pair')} of runs were "
        f"identical, the longest in {count(steps, 'step')}. Without {without}, they differ again."
    )
    if ruled_out:
        text += f" Ruled out as not needed: {changes_words(ruled_out, '; ')}."
    needed, needless = (tuple(map(change_message, each)) for each in (changes, ruled_out))
    return Proof(text, needed, needless, pairs, steps, traces)
