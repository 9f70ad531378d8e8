"""One rank's trace file. Opening it reads the index; steps are decoded when asked for."""

from bisect import bisect_left
from pathlib import Path

import numpy as np

from .chunks import open_source
from .contents import load_contents, scan_contents
from .errors import DamagedStep, TooNew, Unsound
from .kept import KeptTensors
from .metadata import Caveat, Ending, Fingerprint, Header, Whereabouts
from .notes import read_header
from .records import Step
from .replays import Replays, TensorKey
from .rows import Rows
from .steps import StepLoader


class RankTrace:
    """`damage` says in plain sentences what was lost, and grows as more is found."""

    def __init__(self, file: Path) -> None:
        self._name = str(file)
        self.file = file.absolute()
        with open_source(self.file, self._name) as source:
            self.header: Header = read_header(source, self._name)
            try:
                contents = load_contents(source)
            except TooNew as error:
                raise error.about(self._name) from error
        self.fingerprint: Fingerprint = contents.fingerprint
        self.caveats: tuple[Caveat, ...] = tuple(contents.caveats)
        self.ending: Ending | None = contents.ending
        self.whereabouts: Whereabouts | None = None
        self.damage: list[str] = contents.damage
        self.index: Rows = contents.index
        self.replays: Replays | None = contents.replays
        self.keeps_tensors = bool(contents.kept)
        self._salt = source.salt
        self._kept = KeptTensors(self.file, self._name, self._salt, contents.kept, self.damage)
        self._loader = StepLoader(self.file, self._name, self._salt)
        self._lost = _LostSteps(self.damage)

    def read(self, step: int) -> Step:
        """Raises KeyError if the trace has no such step, and DamagedStep if it is unsound."""
        steps = self.index["step"]
        # np.searchsorted would copy the whole strided column first.
        position = bisect_left(steps, step)
        if position == len(steps) or steps[position] != step:
            raise KeyError(step)
        try:
            return self._load(self.index[position])
        except Unsound as error:
            raise DamagedStep(f"{self._name}: step {step} is damaged ({error})") from error

    def keeps(self, key: TensorKey) -> bool:
        """Whether the trace lists this tensor. Its bytes are not read."""
        return key in self._kept

    def tensor(self, key: TensorKey) -> bytes | None:
        """Its row-major bytes. None if it was not kept, or is damaged, which `damage` notes."""
        return self._kept.read(key)

    def verify(self) -> None:
        """Check every byte of the file, and that steps and tensors decode. Adds to `damage`."""
        with open_source(self.file, self._name) as source:
            if source.salt != self._salt:
                found = ["The file was replaced after it was opened."]
            else:
                try:
                    found = scan_contents(source).damage
                except TooNew as error:
                    raise error.about(self._name) from error
        self.damage.extend(sentence for sentence in found if sentence not in self.damage)
        self._kept.verify()
        self._loader.forget()
        for row in self.index:
            try:
                self._load(row)
            except Unsound:
                continue

    def _load(self, row: np.void) -> Step:
        try:
            return self._loader.load(row)
        except Unsound:
            self._lost.add(int(row["step"]))
            raise
        except TooNew as error:
            raise error.about(self._name) from error


class _LostSteps:
    """Keeps one sentence of `damage` up to date: one bad layout can cost a million steps."""

    def __init__(self, damage: list[str]) -> None:
        self._damage = damage
        self._sentence = ""
        self._steps: set[int] = set()
        self._span: tuple[int, ...] = ()

    def add(self, step: int) -> None:
        self._steps.add(step)
        first, last = self._span = min((step, *self._span)), max((step, *self._span))
        count = len(self._steps)
        if count == 1:
            subject = f"Step {step} is"
        elif count == last - first + 1:
            subject = f"Steps {first} to {last} are"
        else:
            subject = f"{count:,} of the steps from {first} to {last} are"
        sentence = f"{subject} damaged and cannot be read."
        if self._sentence in self._damage:
            self._damage[self._damage.index(self._sentence)] = sentence
        else:
            self._damage.append(sentence)
        self._sentence = sentence
