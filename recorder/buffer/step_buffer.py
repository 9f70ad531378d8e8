"""The records of the open step, with the rules that correct their phase and step afterwards."""

from tracetui.trace.records import Kind, Phase

from .columns import RecordColumns
from .records import OpenRecord


class StepBuffer(RecordColumns):
    """The records not yet written. Hooks append, and a step or a part is taken from the front."""

    def __init__(self) -> None:
        super().__init__()
        self.parts_taken = 0

    def take(self, count: int) -> "StepBuffer":
        """Remove the first records, to write them."""
        self.parts_taken += 1
        part = StepBuffer()
        with self._lock:
            part._extend(self, 0, count)
            self.rearrange(0, range(count, len(self)))
        return part

    def split_tail(self, start: int) -> int:
        """Order what followed the update: the old step's part first. Returns where that ends.

        The old step keeps its state and marks, the ops that wrote them, and ops that only look
        at its results. The other ops, and what is received, prepare the next step's data.
        """
        sites, op, tail = self.sites, Kind.OP, range(start, len(self))
        certain = [at for at in tail if sites[at].kind is not op and not sites[at].brings_data]
        if len(certain) == len(tail):
            return len(self)
        kept = self.ancestry(certain, since=start)
        old: list[int] = []
        new: list[int] = []
        for at in tail:
            if at in kept or (self._follows_training(at) and not sites[at].brings_data):
                old.append(at)
            else:
                self.amend(at, phase=Phase.DATA, model=None, module=None)
                new.append(at)
        if new:
            self.rearrange(start, old + new)
        return start + len(old)

    def relabel_data(self, arrival: OpenRecord) -> None:
        """Ops outside any module are `data` if they lead up to this batch or outermost call."""
        outside: list[int] = []
        for at in reversed(range(len(self))):
            site = self.sites[at]
            if site.nested or site.kind not in (Kind.OP, Kind.MARK, Kind.COLLECTIVE):
                break
            if site.kind is Kind.OP and site.phase is not Phase.DATA:
                outside.append(at)
        if not outside:
            return
        writers = self.holders([slot.writer for slot in arrival.slots()])
        feeding = self.ancestry(writers, since=outside[-1])
        for at in reversed(outside):
            leads_up = at in feeding or self.sites[at].phase is Phase.OPTIMIZER
            if leads_up and not self._follows_training(at):
                self.amend(at, phase=Phase.DATA)

    def relabel_forward(self) -> None:
        """With no module call before a backward pass, the latest ops were the forward pass."""
        for at in reversed(range(len(self))):
            site = self.sites[at]
            if site.kind is Kind.OP and not site.nested:
                self.amend(at, phase=Phase.FORWARD)
            elif site.kind not in (Kind.MARK, Kind.CONTEXT, Kind.COLLECTIVE):
                break

    def restart(self) -> None:
        """Drop a trial forward pass. Batches and marks stay, and ops outside it become setup."""
        kept = []
        for at, site in enumerate(self.sites):
            if site.kind is Kind.OP and not site.nested:
                self.amend(at, phase=Phase.DATA, before_start=True)
            if self.sites[at].before_start or site.kind in (Kind.BATCH, Kind.MARK):
                kept.append(at)
        self.rearrange(0, kept)

    def forget_setup_ops(self, count: int) -> None:
        """Among the first `count` records, drop the ops that ran before training started."""
        kept = [at for at, site in enumerate(self.sites) if at >= count or not site.before_start]
        self.rearrange(0, kept)

    def _follows_training(self, position: int) -> bool:
        writers = self.holders([self.slots.writers[row] for row in self.rows_of(position)])
        return any(self.sites[at].phase is not Phase.DATA for at in writers)
