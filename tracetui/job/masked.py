"""Masks secrets as a trace is read, since the release that wrote it may have known fewer."""

import shlex
from functools import cached_property

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Fingerprint, Setting
from tracetui.trace.records import Kind, Record, Slot

from .secrets import MASK, is_secret, mask_command, mask_setting, mask_text


class MaskedRankTrace(RankTrace):
    @cached_property
    def fingerprint(self) -> Fingerprint:
        return {key: _masked(key, value) for key, value in super().fingerprint.items()}


def shown_text(record: Record, slot: Slot) -> str:
    """The text of a value. A hyperparameter's may be a secret."""
    return MASK if record.kind is Kind.CONTEXT and is_secret(slot.name, slot.text) else slot.text


def _masked(key: str, value: Setting) -> Setting:
    if not isinstance(value, str):
        return value
    section, _, name = key.partition(".")
    if section == "command":
        return _masked_command(value)
    if section == "env":
        return mask_setting(name, value)
    return MASK if section == "optimizer" and is_secret(key.rpartition(".")[2], value) else value


def _masked_command(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:  # cut short, inside quotes
        return mask_text(command)
    masked = mask_command(words)
    return command if masked == shlex.join(words) else masked
