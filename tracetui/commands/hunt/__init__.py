"""`tracetui hunt -- COMMAND...`: all five checkpoints, unattended."""

from .arguments import parse
from .command import run

__all__ = ["parse", "run"]
