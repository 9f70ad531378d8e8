"""`--plan`: the hunt as a shell script, for jobs that cannot simply be run here."""

import shlex
from pathlib import Path

from tracetui.trace.options import OPTIONS, OptionType, flag_of

from .rounding import DEFAULT_STEPS
from .runs import HuntRequest, run_variables, trace_name

_READ_JSON = "python3 -c 'import json, sys; s = json.load(sys.stdin); print({})'"
_UNDER_A_SCHEDULER = (
    "# Under a scheduler, put each `tracetui record` inside the job, around the command",
    "# that trains, and let each job end before the next begins.",
    "",
)


def rounding_plan(request: HuntRequest, folder: Path) -> str:
    """It takes a noise run of each side, as nothing yet shows which has the lower precision."""
    sides = dict(enumerate("abab", 1))
    traces = {number: _operand(folder / trace_name(number, side)) for number, side in sides.items()}
    limit = _flags(guarantee="equivalent", max_steps=request.max_steps or DEFAULT_STEPS)
    maps = "".join(f" --map {shlex.quote(text)}" for text in request.map)
    noise = f"--noise {traces[3]} --noise {traces[4]}"
    lines = [
        *_UNDER_A_SCHEDULER,
        "# 1. Record both sides.",
        *(_record(request, folder, n, sides[n], limit + _flags(sketch=True)) for n in (1, 2)),
        "",
        "# 2. Measure the rounding floor. The side with the lower precision is enough, unless it",
        "# is compiled. For a near case, add runs with other seeds.",
        *(
            _record(request, folder, n, sides[n], limit + _flags(jitter=True, jitter_seed=n - 2))
            for n in (3, 4)
        ),
        "",
        "# 3. Judge: exit code 0 means equivalent, 1 diverged and 3 inconclusive.",
        f"tracetui {traces[1]} {traces[2]} --guarantee equivalent \\",
        f"  {noise}{maps} --format text",
    ]
    return "\n".join(lines) + "\n"


def bitwise_plan(request: HuntRequest, folder: Path) -> str:
    sides = dict(enumerate("ababab", 1))
    traces = {number: _operand(folder / trace_name(number, side)) for number, side in sides.items()}
    summary = _operand(folder / "layer.json")
    promised = request.guarantee and request.guarantee.value
    guarantee, limit = _flags(guarantee=promised), _flags(max_steps=request.max_steps)

    def record(number: int, flags: str, indent: str = "") -> str:
        return _record(request, folder, number, sides[number], guarantee + flags, indent)

    def read(name: str, expression: str) -> str:
        return f"{name}=$({_READ_JSON.format(expression)} \\\n  < {summary})"

    def kernel_level(step: str) -> str:
        return _flags(replay=True, steps=f'"$(({step})):"', max_steps=f'"$(({step} + 1))"')

    layer, deterministic = _flags(level="layer") + limit, _flags(deterministic=True) + limit
    step = read("STEP", 's["first"]["step"] if s["first"] else ""')
    offset = ["# B counts from 0 where it resumes.", read("OFFSET", 's["compared"]["offset"]')]
    lines = [
        *_UNDER_A_SCHEDULER,
        "# 1. Pick the guarantee, and see whether the run is set up for it.",
        record(1, layer),
        f"tracetui audit {traces[1]}{guarantee}",
        "",
        "# 2 to 4. Compare the fingerprints, then find the step and the layer.",
        record(2, layer + _flags(against=traces[1], stop_on_divergence=True)),
        f"tracetui {traces[1]} {traces[2]}{guarantee} --export {summary}",
        step,
        *(offset if request.versus else []),
        "",
        'if [ -n "$STEP" ]; then',
        "  # 5. Find the kernel. If the runs part elsewhere this time, widen --steps.",
        "  # To reach a late step sooner, start both from the last checkpoint before it,",
        "  # with --first-step naming that checkpoint's step and a smaller --max-steps.",
        record(3, kernel_level("STEP"), "  "),
        record(4, kernel_level("STEP - OFFSET" if request.versus else "STEP"), "  "),
        f"  tracetui {traces[3]} {traces[4]}{guarantee} --format text",
        "",
        "  # Prove the fix: exit code 0 means identical.",
        record(5, deterministic, "  "),
        record(6, deterministic + _flags(against=traces[5], stop_on_divergence=True), "  "),
        f"  tracetui {traces[5]} {traces[6]}{guarantee} --format text",
        "fi",
    ]
    return "\n".join(lines) + "\n"


def _record(
    request: HuntRequest, folder: Path, number: int, side: str, flags: str, indent: str = ""
) -> str:
    variables = run_variables(number, side, str(folder.absolute()))
    prefix = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    recorder = f"tracetui record -o {_operand(folder / trace_name(number, side))}{flags}"
    command = f"-- {shlex.join(request.command_of(side))}"
    return indent + f" \\\n{indent}  ".join([prefix, recorder, command])


def _flags(**options: str | int | None) -> str:
    """Recording options as flags, each after a space. The values are already shell words."""
    return "".join(
        f" {flag_of(name)}" + ("" if OPTIONS[name].type is OptionType.SWITCH else f" {value}")
        for name, value in options.items()
        if value is not None
    )


def _operand(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
