"""`tracetui bisect GOOD BAD -- COMMAND...`: the commit that changed the numbers."""

from .command import parse, run

__all__ = ["parse", "run"]
