"""Which steps are read, and at which level: by the options, and by `tracetui level`."""

from tracetui.trace.records import Level
from tracetui.trace.selections import in_window

from ..options import Options


class Schedule:
    """Its answers for a step do not change once that step may have begun."""

    def __init__(self, options: Options) -> None:
        self.options = self._given = options  # as `--ranks` leaves them to this rank
        first = options.first_step or 0
        self._ends = first, None if options.max_steps is None else first + options.max_steps - 1

    def take_rank(self, rank: int) -> None:
        self.options = self._given.on_rank(rank)

    def level_at(self, step: int) -> Level:
        return Level.STEP if self.is_loss_only(step) else self.options.level_at(step)

    def is_loss_only(self, step: int) -> bool:
        """Whether `--every` leaves this step with its batch and its loss. All ranks agree."""
        every = self._given.every
        return bool(every and step % every) and step not in self._ends and not self._is_named(step)

    def reads_state(self, step: int) -> bool:
        """The state that named steps start from shows whether a difference is born in them."""
        return not self.is_loss_only(step) or self._is_named(step + 1)

    def _is_named(self, step: int) -> bool:
        return self._given.steps is not None and in_window(step, self._given.steps)
