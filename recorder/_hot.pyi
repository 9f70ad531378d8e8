from collections.abc import Callable
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

def tensor_functions(
    exchange: object,
    plain_types: tuple[type, type],
    is_dense: A,
    describe: B,
    read_dense: C,
    read_later: Callable[[Any, Any], object],
    defers_on_host: Callable[[], bool],
    digest_memory: Callable[..., int],
    blank_slot: object,
    next_id: Callable[[], int],
    /,
) -> tuple[A, B, C]: ...
def append_function(
    append: A,
    record_type: type,
    site_fields: tuple[str, ...],
    slot_type: type,
    slot_fields: tuple[str, ...],
    record_site: Callable[..., object],
    /,
) -> A: ...
