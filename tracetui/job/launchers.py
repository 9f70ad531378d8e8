"""What a scheduler or launcher tells a process: its job, its rank, and whether it was restarted."""

import fcntl
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tracetui.trace import limits
from tracetui.trace.metadata import Header

Environment = Mapping[str, str]

# The first that is set wins. The variables after it tell the jobs of an array apart.
JOB_VARIABLES = (
    ("SLURM_JOB_ID",),
    ("SLURM_JOBID",),
    ("PBS_JOBID",),
    ("LSB_JOBID", "LSB_JOBINDEX"),
    ("TORCHELASTIC_RUN_ID",),
    ("PET_RDZV_ID",),
)
LOCK_SECONDS = 5.0
NO_RENDEZVOUS_ID = "none"  # torchrun's default

# Innermost first: torchrun may run inside mpirun, and mpirun inside a SLURM step.
PLACE_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass(frozen=True)
class JobContext:
    """What tells the files of this process's job from those that an earlier job left."""

    id_is_local: bool = False  # made up here, so the other ranks may not know it
    since: float = math.inf  # when the torchrun agent began, which outlives restarts
    restarted: float = 0.0  # when it started these workers, if they are not its first
    least_attempt: int = 1
    receipts: Path | None = None  # lists the files of the command that `tracetui record` runs
    id: str = ""  # of this start of the command, which may train more than once
    restarts: int = 0  # by torchrun

    def wrote(self, file: Path, header: Header) -> bool:
        return header.started >= self.since or file in self.files()

    def files(self) -> list[Path]:
        try:
            listed = self.receipts.read_bytes() if self.receipts else b""
        except OSError:
            return []
        return [Path(os.fsdecode(name)) for name in listed.split(b"\0") if name]

    def note(self, file: Path) -> None:
        if self.receipts is not None:
            # On another host the list is missing, and nobody would read or remove a new one.
            flags = os.O_WRONLY | os.O_APPEND
            with suppress(OSError), open(os.open(self.receipts, flags), "wb") as receipts:
                receipts.write(os.fsencode(file) + b"\0")

    @contextmanager
    def in_turn(self, fallback: Path | None) -> Iterator[None]:
        """Keep the command's other processes waiting, where there is a file that can be locked."""
        with ExitStack() as stack:
            if lock := self.receipts or fallback:
                with suppress(OSError):
                    descriptor = os.open(lock, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    _lock(descriptor)
                    # Closing is not enough if the process has forked meanwhile.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def receipts_prefix() -> str:
    """The name of the receipts is the launch's id, and says which process waits for the command."""
    return f"tracetui-{os.getpid()}-"


def is_running(launch_id: str) -> bool:
    """Whether `tracetui record` still runs this command here, so that it may train again."""
    found = re.fullmatch(r"(tracetui-([0-9]{1,9})-\w{1,40})/[0-9]+", launch_id)
    if found is None or not os.path.exists(os.path.join(tempfile.gettempdir(), found[1])):
        return False
    try:
        os.kill(int(found[2]), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def job_id(environment: Environment, command: Sequence[str] = ()) -> str | None:
    """The id that the scheduler gave the job, or that `command` gives torchrun."""
    for name, *parts in JOB_VARIABLES:
        if environment.get(name, "") not in ("", NO_RENDEZVOUS_ID):
            indices = (environment.get(part, "0") for part in parts)
            return "_".join([environment[name], *(each for each in indices if each != "0")])
    for word, following in zip(command, [*command[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in ("--rdzv-id", "--rdzv_id") and "--standalone" not in command:
            found = value if equals else following
            return None if found in ("", NO_RENDEZVOUS_ID) else found
    return None


def place(environment: Environment) -> tuple[int, int]:
    """The rank and world size, for a process that has no process group to ask."""
    for names in PLACE_VARIABLES:
        rank, size = (_number(environment, name) for name in names)
        if rank is None or size is None or not rank < size <= limits.WORLD_SIZE:
            continue
        if names[0] == "SLURM_PROCID" and rank == 0 and not _is_slurm_task(environment):
            break
        return rank, size
    return 0, 1


def seeding_rank(environment: Environment) -> int:
    """The rank that the innermost launcher gave. It needs no world size, as `place` does."""
    ranks = (_number(environment, name) for name, _ in PLACE_VARIABLES)
    return next((each for each in ranks if each is not None), 0)


def _is_slurm_task(environment: Environment) -> bool:
    """A batch script and an interactive shell also call themselves task 0 of the allocation."""
    step = _number(environment, "SLURM_STEP_ID")
    in_step = "SLURM_STEP_NUM_TASKS" in environment if step is None else step < 0xFFFFFFF0
    return in_step and "SLURM_PTY_PORT" not in environment


def current_job_context(
    *, id_is_local: bool, receipts: str | None = None, command_id: str = ""
) -> JobContext:
    since, restarted = math.inf, 0.0
    restarts = _number(os.environ, "TORCHELASTIC_RESTART_COUNT")
    if restarts is not None:
        worker, since = _torchrun_times() or (0.0, 0.0 if restarts else math.inf)
        restarted = worker if restarts else 0.0
    # Unlike torchrun's count, this one is the same on every node.
    requeues = _number(os.environ, "SLURM_RESTART_COUNT") or 0
    listing = Path(receipts) if receipts else None
    launch_id = command_id and f"{command_id}/{requeues}"
    least_attempt, restarts = min(requeues, 10**6) + 1, min(restarts or 0, 10**6)
    return JobContext(id_is_local, since, restarted, least_attempt, listing, launch_id, restarts)


def process_began() -> float | None:
    """When this process was created, where the system says so."""
    with suppress(OSError, ValueError, IndexError):
        return _parent_and_start(os.getpid())[1] if sys.platform == "linux" else None
    return None


def _torchrun_times() -> tuple[float, float] | None:
    """When this worker began, and its agent. A worker leads a session, even as a shell script."""
    if sys.platform != "linux":
        return None
    try:
        agent, worker_began = _parent_and_start(os.getsid(0))
        name = Path(f"/proc/{agent}/comm").read_text().strip()
        return (worker_began, _parent_and_start(agent)[1]) if name == "pt_elastic" else None
    except (OSError, ValueError, IndexError):
        return None


def _parent_and_start(process: int) -> tuple[int, float]:
    fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return int(fields[1]), boot + int(fields[19]) / os.sysconf("SC_CLK_TCK")


def _number(environment: Environment, name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else None
