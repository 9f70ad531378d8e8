"""`hunt --plan`: the same hunt as a shell script, for jobs that cannot simply be run here."""

import shlex
from pathlib import Path

from .arguments import Request
from .runs import run_variables, trace_name

_READ_JSON = "python3 -c 'import json, sys; s = json.load(sys.stdin); print({})'"


def plan(request: Request, folder: Path) -> str:
    traces = {
        number: shlex.quote(_as_operand(folder / trace_name(number, _side(number))))
        for number in range(1, 7)
    }
    summary = shlex.quote(_as_operand(folder / "layer.json"))
    guarantee = f" --guarantee {request.guarantee.value}" if request.guarantee else ""
    limit = f" --max-steps {request.max_steps}" if request.max_steps else ""

    def record(number: int, flags: str, indent: str = "") -> str:
        side = _side(number)
        variables = run_variables(number, side, str(folder.absolute()))
        prefix = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        lines = [
            prefix,
            f"tracetui record -o {traces[number]}{guarantee} {flags}",
            f"-- {shlex.join(request.command_of(side))}",
        ]
        return indent + f" \\\n{indent}  ".join(lines)

    def stopping(number: int) -> str:
        return f"--against {traces[number]} --stop-on-divergence"

    def read(name: str, expression: str) -> str:
        return f"{name}=$({_READ_JSON.format(expression)} \\\n  < {summary})"

    def closer(step: str) -> str:
        return f'--replay --steps "$(({step})):" --max-steps "$(({step} + 1))"'

    step = read("STEP", 's["first"]["step"] if s["first"] else ""')
    offset = ["# B counts from 0 where it resumes.", read("OFFSET", 's["compared"]["offset"]')]
    lines = [
        "# Under a scheduler, put each `tracetui record` inside the job, around the command",
        "# that trains, and let each job end before the next begins.",
        "",
        "# 1. Pick the guarantee, and see whether the run is set up for it.",
        record(1, f"--level layer{limit}"),
        f"tracetui audit {traces[1]}{guarantee}",
        "",
        "# 2 to 4. Compare the fingerprints, then find the step and the layer.",
        record(2, f"--level layer{limit} {stopping(1)}"),
        f"tracetui {traces[1]} {traces[2]}{guarantee} --export {summary}",
        step,
        *(offset if request.versus else []),
        "",
        'if [ -n "$STEP" ]; then',
        "  # 5. Find the kernel. If the runs part elsewhere this time, widen --steps.",
        "  # To reach a late step sooner, start both from the last checkpoint before it,",
        "  # with --first-step naming that checkpoint's step and a smaller --max-steps.",
        record(3, closer("STEP"), "  "),
        record(4, closer("STEP - OFFSET" if request.versus else "STEP"), "  "),
        f"  tracetui {traces[3]} {traces[4]}{guarantee} --format text",
        "",
        "  # Prove the fix: exit code 0 means identical.",
        record(5, f"--deterministic{limit}", "  "),
        record(6, f"--deterministic{limit} {stopping(5)}", "  "),
        f"  tracetui {traces[5]} {traces[6]}{guarantee} --format text",
        "fi",
    ]
    return "\n".join(lines) + "\n"


def _side(number: int) -> str:
    return "a" if number % 2 else "b"


def _as_operand(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
