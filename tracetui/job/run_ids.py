"""A run id for ranks that were given none, and may not ask each other.

Each works out the same one from what they all know: the world size and the rendezvous port. A
later job may have those too, but a rank that finds its own file already there knows that the
file is not its job's, and takes the next generation of the id.
"""

import os
import re
from pathlib import Path

from .launchers import Launch
from .names import RankFile, peek_header

_DERIVED = re.compile(r"([0-9]+ ranks(?: at port [0-9]+)?)(?:, job ([0-9]{1,9}))?")


def derived_id(files: list[RankFile], rank: int, world_size: int, launch: Launch) -> str:
    port = os.environ.get("MASTER_PORT", "")
    stem = f"{world_size} ranks" + (f" at port {int(port)}" if port.isdecimal() else "")
    own = [file for file in files if file.rank == rank]
    for file in own[::-1] or files[:1] + files[-1:]:
        header = peek_header(file.path)
        if header is None:
            continue
        match = _DERIVED.fullmatch(header.run_id)
        if match and launch.wrote(file.path, header):
            return header.run_id  # from before a restart, which may change the port and the size
        if match and match[1] == stem:
            return f"{stem}, job {int(match[2] or 1) + 1}" if own else header.run_id
    return stem


def inherited_id(file: Path, run_id: str, launch: Launch) -> str:
    """For a process that runs alone: the id that it made up before torchrun restarted it."""
    header = peek_header(file) if launch.id_is_local else None
    return header.run_id if header and launch.wrote(file, header) else run_id
