"""Notices that a process has gone on to train another model, as in cross-validation."""

from tracetui.trace.records import STATE_KINDS, Kind, Phase, Record
from tracetui.trace.vocabulary import RecordName

MOST_FOLDS = 200  # beyond that, the loop itself makes models or optimizers


class Folds:
    """The first step of each fold.

    A fold begins at a step that trains nothing but what began since the last update.
    """

    def __init__(self) -> None:
        self.first_steps: list[int] = []
        self._begun: set[str | None] = set()
        self._records: tuple[Record, ...] = ()

    def begins(self, step: int, records: tuple[Record, ...]) -> bool:
        """Whether a fold after the first begins here. Call it with each part of each step."""
        if records is self._records or len(self.first_steps) > MOST_FOLDS:
            return False
        self._records = records
        starts = [each for each in records if each.phase is Phase.INIT and each.kind in STATE_KINDS]
        self._begun.update(each.model for each in starts)
        trained = {each.model for each in records if each.kind is Kind.GRADIENT}
        if records and records[-1].name == RecordName.LOSS_ONLY:  # its gradients were not read
            trained = {each.model for each in starts if each.kind is Kind.OPTIMIZER_STATE}
        if not trained:
            return False
        is_new, self._begun = trained <= self._begun, set()
        if self.first_steps and (not is_new or self.first_steps[-1] == step):
            return False
        self.first_steps.append(step)
        return len(self.first_steps) > 1

    def describe(self) -> str | None:
        is_few = len(self.first_steps) <= MOST_FOLDS
        return " ".join(map(str, self.first_steps)) if is_few else None
