"""What programs can rely on, as JSON: `python interface.py FOLDER` adds it to a release's folder.

It uses the public interface alone, so that any release can run it.
"""

import contextlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import recorder
import tracetui
from tracetui.cli import main

COMMANDS = ("", "record", "hunt", "audit", "repro", "dump", "demo")
V1 = Path(__file__).parent / "v1"
PAIRS = ("a b", "a a", "a", "ddp ddp", "ddp fsdp", "ddp", "killed terminated")
# Their wording may change, so only their types are kept.
SENTENCES = {"headline", "detail", "explanation", "evidence", "fix", "snippet", "text", "spread"}
LISTS_OF_SENTENCES = {"problems", "notes", "waived"}


def run(*arguments):
    printed = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        code = main([str(each) for each in arguments if each])
    return code, printed.buffer.getvalue().decode()


def flags(command):
    listed = re.findall(r"^  (-\S.*?)(?:  |$)", run(command, "--help")[1], re.MULTILINE)
    return dict.fromkeys(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(listed)), True)


def parameters(function):
    """With its position, for a parameter that may be passed by position."""
    return {
        each.name: [None if each.kind is each.KEYWORD_ONLY else at, each.default is each.empty]
        for at, each in enumerate(inspect.signature(function).parameters.values())
    }


def python_names():
    named = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (recorder, tracetui)
        for name in package.__all__
    }
    named |= {"Run.mark": recorder.Run.mark, "Run.step": recorder.Run.step}
    return {
        name: parameters(each) if inspect.isfunction(each) else {} for name, each in named.items()
    }


def without_sentences(value, key=None):
    if key in SENTENCES or key in LISTS_OF_SENTENCES:
        return type(value).__name__
    if isinstance(value, dict):
        return {key: without_sentences(each, key) for key, each in value.items()}
    return [without_sentences(each) for each in value] if isinstance(value, list) else value


def summary(pair):
    code, printed = run(*(V1 / f"{name}.trace" for name in pair.split()), "--format", "json")
    return {"exit code": code} | without_sentences(json.loads(printed))


def dump_fields(name):
    code, printed = run("dump", V1 / f"{name}.trace")
    fields = {"exit code": code}
    for line in map(json.loads, printed.splitlines()):
        fields.setdefault(line["type"], {}).update(dict.fromkeys(line, True))
        for slot in (*line.get("inputs", ()), *line.get("outputs", ())):
            fields.setdefault("slot", {}).update(dict.fromkeys(slot, True))
    return fields


def interface():
    return {
        "flags": {command: flags(command) for command in COMMANDS},
        "python": python_names(),
        "summaries": {pair: summary(pair) for pair in PAIRS},
        "dumps": {name: dump_fields(name) for name in ("a", "fsdp", "killed")},
    }


if __name__ == "__main__":
    Path(sys.argv[1], "interface.json").write_text(json.dumps(interface()) + "\n")
