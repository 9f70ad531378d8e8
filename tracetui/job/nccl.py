"""What a value of `NCCL_ALGO` leaves NCCL to choose from."""

from tracetui.trace.metadata import Setting

_IN_THE_SWITCH = frozenset({"nvls", "nvlstree"})
_ALGORITHMS = _IN_THE_SWITCH | {"tree", "ring", "collnetdirect", "collnetchain", "pat"}


def pins_algorithm(value: Setting, *collectives: str) -> bool:
    """Whether each of the collectives is left one algorithm, which is not NVLS."""
    allowed = (_allowed(str(value or "").lower(), each) for each in collectives)
    return all(len(each) == 1 and each <= _ALGORITHMS - _IN_THE_SWITCH for each in allowed)


def _allowed(value: str, collective: str) -> frozenset[str]:
    """The form is `ring,tree;allreduce:^nvls`, and the last entry that applies counts."""
    allowed = _ALGORITHMS
    for entry in filter(None, value.split(";")):
        prefix, _, listed = entry.rpartition(":")
        if prefix in ("", collective):
            names = frozenset(listed.removeprefix("^").split(","))
            allowed = _ALGORITHMS - names if listed.startswith("^") else names
    return allowed
