"""Non-blocking copies to the host, which return before their result is there."""

from typing import Any

from ...tensors.cuda.waits import work_done_query
from ...tensors.in_flight import InFlight
from ...tensors.op_facts import Named, OpFacts, named_tensors, outputs_of

NON_BLOCKING = "non_blocking"


def may_not_block(facts: OpFacts, arguments: Named) -> bool:
    return NON_BLOCKING in facts.arguments and bool(dict(arguments).get(NON_BLOCKING))


def guard_copy(in_flight: InFlight, facts: OpFacts, arguments: Named, result: Any) -> bool:
    """Keep later ops from reading what this one has yet to write. Returns whether there is any."""
    given = (tensor for name, value in arguments for _, tensor in named_tensors(name, value))
    device = next((each.device for each in given if not (each.is_cpu or each.is_meta)), None)
    targets = [tensor for _, tensor, _ in outputs_of(facts, arguments, result) if tensor.is_cpu]
    if device is None or not targets:
        return False
    is_over = work_done_query(device)
    for tensor in targets:
        in_flight.begin_unheld(tensor, is_over)
    return True
