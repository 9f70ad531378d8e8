"""Judges pairs of runs with `hunt`'s own code, on recordings that are made once and shared."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from runs import WORLD, Run

import recorder
from tracetui.commands.hunt.rounding import DEFAULT_STEPS, weigh
from tracetui.job.traces import open_trace
from tracetui.report.summary import ComparisonSummary


class Recordings:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, run: Run, jitter_seed: int | None = None) -> Path:
        return self.folder / f"{run} noise {jitter_seed}.trace".replace(" ", "-")

    def record(self, run: Run, jitter_seed: int | None = None) -> None:
        noise = {"jitter": True, "jitter_seed": jitter_seed} if jitter_seed else {}
        with recorder.record(self.path(run, jitter_seed), sketch=True, **noise):
            run.train(DEFAULT_STEPS)

    def record_on_two_ranks(self, runs: Sequence[Run]) -> None:
        """All in one pair of processes, which fork so as not to import torch again."""
        if missing := [each for each in runs if not self.path(each).exists()]:
            torch.multiprocessing.start_processes(self._rank, (missing,), WORLD, start_method="fork")

    def _rank(self, rank: int, runs: Sequence[Run]) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = dist.FileStore(str(self.folder / f"store-{os.getppid()}"), WORLD)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
        for run in runs:
            self.record(run)
        dist.barrier()
        dist.destroy_process_group()

    def hunt(self, a: Run, b: Run) -> ComparisonSummary:
        """`hunt` chooses the number of noise runs, and their side."""

        def sketch(side: str, steps: int, jitter_seed: int | None = None) -> SimpleNamespace:
            run = {"a": a, "b": b}[side]
            if not self.path(run, jitter_seed).exists():
                self.record(run, jitter_seed)
            return SimpleNamespace(trace=open_trace(self.path(run, jitter_seed)))

        runner = SimpleNamespace(request=SimpleNamespace(max_steps=None, map=()), sketch=sketch)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return weigh(runner).comparison.summary
