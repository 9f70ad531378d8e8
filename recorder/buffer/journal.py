"""The entries of the open step, and how they are shared out when the next step begins."""

from tracetui.trace.records import Kind, Phase

from .entries import Entry, ancestry


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        for reading in entry.inputs:
            reading.entry = entry
        for reading in entry.outputs:
            reading.entry = entry
        self.entries.append(entry)

    def take(self, count: int) -> list[Entry]:
        taken, self.entries = self.entries[:count], self.entries[count:]
        return taken

    def split_tail(self, start: int) -> int:
        """Order what followed the update: the old step's part first. Returns where that ends.

        The old step keeps its state and marks, the ops that wrote them, and ops that only look
        at its results. The other ops, and what is received, prepare the next step's data.
        """
        tail = self.entries[start:]
        kept = ancestry(e for e in tail if e.kind is not Kind.OP and not e.brings_data)
        old: list[Entry] = []
        new: list[Entry] = []
        for entry in tail:
            if entry in kept or (_follows_training(entry) and not entry.brings_data):
                old.append(entry)
            else:
                entry.phase, entry.model, entry.module = Phase.DATA, None, None
                new.append(entry)
        self.entries[start:] = old + new
        return start + len(old)

    def relabel_data(self, arrival: Entry) -> None:
        """The loose ops before a batch or an outermost call are `data` if they lead up to it."""
        loose: list[Entry] = []
        for entry in reversed(self.entries):
            if entry.nested or entry.kind not in (Kind.OP, Kind.MARK, Kind.COLLECTIVE):
                break
            if entry.kind is Kind.OP and entry.phase is not Phase.DATA:
                loose.append(entry)
        if not loose:
            return
        feeding = ancestry([arrival])
        for entry in reversed(loose):
            leads_up = entry in feeding or entry.phase is Phase.OPTIMIZER
            if leads_up and not _follows_training(entry):
                entry.phase = Phase.DATA

    def relabel_forward(self) -> None:
        """With no module call before a backward pass, the loose ops were the forward pass."""
        for entry in reversed(self.entries):
            if entry.kind is Kind.OP and not entry.nested:
                entry.phase = Phase.FORWARD
            elif entry.kind not in (Kind.MARK, Kind.CONTEXT, Kind.COLLECTIVE):
                break


def _follows_training(entry: Entry) -> bool:
    return any(writer.phase is not Phase.DATA for writer in entry.writers())
