"""Cut weights, digested again as the first release did, so that its traces still compare.

It took each tensor as this rank holds it: a shard without its place, FSDP1's flat parameter, and
the master weights under their numbers in the inner optimizer.
"""

from collections.abc import Iterator

import torch

from tracetui.trace.boxes import is_at_origin
from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import RecordName, unowned_parameter_name, with_ordinal

from ..buffer.records import OpenRecord
from ..tensors.pieces import Piece
from ..tensors.reader import SlotReader
from ..tensors.slots import is_dense, read_dense
from . import flat_parameters
from .state_reader import ModuleTensors, StateReader
from .updater import Updater

Tensors = list[tuple[str, str | None, str, torch.Tensor]]  # each with its model, module and name


def cut_weights(
    reader: StateReader, model: str, modules: list[ModuleTensors], state: list[OpenRecord]
) -> Tensors:
    """The weights whose digests in `state` depend on their places."""
    if not (reader.has_seen_piece or flat_parameters.are_in_use()):
        return []
    sites = (slot.site for record in state for slot in record.outputs)
    is_cut = any(site.placement and site.placement.whole != site.shape for site in sites)
    if not (is_cut or any(own.flat_shard for own in modules)):
        return []
    found: Tensors = []
    seen = {id(None)}  # a tied weight is read under its first name
    for own in modules:
        if own.flat_shard is not None:
            found.append((model, own.module, flat_parameters.FLAT_NAME, own.flat_shard()))
        for name, tensor in own.parameters.items():
            piece = None if id(tensor) in seen else reader.weight(tensor)
            seen.add(id(tensor))
            # An empty tensor stands in for the others, so that release never read them.
            if not isinstance(piece, Piece) or tensor.numel() != piece.tensor.numel():
                continue
            if not is_at_origin(piece.placement, tuple(piece.tensor.shape)):
                found.append((model, own.module, name, piece.tensor))
    return found


def master_weights(updater: Updater) -> Tensors:
    """The masters of 16-bit weights. Other weights equal their masters."""
    inner = updater.inner_optimizers()
    if not inner or all(each.element_size() > 2 for each in updater.parameters()):
        return []
    own = updater.parameter_ids()
    return [
        (with_ordinal(type(optimizer).__name__, ordinal), None, unowned_parameter_name(n, at), each)
        for ordinal, optimizer in enumerate(inner, 1)
        for n, group in enumerate(optimizer.param_groups)
        for at, each in enumerate(group["params"])
        if id(each) not in own
    ]


def records(slots: SlotReader, tensors: Tensors, phase: Phase) -> Iterator[OpenRecord]:
    for model, module, name, tensor in tensors:
        if is_dense(tensor) and not (slots.in_flight.writes and slots.in_flight.covers(tensor)):
            record = OpenRecord(Kind.CONTEXT, phase, Level.STEP, RecordName.UNPLACED, model, module)
            record.inputs = [read_dense(name, tensor, Role.TENSOR)]
            yield record
