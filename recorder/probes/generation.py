"""Records which token each pass of `model.generate()` is for, and the tokens that it returns."""

import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import RecordName, SlotName, numbered

from ..buffer.records import OpenRecord
from ..core.loop import ModuleCall
from ..core.session import Session
from ..tensors.digest.deferred import batched
from ..tensors.leaves import leaf_tensors
from ..tensors.slots import is_dense, read_value
from ..torch_compat import eager as private

GENERATE = "generate"


class Generations:
    """Numbers the calls of `generate`, and the passes in each.

    A wrapper's `generate` that calls its model's is one call.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._method: object = None
        self._calls = self._passes = 0
        self._prompt: torch.Tensor | None = None

    def begin(self, method: object, arguments: object) -> None:
        if self._method is None:
            self._method, self._passes = method, 0
            self._prompt = _first_tokens(arguments)

    def pass_begins(self) -> None:
        if self._method is not None:
            record = OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, RecordName.GENERATION)
            record.inputs = [
                read_value(SlotName.CALL, self._calls),
                read_value(SlotName.PASS, self._passes),
            ]
            self._session.add(record)
            self._passes += 1

    def end(self, method: object, call: ModuleCall, result: object) -> None:
        if method is not self._method:
            return
        if (tokens := _first_tokens(result)) is not None:
            record = call.record(Kind.OUTPUT, Phase.FORWARD, Level.STEP)
            record.name = RecordName.TOKENS
            record.outputs = [read_value(SlotName.CALL, self._calls)]
            with private.unobserved():
                columns = tokens[..., self._prompt_length(tokens) :].unbind(-1)
            with batched():
                for at, column in enumerate(columns):
                    slots = self._session.reader.unlinked(numbered(SlotName.TOKEN, at), column)
                    slots[0].writer = self._writer_of(tokens)
                    record.outputs += slots
            self._session.add(record)
        self._method = self._prompt = None
        self._calls += 1

    def _writer_of(self, tokens: torch.Tensor) -> int:
        reader = self._session.reader
        return reader.writers.last(tokens) if reader.follows_ops else 0

    def _prompt_length(self, tokens: torch.Tensor) -> int:
        # A decoder's result starts with its prompt, or else with a token that no pass made.
        prompt, length = self._prompt, tokens.shape[-1]
        if prompt is not None and prompt.dim() == tokens.dim() and prompt.shape[-1] < length:
            head = tokens[..., : prompt.shape[-1]]
            # Beams and several samples repeat each row of the prompt.
            rows = [each.reshape(-1, each.shape[-1])[:1].tolist() for each in (prompt, head)]
            if rows[0] == rows[1]:
                return int(prompt.shape[-1])
        return max(length - self._passes, 0)


def _first_tokens(value: object) -> torch.Tensor | None:
    for each in leaf_tensors(value):
        is_plain = is_dense(each) and not each.is_meta
        if is_plain and each.dim() and each.numel() and each.dtype in (torch.int64, torch.int32):
            return each
    return None
