"""Starting buffers that a broadcast replaces before any module has read them.

DDP sends the first rank's buffers to the others before each forward pass. A checkpoint holds only
those, so the other ranks of a resumed run start from other buffers than the original's, unharmed.
"""

import torch

from tracetui.trace.records import Kind, Phase, Role

from ...core.session import Session
from ...state.holdings import holdings_of

_COMPUTED = frozenset({Kind.OUTPUT, Kind.LOSS})


def forget_starting_buffers(session: Session, overwritten: list[torch.Tensor]) -> None:
    entries = session.steps.journal.entries
    if session.steps.holds_a_step or any(each.kind in _COMPUTED for each in entries):
        return
    ids = set(map(id, overwritten))
    names = {
        (model.name, held.module, name)
        for model in session.models.known
        if (root := model.root()) is not None
        for held in holdings_of(root)
        for name, buffer in held.buffers.items()
        if id(buffer) in ids
    }
    for entry in entries if names else ():
        is_starting = entry.kind is Kind.STATE and entry.phase is Phase.INIT
        if is_starting and (entry.model, entry.module, entry.name) in names:
            for reading in entry.outputs:
                reading.role, reading.digest, reading.stats = Role.UNREAD, 0, None
