"""Steps that differ inside and end with equal state, when there are too many to read."""

from dataclasses import dataclass

import pytest

from tests.scripted_runs import Script
from tracetui.comparison import rank
from tracetui.trace.records import Kind

LETTERS = {"equal": "=", "healed": "h", "origin": "O", "downstream": "d"}


@dataclass
class Upset(Script):
    """In B, each step is equal (=), differs in its outputs (h), or in its state too (x)."""

    story: str = ""

    def _write(self, path, is_b, rank):
        self.steps, self._told = range(len(self.story)), self.story if is_b else ""
        super()._write(path, is_b, rank)

    def _items(self, step, parts, model):
        kinds = {"h": [Kind.OUTPUT], "x": [Kind.OUTPUT, Kind.STATE]}.get(self._told[step:][:1], [])
        for record, digest, norm in super()._items(step, None, model):
            yield record, digest + (record.kind in kinds), norm


@pytest.mark.parametrize(
    ("story", "statuses"),
    [
        ("=h=xx=", "=h=Od="),
        ("=hhhhh=h", "=hhhhh=h"),
        ("=hhhhhxx=", "=hhhhhOd="),
        ("=xhxhhh=", "=Ohdhdd="),  # three were read, and the rest are taken for downstream
    ],
)
def test_the_difference_that_lasts_is_found_behind_any_number_that_heal(
    tmp_path, monkeypatch, story, statuses
):
    monkeypatch.setattr(rank, "STEPS_READ_AFTER_HEALING", 3)
    stretches = Upset(story=story).compare(tmp_path).stretches(0)
    assert "".join(LETTERS[s.status.value] * (s.stop - s.start) for s in stretches) == statuses
