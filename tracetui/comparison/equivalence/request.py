"""What a comparison under the `equivalent` guarantee is given beside the two runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tracetui.job.traces import Trace
from tracetui.trace.selections import Window


@dataclass(frozen=True)
class EquivalenceRequest:
    noise: Sequence[Trace] = ()
    maps: Sequence[str] = ()
    window: Window | None = None
    ignore: Sequence[str] = ()

    def waiver(self, name: str) -> str | None:
        """The glob of --ignore that matches this name, or a module above it."""
        pairs = ((glob, pattern) for glob in self.ignore for pattern in (glob, f"{glob}.*"))
        return next((glob for glob, pattern in pairs if fnmatchcase(name, pattern)), None)
