"""`tracetui hunt -- COMMAND...`: all five checkpoints, unattended."""

from .command import parse, run

__all__ = ["parse", "run"]
