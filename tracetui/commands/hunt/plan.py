"""`hunt --plan`: the same hunt as a shell script, for jobs that cannot simply be run here."""

import shlex
from pathlib import Path

from tracetui.trace.options import OPTIONS, OptionType, flag_of

from .arguments import HuntRequest
from .runs import run_variables, trace_name

_READ_JSON = "python3 -c 'import json, sys; s = json.load(sys.stdin); print({})'"


def plan(request: HuntRequest, folder: Path) -> str:
    traces = {
        number: shlex.quote(_as_operand(folder / trace_name(number, _side(number))))
        for number in range(1, 7)
    }
    summary = shlex.quote(_as_operand(folder / "layer.json"))
    promised = request.guarantee and request.guarantee.value
    guarantee, limit = _flags(guarantee=promised), _flags(max_steps=request.max_steps)

    def record(number: int, flags: str, indent: str = "") -> str:
        side = _side(number)
        variables = run_variables(number, side, str(folder.absolute()))
        prefix = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        lines = [
            prefix,
            f"tracetui record -o {traces[number]}{guarantee}{flags}",
            f"-- {shlex.join(request.command_of(side))}",
        ]
        return indent + f" \\\n{indent}  ".join(lines)

    def stopping(number: int) -> str:
        return _flags(against=traces[number], stop_on_divergence=True)

    def read(name: str, expression: str) -> str:
        return f"{name}=$({_READ_JSON.format(expression)} \\\n  < {summary})"

    def kernel_level(step: str) -> str:
        return _flags(replay=True, steps=f'"$(({step})):"', max_steps=f'"$(({step} + 1))"')

    layer, deterministic = _flags(level="layer") + limit, _flags(deterministic=True) + limit
    step = read("STEP", 's["first"]["step"] if s["first"] else ""')
    offset = ["# B counts from 0 where it resumes.", read("OFFSET", 's["compared"]["offset"]')]
    lines = [
        "# Under a scheduler, put each `tracetui record` inside the job, around the command",
        "# that trains, and let each job end before the next begins.",
        "",
        "# 1. Pick the guarantee, and see whether the run is set up for it.",
        record(1, layer),
        f"tracetui audit {traces[1]}{guarantee}",
        "",
        "# 2 to 4. Compare the fingerprints, then find the step and the layer.",
        record(2, layer + stopping(1)),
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
        record(6, deterministic + stopping(5), "  "),
        f"  tracetui {traces[5]} {traces[6]}{guarantee} --format text",
        "fi",
    ]
    return "\n".join(lines) + "\n"


def _flags(**options: str | int | None) -> str:
    """Recording options as flags, each after a space. The values are already shell words."""
    return "".join(
        f" {flag_of(name)}" + ("" if OPTIONS[name].type is OptionType.SWITCH else f" {value}")
        for name, value in options.items()
        if value is not None
    )


def _side(number: int) -> str:
    return "a" if number % 2 else "b"


def _as_operand(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
