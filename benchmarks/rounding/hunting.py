"""Judges pairs with as many steps and noise runs as `hunt` takes, recording each run only once."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from runs import WORLD, Run

import recorder
from tracetui.commands.hunt.rounding import DEFAULT_STEPS, wants_noise
from tracetui.job.traces import Trace, open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import ComparisonSummary
from tracetui.trace.metadata import Guarantee


class Recordings:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, run: Run, jitter_seed: int | None = None) -> Path:
        return self.folder / f"{run} noise {jitter_seed}.trace".replace(" ", "-")

    def record(self, run: Run, jitter_seed: int | None = None) -> None:
        noise = {"jitter": True, "jitter_seed": jitter_seed} if jitter_seed else {}
        notices = contextlib.redirect_stderr(io.StringIO() if noise else sys.stderr)
        with notices, recorder.record(self.path(run, jitter_seed), sketch=True, **noise):
            run.train(DEFAULT_STEPS)

    def record_on_two_ranks(self, runs: Sequence[Run]) -> None:
        """All in one pair of processes, which fork so as not to import torch again."""
        if missing := [each for each in runs if not self.path(each).exists()]:
            torch.multiprocessing.start_processes(
                self._rank, (missing,), WORLD, start_method="fork"
            )

    def _rank(self, rank: int, runs: Sequence[Run]) -> None:
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # its result is a view
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = dist.FileStore(str(self.folder / f"store-{os.getppid()}"), WORLD)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
        for run in runs:
            self.record(run)
        dist.barrier()
        dist.destroy_process_group()

    def trace(self, run: Run, jitter_seed: int | None = None) -> Trace:
        if not self.path(run, jitter_seed).exists():
            self.record(run, jitter_seed)
        return open_trace(self.path(run, jitter_seed))

    def hunt(self, a: Run, b: Run) -> ComparisonSummary:
        """The first noise run is of A, which never has the higher precision."""
        sides, noise = {"A": a, "B": b}, [self.trace(a, 1)]
        while True:
            traces = self.trace(a), self.trace(b)
            comparison = Comparison(*traces, guarantee=Guarantee.EQUIVALENT, noise=noise)
            found = comparison.result.equivalence
            if not (found and wants_noise(found)):
                return comparison.summary
            noise.append(self.trace(sides[found.noise_side], len(noise) + 1))
