"""`tracetui record -o TRACE -- COMMAND...`"""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracetui.job.golden import check_golden
from tracetui.job.launchers import current_job_context, job_id, place, receipts_prefix
from tracetui.job.paths import check_free, check_replaceable, is_taken
from tracetui.job.replacing import mark_as_replaced
from tracetui.trace.options import (
    LEVELS,
    OPTIONS,
    OptionConflict,
    OptionType,
    RecordingOptions,
    flag_of,
)

from .launch import check_launchable, recording_environment, supervise
from .parsing import GUARANTEES, Parser, at_least, choice, nonempty, path_name, ranks, window
from .record_report import conclude, report

_ARGUMENTS: dict[OptionType, dict[str, Any]] = {
    OptionType.SWITCH: {"action": "store_true"},
    OptionType.LEVEL: choice(list(LEVELS)),
    OptionType.STEPS: {"metavar": "FROM:TO", "type": window},
    OptionType.GLOBS: {"metavar": "GLOB", "type": nonempty, "action": "append"},
    OptionType.RANKS: {"metavar": "0,8", "type": ranks},
    OptionType.STEP_NUMBER: {"metavar": "N", "type": at_least(0)},
    OptionType.STEP_COUNT: {"metavar": "N", "type": at_least(1)},
    OptionType.SEED: {"metavar": "N", "type": at_least(0)},
    OptionType.TRACE: {"metavar": "TRACE", "type": path_name},
    OptionType.GUARANTEE: choice(GUARANTEES),
    OptionType.FUNCTION: {"metavar": "NAME", "type": nonempty},
    OptionType.RUN_ID: {"metavar": "ID", "type": nonempty},
}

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
    add("-o", "--output", **_ARGUMENTS[OptionType.TRACE], help="where the trace goes")
    for name, option in OPTIONS.items():
        add(flag_of(name), **_ARGUMENTS[option.type], help=option.help)

    typed, command = parser.parse_before_command(arguments, "-o a.trace -- python train.py")
    if typed.output is None:
        parser.error("name the trace to write with -o TRACE")
    if typed.output == "-":
        parser.error("a trace cannot go to stdout, which belongs to the command")
    if not command or not command[0]:
        parser.error("there is no command after '--'")
    given = {name: getattr(typed, name) for name in OPTIONS}
    try:
        options = RecordingOptions.checked(typed.output, given, job_id(os.environ, command))
    except ValueError as error:
        parser.error(error.as_flags if isinstance(error, OptionConflict) else str(error))
    # Messages name the traces as they were typed.
    return Namespace(options=options, command=command, output=typed.output, against=typed.against)


def run(typed: Namespace) -> int:
    options: RecordingOptions = typed.options
    path = Path(typed.output)
    check_launchable(typed.command[0])
    if typed.against:
        check_golden(typed.against, path)
    launch = current_job_context(id_is_local=options.id_is_local)
    if options.force:
        check_replaceable(path)
        if is_taken(path, options.run_id, place(os.environ), launch):
            mark_as_replaced(path, place(os.environ)[0])
    else:
        check_free(path, run_id=options.run_id, place=place(os.environ), launch=launch)

    began = time.time()
    with _receipts() as receipts:
        options = replace(options, receipts=receipts)
        code = supervise(typed.command, recording_environment(options, os.environ, typed.command))
        run_id = report(options, typed.output, succeeded=code == 0, began=began)
        if typed.against:
            options = replace(options, run_id=run_id or options.run_id)
            code = conclude(options, typed.against, typed.output, code)
    return code


@contextmanager
def _receipts() -> Iterator[str | None]:
    try:
        descriptor, name = tempfile.mkstemp(prefix=receipts_prefix())
    except OSError:  # the closing message then describes the whole trace
        yield None
        return
    os.close(descriptor)
    try:
        yield name
    finally:
        with suppress(OSError):
            os.unlink(name)
