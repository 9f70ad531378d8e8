"""Non-blocking copies to the host, which return before their result is there."""

from typing import Any

from ...tensors.cuda.waits import sign_of_work_done
from ...tensors.op_facts import Named, OpFacts, named_tensors, outputs_of
from ...tensors.unfinished import Unfinished

NON_BLOCKING = "non_blocking"


def may_not_block(facts: OpFacts, arguments: Named) -> bool:
    return NON_BLOCKING in facts.arguments and bool(dict(arguments).get(NON_BLOCKING))


def guard_copy(unfinished: Unfinished, facts: OpFacts, arguments: Named, result: Any) -> bool:
    """Keep later ops from reading what this one has yet to write. Returns whether there is any."""
    given = (tensor for name, value in arguments for _, tensor in named_tensors(name, value))
    device = next((each.device for each in given if not (each.is_cpu or each.is_meta)), None)
    targets = [tensor for _, tensor, _ in outputs_of(facts, arguments, result) if tensor.is_cpu]
    if device is None or not targets:
        return False
    is_over = sign_of_work_done(device)
    for tensor in targets:
        unfinished.begin_unheld(tensor, is_over)
    return True
