"""`tracetui record -o TRACE -- COMMAND...`"""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tracetui.job.golden import open_golden
from tracetui.job.launchers import current_launch, job_id, place
from tracetui.job.paths import check_free, check_replaceable
from tracetui.trace.records import Level

from .against import conclude
from .launch import Recording, check_launchable
from .parsing import Parser, add_guarantee, at_least, nonempty, one_of, ranks, window
from .record_report import report
from .supervise import supervise

LEVELS = [level.label for level in Level]

USAGE = "tracetui record -o TRACE [options] -- COMMAND..."

DESCRIPTION = """\
Run a training command, unmodified, and write a trace of it. The command keeps
its stdin, stdout and signals, and its exit code becomes that of tracetui.

levels (each holds the ones before it):
  step      batches, RNG states, the loss, gradients, weights, optimizer state
  layer     every module's inputs and outputs, forward and backward
  kernel    every ATen op, with its module and source line"""

EPILOG = """\
examples:
  tracetui record -o a.trace -- python train.py --epochs 1
  tracetui record -o a.trace --level step -- ./launch.sh
  tracetui record -o a.trace --ranks 0 -- torchrun --nproc-per-node 8 train.py
  srun tracetui record -o /shared/a.trace -- python train.py
  tracetui record -o a.trace --replay --max-steps 20 -- python train.py
  tracetui record -o a.trace --stats --keep head --steps 7 -- python train.py
  tracetui record -o a.trace --level kernel --steps 100:110 --max-steps 110 \\
      --only 'blocks.1*' -- python -m project.train"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui record", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("-o", "--output", metavar="TRACE", type=nonempty, help="where the trace goes")
    add(
        "--level",
        metavar="|".join(LEVELS),
        type=one_of(LEVELS),
        help="how closely to record (default: layer, or kernel with --replay)",
    )
    add(
        "--steps",
        metavar="FROM:TO",
        type=window,
        help="record these steps at --level, and the rest at step level; TO is left out",
    )
    add(
        "--only",
        metavar="GLOB",
        type=nonempty,
        action="append",
        default=[],
        help="record matching modules at --level, and the rest at step level; may be repeated",
    )
    add(
        "--ranks",
        metavar="0,8",
        type=ranks,
        help="record these ranks at --level, and the rest at step level",
    )
    add("--stats", action="store_true", help="add each tensor's norm, largest value, NaNs and Infs")
    add(
        "--keep",
        metavar="GLOB",
        type=nonempty,
        action="append",
        default=[],
        help="store the tensors of matching modules, up to 256 MiB a rank; may be repeated",
    )
    add("--replay", action="store_true", help="run each op twice, to catch those that disagree")
    add("--first-step", metavar="N", type=at_least(0), help="number the first step N, not 0")
    add("--max-steps", metavar="N", type=at_least(1), help="end the run after N steps")
    add(
        "--against",
        metavar="TRACE",
        type=nonempty,
        help="compare with this trace while training, and warn at the first differing step",
    )
    add("--stop-on-divergence", action="store_true", help="end the run there, with exit code 1")
    add_guarantee(parser, "which runs are meant to match (default: rerun)")
    add("--deterministic", action="store_true", help="set what the guarantee needs")
    add(
        "--run-id",
        metavar="ID",
        type=nonempty,
        help="tasks with one id share TRACE (default: the scheduler's job id)",
    )
    add("--force", action="store_true", help="replace another job's TRACE, once a step is recorded")

    options, command = parser.parse_before_command(arguments, "-o a.trace -- python train.py")
    options.command = command
    if options.output is None:
        parser.error("name the trace to write with -o TRACE")
    if options.output == "-":
        parser.error("a trace cannot go to stdout, which belongs to the command")
    if not options.command or not options.command[0]:
        parser.error("there is no command after '--'")
    options.level = options.level or ("kernel" if options.replay else "layer")
    if options.replay and options.level != "kernel":
        parser.error(f"--replay needs --level kernel, as {options.level} level records no ops")
    if options.keep and options.level == "step":
        parser.error("--keep needs --level layer or kernel, as step level records no module calls")
    if options.stop_on_divergence and options.against is None:
        parser.error("--stop-on-divergence needs --against TRACE")
    return options


def run(options: Namespace) -> int:
    path = Path(options.output)
    run_id = options.run_id or job_id(os.environ, options.command)
    recording = Recording(
        str(path.absolute()),
        options.level,
        options.steps,
        tuple(options.only),
        options.first_step,
        options.max_steps,
        stats=options.stats,
        keep=tuple(options.keep),
        replay=options.replay,
        ranks=options.ranks,
        guarantee=options.guarantee,
        deterministic=options.deterministic,
        against=options.against and str(Path(options.against).absolute()),
        stop_on_divergence=options.stop_on_divergence,
        run_id=run_id or os.urandom(8).hex(),
        id_is_local=run_id is None,
        force=options.force,
    )
    check_launchable(options.command[0])
    if options.against:
        open_golden(options.against, path)
    if options.force:
        check_replaceable(path)
    else:
        launch = current_launch(id_is_local=recording.id_is_local)
        check_free(path, run_id=recording.run_id, place=place(os.environ), launch=launch)

    began = time.time()
    with _receipts() as receipts:
        recording = replace(recording, receipts=receipts)
        code = supervise(options.command, recording.environment(os.environ, options.command))
        run_id = report(recording, options.output, succeeded=code == 0, began=began)
        if options.against:
            recording = replace(recording, run_id=run_id or recording.run_id)
            code = conclude(recording, options.against, options.output, code)
    return code


@contextmanager
def _receipts() -> Iterator[str | None]:
    try:
        descriptor, name = tempfile.mkstemp(prefix="tracetui-")
    except OSError:  # the closing message then describes the whole trace
        yield None
        return
    os.close(descriptor)
    try:
        yield name
    finally:
        with suppress(OSError):
            os.unlink(name)
